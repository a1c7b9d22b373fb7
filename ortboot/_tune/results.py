"""What the timings of each candidate come to, and which of them is best."""

from __future__ import annotations

import statistics
from typing import Literal, NamedTuple, Sequence

from ortboot._errors import OrtbootError
from ortboot._tune import distance
from ortboot._tune.candidates import ON_THE_CPU, Candidate
from ortboot._tune.trial import Timing

Measure = Literal["steady", "new_shape"]
LEAST_GAIN = 0.05  # a few processes can agree by chance, and less is not worth an option


class Figure(NamedTuple):
    """Milliseconds, over several processes: these differ more than the runs within one."""

    median: float
    least: float
    most: float

    def is_clearly_below(self, other: Figure) -> bool:
        return self.most < other.least and self.median < other.median * (1 - LEAST_GAIN)


class Result(NamedTuple):
    candidate: Candidate
    timings: tuple[Timing, ...] = ()
    error: OrtbootError | None = None

    def figure(self, measure: Measure | Literal["first_run"]) -> Figure | None:
        values = [getattr(timing, measure) for timing in self.timings]
        if not values or None in values:
            return None
        return Figure(statistics.median(values), min(values), max(values))

    @property
    def distance(self) -> float | None:
        return max((timing.distance for timing in self.timings), default=None)

    @property
    def gives_other_results(self) -> bool:
        return self.distance is not None and self.distance > distance.TOLERATED

    @property
    def is_sound(self) -> bool:
        return self.error is None and not self.gives_other_results

    def beats(self, other: Result, measure: Measure) -> bool:
        ours, theirs = self.figure(measure), other.figure(measure)
        return bool(ours and theirs and ours.is_clearly_below(theirs))


def on_the_cpu(results: Sequence[Result]) -> Result:
    return next(result for result in results if result.candidate == ON_THE_CPU)


def best(results: Sequence[Result], measure: Measure) -> Result:
    """The first that no other clearly beats. The GPU has to clearly beat the CPU."""
    cpu = on_the_cpu(results)
    faster = [result for result in results if result.is_sound and result.beats(cpu, measure)]
    unbeaten = [one for one in faster if not any(other.beats(one, measure) for other in faster)]
    return unbeaten[0] if unbeaten else cpu
