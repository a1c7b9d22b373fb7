"""Choosing which ways to run a model are worth timing, and then which of them is best."""

from __future__ import annotations

import statistics
from typing import Literal, Mapping, NamedTuple, Sequence

from ortboot._data.providers import CONV_SEARCH_OPTION, CUDA, GRAPH_OPTION, NHWC_OPTION
from ortboot._data.releases import FIRST_TO_LIST_NHWC_NODES, FIRST_TO_LIST_NODES
from ortboot._doctor.placement import has_gpu_convolutions
from ortboot._doctor.report import Placement
from ortboot._errors import OrtbootError
from ortboot._ort import options
from ortboot._types import Shapes

# This names the time by which the candidates are compared.
Measure = Literal["steady", "new_shape"]

TF32_OPTION = "use_tf32"
# Outputs that are further from the CPU's are wrong. TF32 and float16 give 0.001 to 0.01.
MAX_DISTANCE = 0.02
# A few processes can agree by chance, and a smaller gain is not worth an option.
MIN_GAIN = 0.05


class Candidate(NamedTuple):
    """A way to run the model.

    Attributes:
        options: The provider options, or None for the CPU.
        shapes: This is never "auto", whose times would be a mixture of the other two.
    """

    name: str
    options: Mapping[str, object] | None
    shapes: Shapes = "fixed"

    @property
    def uses_cuda_graph(self) -> bool:
        return GRAPH_OPTION in (self.options or {})

    def is_supported_by(self, release: tuple[int, ...]) -> bool:
        """Return whether a release of ONNX Runtime has all of these options."""
        checked = options.normalise(CUDA, (self.options or {}).items(), release)
        return all(
            release >= (1, options.first_minor_with(CUDA, name, value))
            for name, value in checked.items()
        )


ON_CPU = Candidate("CPU", None)
PLAIN_GPU = Candidate("GPU", {})
REWRITTEN = Candidate("GPU, rewritten", {}, "changing")
WITH_EXHAUSTIVE_SEARCH = Candidate("GPU, exhaustive search", {CONV_SEARCH_OPTION: "EXHAUSTIVE"})
# Despite its name, this value takes cuDNN's fallback kernels.
WITHOUT_SEARCH = Candidate("GPU, no search", {CONV_SEARCH_OPTION: "DEFAULT"})
WITH_NHWC = Candidate("GPU, NHWC", {NHWC_OPTION: True})
WITH_GRAPH = Candidate("GPU, CUDA graph", {GRAPH_OPTION: True})
WITH_GRAPH_AND_NHWC = Candidate("GPU, CUDA graph, NHWC", {GRAPH_OPTION: True, NHWC_OPTION: True})
WITHOUT_TF32 = Candidate("GPU, no TF32", {TF32_OPTION: False})


class Timing(NamedTuple):
    """What one process measured for a candidate. The times are in milliseconds.

    Attributes:
        first_run: The time of the first run.
        new_shape: The median time of a first run with another shape, if the model takes one.
        steady: The median time of a run once the session is warm. From several threads, that is the
            time that passes for each run.
        distance: How far the outputs are from the CPU's, as `trials.distance` measures it, or None
            if none of them can be compared.
    """

    first_run: float
    new_shape: float | None
    steady: float
    distance: float | None


class Spread(NamedTuple):
    """One time over several processes, which differ more than the runs within one process do."""

    median: float
    least: float
    most: float


class Result(NamedTuple):
    """The timings of a candidate, and the error that ended them, if there was one."""

    candidate: Candidate
    timings: tuple[Timing, ...] = ()
    error: OrtbootError | None = None

    @property
    def distance(self) -> float | None:
        """The greatest distance from the CPU's outputs, or None if none was measured."""
        distances = [timing.distance for timing in self.timings if timing.distance is not None]
        return max(distances, default=None)

    @property
    def has_wrong_outputs(self) -> bool:
        return self.distance is not None and self.distance > MAX_DISTANCE

    @property
    def ok(self) -> bool:
        """Whether the candidate has neither failed nor given wrong outputs."""
        return self.error is None and not self.has_wrong_outputs

    def spread(self, measure: Measure | Literal["first_run"]) -> Spread | None:
        """Return one of the times over all the processes, or None if it was not measured."""
        values = [getattr(timing, measure) for timing in self.timings]
        if not values or None in values:
            return None
        return Spread(statistics.median(values), min(values), max(values))

    def beats(self, other: Result, measure: Measure) -> bool:
        """Return whether this was faster than the other in every process, and by enough."""
        ours, theirs = self.spread(measure), other.spread(measure)
        if ours is None or theirs is None:
            return False
        return ours.most < theirs.least and ours.median < theirs.median * (1 - MIN_GAIN)


def candidates_for(
    placement: Placement, release: tuple[int, ...], may_rewrite: bool
) -> list[Candidate]:
    """Return the candidates that are worth timing, with the CPU first and the simpler ones next."""
    may_have_convolutions = has_gpu_convolutions(placement) is not False
    has_copies = placement.copies.to_cpu or placement.copies.to_gpu
    can_use_graph = release >= FIRST_TO_LIST_NODES and placement.gpu and not has_copies

    candidates = [ON_CPU, PLAIN_GPU]
    if may_have_convolutions:
        candidates += [WITH_EXHAUSTIVE_SEARCH, WITHOUT_SEARCH, WITH_NHWC]
    if may_have_convolutions and may_rewrite:
        candidates.append(REWRITTEN)
    if can_use_graph:
        candidates.append(WITH_GRAPH)
    if can_use_graph and may_have_convolutions and release >= FIRST_TO_LIST_NHWC_NODES:
        candidates.append(WITH_GRAPH_AND_NHWC)
    return [each for each in candidates if each.is_supported_by(release)]


def cpu_result(results: Sequence[Result]) -> Result:
    return next(result for result in results if result.candidate == ON_CPU)


def best(results: Sequence[Result], measure: Measure) -> Result:
    """Return the first result that beats the CPU and that no other beats, or else the CPU's."""
    cpu = cpu_result(results)
    faster = [result for result in results if result.ok and result.beats(cpu, measure)]
    for result in faster:
        if not any(other.beats(result, measure) for other in faster):
            return result
    return cpu
