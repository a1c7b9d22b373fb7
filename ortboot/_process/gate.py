"""Sessions are built side by side, but the smoke model runs alone.

A first Conv may capture a CUDA stream, and a session created meanwhile fails with error 900.
"""

from __future__ import annotations

import threading
from typing import Callable, TypeVar

T = TypeVar("T")


class SessionGate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []  # thread ids

    def is_inside(self) -> bool:
        """Tells a patched constructor that the call is our own."""
        return threading.get_ident() in self._inside

    def alongside_others(self, build: Callable[[], T]) -> T:
        with self._changed:
            self._inside.append(threading.get_ident())
        try:
            return build()
        finally:
            with self._changed:
                self._inside.remove(threading.get_ident())
                self._changed.notify_all()

    def alone(self, run: Callable[[], T]) -> T:
        with self._changed:  # which is reentrant, and keeps the others out until the run is over
            self._changed.wait_for(lambda: not self._inside)
            return self.alongside_others(run)
