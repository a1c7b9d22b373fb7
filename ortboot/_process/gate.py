"""Sessions are built side by side, but the smoke model runs alone.

A first Conv may capture a CUDA stream, and a session created meanwhile fails with error 900.
"""

from __future__ import annotations

import threading
from typing import Callable, TypeVar

T = TypeVar("T")


class SessionGate:
    def __init__(self) -> None:
        # Taken directly, because an interrupt can cut Condition.__enter__ short and leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._inside: set[int] = set()  # thread ids

    def is_inside(self) -> bool:
        """Tells a patched constructor that the call is our own."""
        return threading.get_ident() in self._inside

    def alongside_others(self, build: Callable[[], T]) -> T:
        this_thread = threading.get_ident()
        try:
            with self._lock:
                self._inside.add(this_thread)
            return build()
        finally:
            self._inside.discard(this_thread)
            with self._lock:
                self._changed.notify_all()

    def alone(self, run: Callable[[], T]) -> T:
        with self._lock:  # which keeps the others out until the run is over
            self._changed.wait_for(lambda: not self._inside)
            return self.alongside_others(run)
