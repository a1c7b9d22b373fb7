"""The locks that keep the creation and the end of sessions apart from captures of a stream."""

from __future__ import annotations

import os
import threading
from contextlib import contextmanager
from typing import Iterator


class SessionGate:
    """A lock that lets GPU sessions be created side by side, but has the smoke model run alone.

    A session that is created while a stream is captured, as by a first Conv, fails with error 900.
    """

    def __init__(self) -> None:
        # The lock is taken directly, as an interrupt in Condition.__enter__ could leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._threads_inside: set[int] = set()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Enter beside other threads, but not while one of them is inside alone."""
        this_thread = threading.get_ident()
        try:
            with self._lock:
                self._threads_inside.add(this_thread)
            yield
        finally:
            self._threads_inside.discard(this_thread)
            with self._lock:
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait until no other thread is inside, and keep them out."""
        with self._lock:
            self._changed.wait_for(lambda: self._threads_inside <= {threading.get_ident()})
            with self.shared():
                yield

    @contextmanager
    def exclusive_if_free(self) -> Iterator[bool]:
        """Keep other threads out if none is inside, without waiting. Yield whether none is."""
        has_lock = self._lock.acquire(blocking=False)
        try:
            yield has_lock and not self._threads_inside
        finally:
            if has_lock:
                self._lock.release()


has_graphs = False  # This becomes True with the first session whose runs ortboot may capture.

# A forked child gets these afresh, as it has none of the threads.
gate = SessionGate()
options_lock = threading.Lock()  # This is held while an entry is added to a caller's options.
# A capture holds this. So does the end of a session, whose wait for the whole GPU would break it.
capture_lock = threading.RLock()


def _after_fork_in_child() -> None:
    global gate, options_lock, capture_lock
    gate, options_lock, capture_lock = SessionGate(), threading.Lock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
