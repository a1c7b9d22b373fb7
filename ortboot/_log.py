"""The two ways in which the library speaks without raising."""

from __future__ import annotations

import sys
import warnings
from contextvars import ContextVar

from ortboot._text import printable

PASSED_OVER = ("ortboot.", "onnxruntime.")
# Set in a thread that works for a caller, who gives the warnings so that they point at its line.
held_warnings: ContextVar[list[Warning] | None] = ContextVar("held_warnings", default=None)


def warn(warning: Warning) -> None:
    """Warn, pointing at the first line outside this package and ONNX Runtime."""
    held = held_warnings.get()
    if held is not None:
        held.append(warning)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(PASSED_OVER):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def log(message: str) -> None:
    # Importing logging costs more than resolving does, and until some other code has
    # imported it no handler can be listening.
    if "logging" in sys.modules:
        import logging

        logging.getLogger("ortboot").info("%s", "\n".join(map(printable, message.split("\n"))))
