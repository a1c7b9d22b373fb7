"""`fallback="cpu"`, as `create_session` and `patch` both have it."""

from __future__ import annotations

from ortboot._api.explain import error_for
from ortboot._errors import Failure, FallbackWarning, bad_option, warn
from ortboot._libraries.plan import LibraryRequest

CALLERS_FAULT = ("bad-option", "bad-model")


def is_allowed(fallback: object) -> bool:
    if fallback not in (None, "cpu"):
        raise bad_option(f"fallback must be None or 'cpu', not {fallback!r}.")
    return fallback is not None


def is_pointless_after(failure: Failure) -> bool:
    """Whether the CPU would fare no better."""
    return failure.problem.code in CALLERS_FAULT


def announce(failure: Failure, wanted: LibraryRequest) -> None:
    error = error_for(failure, wanted)
    warn(FallbackWarning(f"Running on the CPU, because: {error}", cause=error))
