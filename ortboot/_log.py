"""The two ways in which the library speaks without raising."""

from __future__ import annotations

import sys
import warnings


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
