"""The error family, waivers, warnings and the log."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Iterable

# In the order the checks run, so that sorting by it puts the root cause first.
CODES = (
    "bad-option",
    "ort-missing",
    "ort-cpu-only",
    "ort-conflict",
    "ort-incompatible",
    "library-broken",
    "library-missing",
    "library-mismatch",
    "driver-missing",
    "driver-broken",
    "driver-too-old",
    "no-device",
    "bad-device-id",
    "gpu-unsupported",
    "forked",
    "out-of-memory",
    "smoke-failed",
    "crashed",
    "cpu-fallback",
    "bad-model",
)


class OrtbootError(RuntimeError):
    """Why the GPU cannot be used.

    `code` is stable and meant for programs, `message` holds the cause and its evidence, and
    `fix` the shell commands that cure it, if there are any.
    """

    def __init__(self, code: str, message: str, fix: Iterable[str] = ()) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.fix = tuple(fix)
        self._predicted = False
        self._busy = False  # an exclusive GPU is taken, perhaps by the process that asks
        # The library families at fault, from which _advice works out what to install.
        self._families: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"[{self.code}] {self.message}"
        return "\n  ".join([f"{text}\nFix:", *self.fix]) if self.fix else text


class BadOptionError(OrtbootError, ValueError):
    """A mistake in the caller's arguments."""


class FallbackWarning(RuntimeWarning):
    """`fallback="cpu"` took effect. `cause` is the error that would have been raised."""

    cause: OrtbootError | None = None


# Tracebacks and pickles should show the public path.
OrtbootError.__module__ = FallbackWarning.__module__ = "ortboot"


def error(
    code: str,
    summary: str,
    *evidence: str,
    fix: Iterable[str] = (),
    families: Iterable[str] = (),
    predicted: bool = False,
) -> OrtbootError:
    """Build an error. A `predicted` one comes from files or tables, and can be waived."""
    lines = [summary, *(line for item in evidence for line in item.splitlines() if line)]
    if predicted:
        lines.append(f"If this set-up is known to work, ORTBOOT_IGNORE={code} skips the check.")
    kind = BadOptionError if code == "bad-option" else OrtbootError
    problem = kind(code, "\n  ".join(lines), fix)
    problem._predicted = predicted
    problem._families = tuple(families)
    return problem


def bad_option(summary: str, *evidence: str) -> OrtbootError:
    return error("bad-option", summary, *evidence)


def root_cause_first(problems: Iterable[OrtbootError]) -> tuple[OrtbootError, ...]:
    return tuple(sorted(problems, key=lambda problem: CODES.index(problem.code)))


def is_ignored(code: str) -> bool:
    return code in os.environ.get("ORTBOOT_IGNORE", "").lower().replace(",", " ").split()


def is_waived(problem: OrtbootError) -> bool:
    return problem._predicted and is_ignored(problem.code)


def waiver(problem: OrtbootError) -> str:
    return f"ORTBOOT_IGNORE waives [{problem.code}] {problem.message.splitlines()[0]}"


def refuse(problem: OrtbootError) -> None:
    """Raise the problem, or only warn if the user has waived it."""
    if not is_waived(problem):
        raise problem
    warn(RuntimeWarning(waiver(problem)))


def warn(warning: Warning) -> None:
    """Warn, pointing at the first line outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ortboot."):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def log(message: str) -> None:
    # Importing logging costs more than resolving does, and until some other code has
    # imported it no handler can be listening.
    if "logging" in sys.modules:
        import logging

        logging.getLogger("ortboot").info("%s", message)
