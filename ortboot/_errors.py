"""What callers catch. Pickles name `ortboot._errors.BadOptionError`, so this module stays put."""

from __future__ import annotations

from typing import Iterable


class OrtbootError(RuntimeError):
    """Why the GPU cannot be used.

    `code` is stable and meant for programs, `message` holds the cause and its evidence, and
    `fix` the shell commands that cure it, if there are any.
    """

    __module__ = "ortboot"  # the name for tracebacks and pickles

    def __init__(self, code: str, message: str, fix: Iterable[str] = ()) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.fix = tuple(fix)

    def __str__(self) -> str:
        text = f"[{self.code}] {self.message}"
        return "\n  ".join([f"{text}\nFix:", *self.fix]) if self.fix else text


class BadOptionError(OrtbootError, ValueError):
    """A mistake in the caller's arguments."""


class FallbackWarning(RuntimeWarning):
    """`fallback="cpu"` took effect. `cause` is the error that would have been raised."""

    __module__ = "ortboot"

    def __init__(self, *args: object, cause: OrtbootError | None = None) -> None:
        super().__init__(*args)
        self.cause = cause


class SlowModelWarning(RuntimeWarning):
    """The session is on the GPU, but heavy nodes of its model, or all of them, run on the CPU."""

    __module__ = "ortboot"
