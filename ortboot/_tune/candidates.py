"""The ways to run a model that are worth timing."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from ortboot._data.providers import CONV_SEARCH_OPTION, CUDA
from ortboot._doctor.placement import Placement, convolves_on_the_gpu
from ortboot._session import options
from ortboot._session.request import default_conv_search

GRAPH, NHWC, TF32 = "enable_cuda_graph", "prefer_nhwc", "use_tf32"


class Candidate(NamedTuple):
    name: str
    options: Mapping[str, object] | None  # for `create_session`; None on the CPU

    @property
    def has_a_graph(self) -> bool:
        return GRAPH in (self.options or {})


ON_THE_CPU = Candidate("CPU", None)
AS_IT_COMES = Candidate("GPU", {})
SEARCHES = {
    "HEURISTIC": Candidate("GPU, heuristic search", {CONV_SEARCH_OPTION: "HEURISTIC"}),
    "EXHAUSTIVE": Candidate("GPU, exhaustive search", {CONV_SEARCH_OPTION: "EXHAUSTIVE"}),
    "DEFAULT": Candidate(
        "GPU, no search", {CONV_SEARCH_OPTION: "DEFAULT"}
    ),  # cuDNN's fallback kernels
}
WITH_NHWC = Candidate("GPU, NHWC", {NHWC: True})
WITH_A_GRAPH = Candidate("GPU, CUDA graph", {GRAPH: True})
WITH_BOTH = Candidate("GPU, CUDA graph, NHWC", {GRAPH: True, NHWC: True})
IN_FULL_PRECISION = Candidate("GPU, no TF32", {TF32: False})


def worth_timing(
    placement: Placement, release: tuple[int, ...], has_one_shape: bool
) -> list[Candidate]:
    """The simplest first, which is the order of preference among equals."""
    may_convolve = convolves_on_the_gpu(placement) is not False
    has_copies = placement.copies.to_cpu or placement.copies.to_gpu
    can_be_a_graph = has_one_shape and placement.gpu and not has_copies

    candidates = [ON_THE_CPU, AS_IT_COMES]
    if may_convolve:
        candidates += [
            each for name, each in SEARCHES.items() if name != default_conv_search(release)
        ]
        candidates.append(WITH_NHWC)
    if can_be_a_graph:
        candidates.append(WITH_A_GRAPH)
    if can_be_a_graph and may_convolve:
        candidates.append(WITH_BOTH)
    return [each for each in candidates if is_in(each, release)]


def is_in(candidate: Candidate, release: tuple[int, ...]) -> bool:
    checked = options.normalise(CUDA, (candidate.options or {}).items(), release)
    return all(
        release >= (1, options.first_minor_with(CUDA, name, value))
        for name, value in checked.items()
    )
