"""The argument `fallback`: when the CPU may take the GPU's place, and who is told of that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortboot._advice.explain import error_for
from ortboot._data.providers import NO_ACCELERATOR
from ortboot._errors import (
    CURED_BY_INSTALLING,
    ORT_CODES,
    Failure,
    FallbackWarning,
    bad_option,
    log,
    warn,
)
from ortboot._gpu import query
from ortboot._gpu.devices import CPU_DEVICE
from ortboot._libraries import load

if TYPE_CHECKING:
    from ortboot._libraries.plan import LibraryRequest
    from ortboot._ort.request import SessionRequest
    from ortboot._ort.settings import Settings
    from ortboot._types import Fallback

CHOICES = ("cpu", "auto")
# The CPU would fare no better after one of these, so there is no fallback.
CODES_OF_THE_CALLERS_MISTAKES = ("bad-option", "bad-model")
# After any other code there evidently is a GPU, or its driver would only keep us waiting.
CODES_WORTH_ASKING_THE_DRIVER = ("no-device", *CURED_BY_INSTALLING)


def check(fallback: object) -> None:
    """Raise a Failure if the argument has a wrong value."""
    if fallback not in (None, *CHOICES):
        raise bad_option(f"fallback must be None, 'cpu' or 'auto', not {fallback!r}.")


def skips_gpu(fallback: Fallback | None) -> bool:
    """Return whether to go straight to the CPU, so that no library is loaded in vain."""
    if fallback != "auto" or not query.has_no_gpu():
        return False
    log("Doing without CUDA, because this machine has no NVIDIA GPU.")
    return True


def rules_out_gpu(settings: Settings) -> bool:
    """Return whether no session of a patched process is going to need NVIDIA's libraries."""
    return settings.device == CPU_DEVICE or skips_gpu(settings.fallback)


def is_allowed(fallback: Fallback | None, failure: Failure) -> bool:
    """Return whether the CPU may be tried after this failure on the GPU."""
    return fallback is not None and failure.problem.code not in CODES_OF_THE_CALLERS_MISTAKES


def announce_list_without_cuda(fallback: Fallback | None, request: SessionRequest) -> None:
    """Log that the caller's own providers are used. Warn if it may have had no choice.

    A list from `get_available_providers()` lacks CUDA if the wrong build is installed.
    """
    log(f"Running on {', '.join(request.providers)}, because the providers do not include CUDA.")
    if any(name not in NO_ACCELERATOR for name in request.providers):
        return
    for problem in load.loaded_or_resolved(request.libraries).problems:
        if problem.code in ORT_CODES:
            announce(fallback, Failure(problem), request.libraries)
            return


def announce(
    fallback: Fallback | None,
    failure: Failure,
    libraries: LibraryRequest,
    outcome: str = "Running on the CPU",
) -> None:
    """Log a fallback. Warn of it too, unless it is "auto" and the machine has no GPU."""
    log(f"{outcome}, because: {failure}")
    ask_driver = failure.problem.code in CODES_WORTH_ASKING_THE_DRIVER
    if fallback == "auto" and query.has_no_gpu(ask_driver=ask_driver):
        return
    error = error_for(failure, libraries)
    warn(FallbackWarning(f"{outcome}, because: {error}", cause=error))
