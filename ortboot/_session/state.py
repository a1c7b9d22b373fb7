"""All that this folder remembers, and what a forked child keeps of it."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any, Hashable, NamedTuple

from ortboot._gpu.state import numbering

if TYPE_CHECKING:
    from ortboot._errors import Problem
    from ortboot._gpu.target import Target
    from ortboot._libraries.plan import LibraryRequest
    from ortboot._session.head_start import Primer
    from ortboot._system.threads import Task


class Unavailability(NamedTuple):
    """The reason why `is_available` said no. It holds until other packages are installed."""

    problem: Problem
    packages: tuple[str, ...]


class GpuRecord:
    """What has been proven of one GPU."""

    def __init__(self) -> None:
        # These requests have passed every check that comes before the smoke model.
        self.checked: dict[LibraryRequest, Target] = {}
        # For each run of the smoke model that has passed, these tell whether it had cuDNN.
        self.passed_here: set[bool] = set()
        self.passed_in_child: set[bool] = set()
        self.refusal: Unavailability | None = None
        # Threads that ask `is_available` together wait on this for one answer.
        self.lock = threading.Lock()

    def has_passed(self, *, with_cudnn: bool, in_this_process: bool) -> bool:
        """Return whether a run of the smoke model has passed that proves at least this much."""
        runs = self.passed_here if in_this_process else self.passed_here | self.passed_in_child
        return True in runs or with_cudnn in runs


# A forked child keeps what other processes have found: this flag, and a part of each record.
child_has_crashed = False
_records: dict[tuple[int, Hashable], GpuRecord] = {}

# A forked child gets these afresh, as it has none of the threads and no context on any GPU.
head_start_lock = threading.RLock()
head_start_tasks: list[Task[Any]] = []
primers: list[Primer] = []


def record_of(device_id: int) -> GpuRecord:
    """Return what is known of a GPU."""
    return _records.setdefault((device_id, numbering()), GpuRecord())


def _after_fork_in_child() -> None:
    global head_start_lock, head_start_tasks, primers
    head_start_lock, head_start_tasks, primers = threading.RLock(), [], []
    for record in _records.values():
        record.checked, record.passed_here, record.lock = {}, set(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
