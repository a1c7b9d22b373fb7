"""All that this folder remembers, and what a forked child keeps of it."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Hashable, Iterator, NamedTuple

from ortboot._gpu.state import numbering

if TYPE_CHECKING:
    from ortboot._errors import Problem
    from ortboot._gpu.target import Target
    from ortboot._libraries.plan import LibraryRequest
    from ortboot._ort.protocols import Runner
    from ortboot._session.head_start import Primer
    from ortboot._system.threads import Task


class SmokeRun(NamedTuple):
    """A run of the smoke model that passed."""

    with_cudnn: bool
    in_this_process: bool


class Refusal(NamedTuple):
    """The reason why `is_available` said no. It holds until other packages are installed."""

    problem: Problem
    packages: tuple[str, ...]


class GpuRecord:
    """What has been proven of one GPU."""

    def __init__(self) -> None:
        # These requests have passed every check that comes before the smoke model.
        self.checked: dict[LibraryRequest, Target] = {}
        self.smoke_runs: list[SmokeRun] = []
        self.refusal: Refusal | None = None
        # Threads that ask `is_available` together wait on this for one answer.
        self.lock = threading.Lock()

    def has_passed(self, *, with_cudnn: bool, in_this_process: bool) -> bool:
        """Return whether a run of the smoke model has passed that proves at least this much."""
        return any(
            (run.with_cudnn or not with_cudnn) and (run.in_this_process or not in_this_process)
            for run in self.smoke_runs
        )


class SessionGate:
    """A lock that lets sessions be created side by side, but makes the smoke model run alone.

    A session that is created while a stream is captured, as by a first Conv, fails with error 900.
    """

    def __init__(self) -> None:
        # The lock is taken directly, as an interrupt in Condition.__enter__ could leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._threads_inside: set[int] = set()

    def is_inside(self) -> bool:
        """Return whether ortboot itself is creating a session in this thread."""
        return threading.get_ident() in self._threads_inside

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


# A forked child keeps what other processes have found: this flag, and a part of each record.
child_has_crashed = False
_records: dict[tuple[int, Hashable], GpuRecord] = {}
# For each native session of an .ort model, this has what `ort_format` has found of its nodes.
placements: weakref.WeakKeyDictionary[object, list[tuple[str, str]]] = weakref.WeakKeyDictionary()

# A forked child gets these afresh, as it has none of the threads and no context on any GPU.
gate = SessionGate()
options_lock = threading.Lock()
head_start_lock = threading.RLock()
head_start_tasks: list[Task[Any]] = []
primers: list[Primer] = []
runners: dict[int, weakref.ref[Runner]] = {}  # Each living runner is here, under its id.


def record_of(device_id: int) -> GpuRecord:
    """Return what is known of a GPU."""
    return _records.setdefault((device_id, numbering()), GpuRecord())


def _after_fork_in_child() -> None:
    global gate, options_lock, head_start_lock, head_start_tasks, primers, runners
    gate, options_lock, head_start_lock = SessionGate(), threading.Lock(), threading.RLock()
    head_start_tasks, primers, runners = [], [], {}
    for record in _records.values():
        record.checked = {}
        record.smoke_runs = [run for run in record.smoke_runs if not run.in_this_process]
        record.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
