"""Which models can be replayed, and which shapes get a CUDA graph. Nothing here uses the GPU."""

from __future__ import annotations

from collections import Counter
from typing import Collection, Generic, Hashable, NamedTuple, Sequence, TypeVar

from ortboot._data.providers import CONTROL_FLOW_OPERATORS, FILTERING_OPERATORS, RANDOM_OPERATORS

T = TypeVar("T")

MAX_GRAPHS = 32
MAX_BUFFER_BYTES = 256 * 2**20  # This is for the inputs and outputs of all a session's graphs.
# A graph gives way only after this many runs without it, so that many shapes in turn do not churn.
IDLE_RUNS = 2000
MAX_KEYS_COUNTED = 1000


class ModelFacts(NamedTuple):
    """What a session shows of its model, before any run.

    Attributes:
        operators: The operators of its nodes, or none if ONNX Runtime does not tell.
        cpu_inputs: The inputs whose values are read on the CPU, as the shape of a Reshape is.
        cpu_outputs: The outputs that are computed on the CPU.
    """

    operators: Collection[str]
    cpu_inputs: Sequence[str] = ()
    cpu_outputs: Sequence[str] = ()
    has_tensorrt: bool = False
    shares_arena: bool = False


def why_no_graph(facts: ModelFacts) -> str:
    """Return why no graph of a model can be right, in words that follow "as", or ""."""
    if facts.has_tensorrt:
        return "the session has TensorRT"
    if facts.shares_arena:
        return "other sessions share its memory, through session.use_env_allocators"
    for name in sorted(facts.operators):
        if name in RANDOM_OPERATORS:
            return f"its {name} would draw the same numbers in every replay"
        if name in CONTROL_FLOW_OPERATORS:
            return f"its {name} would take the same path in every replay"
        if name in FILTERING_OPERATORS:
            return f"its {name} would give the same number of results in every replay"
    return ""


def why_no_graph_of_run(facts: ModelFacts) -> str:
    """Return why plain `run` cannot use a graph, or "".

    It takes any values, whereas a program that binds its inputs answers for those itself.
    """
    reason = why_no_graph(facts)
    if reason:
        return reason
    if not facts.operators:
        return "ONNX Runtime lists none of its nodes (it does for ONNX models from 1.24)"
    if facts.cpu_inputs:
        return f"its input {facts.cpu_inputs[0]!r} is read on the CPU"
    if facts.cpu_outputs:
        return f"its output {facts.cpu_outputs[0]!r} is made on the CPU"
    return ""


class _Entry(Generic[T]):
    """A graph, the bytes of its buffers, and the number of the last run that used it."""

    def __init__(self, graph: T, size: int, last_used: int) -> None:
        self.graph, self.size, self.last_used = graph, size, last_used


class GraphCache(Generic[T]):
    """A bounded set of graphs, each under a key that stands for the shapes of a call."""

    def __init__(self, runs_before_capture: int) -> None:
        self._runs_before_capture = runs_before_capture
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._counts: Counter[Hashable] = Counter()
        self._largest: list[Sequence[int]] = []  # None of these fits within another.
        self._runs = 0

    def get(self, key: Hashable) -> T | None:
        """Note that a run begins, and return the graph for it, if there is one."""
        self._runs += 1
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_used = self._runs
        return entry.graph

    def note_run(self, dimensions: Sequence[int] | None) -> None:
        """Drop every graph if a run without one may have been the largest yet.

        Such a run makes ONNX Runtime replace buffers of its own that graphs read, as it does the
        ones with which Gemm adds its bias. None stands for a run that may have done anything.
        """
        if dimensions is not None:
            if any(_fits_within(dimensions, large) for large in self._largest):
                return
            larger = [each for each in self._largest if not _fits_within(each, dimensions)]
            self._largest = [*larger, dimensions]
        self.clear()

    def wants(self, key: Hashable, size: int) -> bool:
        """Count a run of a key, and return whether to capture it, making room if need be."""
        if len(self._counts) >= MAX_KEYS_COUNTED:
            self._counts.clear()
        self._counts[key] += 1
        if self._counts[key] < self._runs_before_capture or size > MAX_BUFFER_BYTES:
            return False
        while not self._has_room_for(size):
            oldest = min(self._entries, key=lambda each: self._entries[each].last_used)
            if self._runs - self._entries[oldest].last_used < IDLE_RUNS:
                return False
            del self._entries[oldest], self._counts[oldest]
        return True

    def add(self, key: Hashable, graph: T, size: int) -> None:
        """Keep a graph that was wanted."""
        self._entries[key] = _Entry(graph, size, self._runs)

    def clear(self) -> None:
        """Drop every graph. Shapes that are still in use will get a new one."""
        self._entries.clear()
        self._counts.clear()

    def _has_room_for(self, size: int) -> bool:
        in_use = sum(entry.size for entry in self._entries.values())
        return len(self._entries) < MAX_GRAPHS and in_use + size <= MAX_BUFFER_BYTES


def _fits_within(small: Sequence[int], large: Sequence[int]) -> bool:
    return len(small) == len(large) and all(a <= b for a, b in zip(small, large))
