"""When a session should give back its memory, and how ONNX Runtime is made to."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ortboot._errors import is_ort_class

if TYPE_CHECKING:
    from ortboot._session.protocols import Ort, Session

SHRINK_ENTRY = "memory.enable_memory_arena_shrinkage"
LOG_ONLY_FATAL = 4

# A run is small if the largest run, whose memory the session still holds, was this many times it.
LARGE_TO_SMALL = 4
SMALL_RUNS_TO_WAIT = 20
# If a large run comes this soon after a release, the load is mixed, and the release was a waste.
SOON_SECONDS = 60


class ReleasePolicy:
    """Decides from the sizes of a session's runs when it holds more memory than they need.

    A run's size is that of its inputs and outputs, as ONNX Runtime does not tell what it takes.
    """

    def __init__(self) -> None:
        self._largest = 0
        self._small_runs = 0
        self._largest_small = 0
        self._runs_to_wait = SMALL_RUNS_TO_WAIT
        # These describe the last release, until a large run has come after it.
        self._released_size, self._released_at = math.inf, 0.0

    def is_due_after(self, size: int, now: float) -> bool:
        """Note a run of this many bytes, and return whether to give memory back now."""
        if size * LARGE_TO_SMALL > self._released_size:
            is_soon = now - self._released_at < SOON_SECONDS
            self._runs_to_wait = self._runs_to_wait * 2 if is_soon else SMALL_RUNS_TO_WAIT
            self._released_size = math.inf

        if size * LARGE_TO_SMALL >= self._largest:
            self._largest = max(self._largest, size)
            self._small_runs = self._largest_small = 0
            return False

        self._small_runs += 1
        self._largest_small = max(self._largest_small, size)
        if self._small_runs < self._runs_to_wait:
            return False
        self._released_size, self._released_at = self._largest, now
        self._largest, self._small_runs, self._largest_small = self._largest_small, 0, 0
        return True


def shrink_arena(ort: Ort, session: Session, device_id: int) -> None:
    """Have a session free each region of its arena that is wholly unused.

    Only a run can do that. This one is terminated before its first node, so it needs no inputs.
    """
    options = ort.RunOptions()
    if not hasattr(options, "add_run_config_entry"):  # Such a release cannot shrink an arena.
        return
    options.terminate, options.log_severity_level = True, LOG_ONLY_FATAL
    options.add_run_config_entry(SHRINK_ENTRY, f"gpu:{device_id}")
    try:
        session._sess.run([session.get_outputs()[0].name], {}, options)
    except Exception as error:
        if not is_ort_class(type(error)):
            raise
