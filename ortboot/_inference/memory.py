"""When a session should give back its memory, and how ONNX Runtime is made to."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Mapping

from ortboot._errors import is_ort_class
from ortboot._ort.construct import LOG_ONLY_FATAL

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, RunOptions, Session

SHRINK_ENTRY = "memory.enable_memory_arena_shrinkage"

# A run is small if the largest run, whose memory the session still holds, was this many times it.
LARGE_TO_SMALL = 4
SMALL_RUNS_TO_WAIT = 20
# If a large run comes this soon after a release, the load is mixed, and the release was a waste.
SOON_SECONDS = 60

TOKEN_TYPES = {"tensor(int64)": "int64", "tensor(int32)": "int32"}
FEW_TOKENS, MANY_TOKENS = (1, 16), 2048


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
    """Have a session free each region of its arena that is wholly unused."""
    options = ort.RunOptions()
    if hasattr(options, "add_run_config_entry"):  # An older release cannot shrink an arena.
        options.add_run_config_entry(SHRINK_ENTRY, f"gpu:{device_id}")
        options.terminate = True  # Only a run can shrink it. This one ends before its first node.
        run_quietly(session, {}, options)


def small_first_feed(session: Session, feed: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a few tokens to run before a text model's first batch, if that batch is large.

    ONNX Runtime plans a block of memory in the first run of some shapes, and takes that block in
    each later run of them. But it tells shapes apart by the XOR of all their sizes, in which those
    of token ids and their mask cancel out. Every run would take the large batch's block, for ever.
    """
    inputs = session.get_inputs()
    has_any_size = [not isinstance(size, int) for each in inputs for size in each.shape]
    is_text = all(each.type in TOKEN_TYPES and len(each.shape) == 2 for each in inputs)
    if len(inputs) != 2 or not is_text or not all(has_any_size):
        return None
    if math.prod(getattr(feed.get(inputs[0].name), "shape", ())) < MANY_TOKENS:
        return None
    import numpy

    return {each.name: numpy.ones(FEW_TOKENS, TOKEN_TYPES[each.type]) for each in inputs}


def run_quietly(session: Session, feed: Mapping[str, Any], options: RunOptions) -> None:
    """Make a run for the sake of the session's memory. Its result or its error does not matter."""
    options.log_severity_level = LOG_ONLY_FATAL
    try:
        session._sess.run([session.get_outputs()[0].name], feed, options)
    except Exception as error:
        if not is_ort_class(type(error)):
            raise
