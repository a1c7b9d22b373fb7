"""What has been proven of one GPU."""

from __future__ import annotations

import threading
from typing import NamedTuple

from ortboot._errors import Problem
from ortboot._gpu.target import Target
from ortboot._libraries.plan import LibraryRequest


class SmokeRun(NamedTuple):
    """One that passed."""

    conv: bool  # whether the model had its Conv, and so used cuDNN
    here: bool  # rather than in a child process


class Refusal(NamedTuple):
    """Why `is_available` said no. That holds until other packages are installed."""

    problem: Problem
    packages: tuple[str, ...]


class Device:
    def __init__(self) -> None:
        self.checked: dict[LibraryRequest, Target] = {}  # passed all that precedes the smoke model
        self.smoke_runs: list[SmokeRun] = []
        self.refusal: Refusal | None = None
        self.asking = threading.Lock()  # so that threads wait for one answer, not seek their own

    def has_passed(self, *, conv: bool, here: bool) -> bool:
        """A run with Conv, or in this process, also answers one who does not ask for that."""
        return any((run.conv or not conv) and (run.here or not here) for run in self.smoke_runs)

    def for_a_forked_child(self) -> Device:
        """What other processes found still holds. What this one did with the GPU does not."""
        device = Device()
        device.smoke_runs = [run for run in self.smoke_runs if not run.here]
        device.refusal = self.refusal
        return device
