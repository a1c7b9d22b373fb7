"""Noticing that a session keeps planning its convolutions, because their shapes keep changing."""

from __future__ import annotations

from collections import deque
from typing import Any, Hashable, Mapping

from ortboot._data.releases import FIRST_TO_KEEP_PLANS, PLANS_KEPT

# This many plans within so many runs are more than a warm-up of the shapes that are kept.
TOO_MANY_PLANS, RUNS_TO_LOOK_BACK = 2 * PLANS_KEPT, 200
# A convolution takes a batch, channels and at least one more dimension.
LEAST_RANK_OF_A_CONVOLUTION = 3


class PlanCache:
    """A model of the plans that ONNX Runtime keeps, from 1.20, for each convolution."""

    def __init__(self, release: tuple[int, ...]) -> None:
        self.capacity = PLANS_KEPT if release >= FIRST_TO_KEEP_PLANS else 1
        self._kept: dict[Hashable, None] = {}  # The shapes that were used last come last.
        self._runs = 0
        self._runs_that_planned: deque[int] = deque(maxlen=TOO_MANY_PLANS)

    def is_thrashing_after(self, shapes: Hashable) -> bool:
        """Note a run with these shapes, and return whether it is one of too many that planned."""
        self._runs += 1
        is_kept = shapes in self._kept
        self._kept.pop(shapes, None)
        self._kept[shapes] = None
        if is_kept:
            return False

        if len(self._kept) > self.capacity:
            del self._kept[next(iter(self._kept))]
        planned = self._runs_that_planned
        planned.append(self._runs)
        return len(planned) == planned.maxlen and self._runs - planned[0] < RUNS_TO_LOOK_BACK


def shapes_for_convolutions(feed: Mapping[str, Any]) -> Hashable:
    """Return the shapes of the inputs that are likely to reach a convolution.

    Those are the images or sounds, if there are any, and not the text that comes with them.
    """
    shapes = [getattr(value, "shape", None) for value in feed.values()]
    known = [shape for shape in shapes if isinstance(shape, tuple)]
    return tuple([shape for shape in known if len(shape) >= LEAST_RANK_OF_A_CONVOLUTION] or known)


def advice(capacity: int) -> str:
    """Return the words, after the model's name, that tell of the planning and what to do."""
    few = f"at most {capacity} shapes" if capacity > 1 else "one shape"
    return (
        "has convolutions, and the shapes of its inputs keep changing. ONNX Runtime plans each "
        "one anew for a shape that it has not kept, which can be far slower than the CPU. "
        f"Pad the inputs to {few}, or have `ortboot tune MODEL --shape ...` find a faster call."
    )
