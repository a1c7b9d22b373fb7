"""The CUDA graphs of a session that has asked for `enable_cuda_graph`.

ONNX Runtime never sees that option. Its own graphs are per thread, can never be freed, and break
other threads' work while they are captured.

A graph's scratch memory looks free to its session, and a run of another shape can free what it
reads. So graphs are captured from a twin: a second native session, on a stream of ortboot's, which
the caller cannot reach and which runs nothing else. One lock guards the twin and its graphs.
Whoever finds it taken uses the caller's session, which is an ordinary one.
"""

from __future__ import annotations

import functools
import sys
import threading
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, Sequence

import numpy

from ortboot._data.providers import CUDA, STREAM_OPTION, TENSORRT
from ortboot._errors import Failure, log
from ortboot._inference import arrays, graph_rules, memory, replay, streams, tensors
from ortboot._inference.arrays import ALIGNMENT, DTYPE_NAMES, STANDARD, Tensor
from ortboot._inference.binding import IOBinding, bound_tensors, check_graph_id
from ortboot._inference.graph_rules import GraphCache, Key, ModelFacts
from ortboot._inference.replay import CannotReplay, Replay, Sample
from ortboot._inference.runner import Signature
from ortboot._inference.streams import Buffer, Stream
from ortboot._ort import failures, placement, private, runtime, state
from ortboot._ort.construct import run_entry
from ortboot._ort.model import describe
from ortboot._system.signals import defer_signals

if TYPE_CHECKING:
    from ortboot._inference.runner import Call
    from ortboot._ort.placement import PlacedNodes
    from ortboot._ort.protocols import Native, RunOptions, Session
    from ortboot._ort.request import SessionRequest

RUNS_BEFORE_CAPTURE, RUNS_OPTION = 2, "min_num_runs_before_cuda_graph_capture"
MAX_BUFFER_BYTES = 256 * 2**20  # This is for the inputs and outputs of one call of `run`.
# Another thread can break a capture, by waiting for the whole GPU.
MAX_BROKEN_CAPTURES = 3
# These show a call that no capture allows. The last is from ONNX Runtime's own kernels, which write
# "graph capture" with either case of its first letter.
REFUSAL_PHRASES = (
    "CUDA failure 900",
    "CUDA failure 907",
    "StreamCaptureUnsupported",
    "raph capture",
)
LOCK_WAIT_SECONDS = 0.02  # This is long enough for a replay to end, but not for a capture.
GRAPH_ID_ENTRY, FIRST_GRAPH_ID, NO_GRAPH_ID = "gpu_graph_id", "0", "-1"
GPU_MEMORY_NAME = "Cuda"


class Graphs:
    """Answers the calls of one session from graphs, wherever that gives the same results."""

    def __init__(
        self, twin: Session, stream: Stream, request: SessionRequest, nodes: PlacedNodes
    ) -> None:
        self.signature, self.gpu = Signature.of(twin), stream.gpu
        self._twin: Native | None = private.native(twin)  # It is dropped if it proves useless.
        self._stream, self._name = stream, describe(request.model)
        options = request.providers[CUDA]
        self._callers_stream = int(options.get(STREAM_OPTION, 0))
        self._knows_nodes = bool(nodes)

        state.has_graphs = True
        self._lock = threading.Lock()
        self._cache: GraphCache[Replay] = GraphCache(
            graph_rules.shapes_kept({node.operator for node in nodes}, runtime.release()),
            max(RUNS_BEFORE_CAPTURE, int(options.get(RUNS_OPTION, 0))),
        )
        self._buffer: Buffer | None = None  # Replays take turns, so they can share it.
        self._broken_captures = 0
        self._has_warned = False

    def run(self, call: Call, run_without_graph: Callable[[Call], Sequence[Any]]) -> Sequence[Any]:
        """Replay a call's graph. If it has none, run it without, and then perhaps capture one."""
        if not self._knows_nodes:  # Only a program that binds its inputs answers for the model.
            self._warn_once("its nodes are not listed (that needs ORT 1.24, or 1.32 with NHWC)")
            return run_without_graph(call)
        key = _key_of(call)
        if key is None:
            return run_without_graph(call)
        replayed = self._if_free(key, self._replay_run, call)
        if replayed is not None:
            return replayed

        results = run_without_graph(call)
        if key in self._cache.graphs or set(call.feed) != self.signature.required:
            return results
        size = sum(getattr(each, "nbytes", 0) for each in (*call.feed.values(), *results))
        if size <= MAX_BUFFER_BYTES and self.signature.can_bind(call):
            with self._turn_to_capture(key) as is_granted:
                if is_granted:
                    self._capture_run(key, call, results)
        return results

    def new_binding(self, session: Session) -> IOBinding:
        """Return an IO binding whose runs can be replayed."""
        return IOBinding(session, self.signature)

    def run_binding(
        self, inherited: Callable[..., None], iobinding: Any, run_options: RunOptions | None = None
    ) -> None:
        """Do as `run` does for an IO binding, whose graph serves while the same memory is bound."""
        is_stopped = run_options is not None and run_options.terminate
        graph_id = run_entry(run_options, GRAPH_ID_ENTRY) or FIRST_GRAPH_ID
        wants_graph = not is_stopped and graph_id != NO_GRAPH_ID
        if wants_graph:
            check_graph_id(iobinding, graph_id)
        if not is_stopped and run_entry(run_options, tensors.NO_WAIT_ENTRY) == "1":
            run_options = None  # Replays have another stream, and must not overtake this run.
        run_without_graph = functools.partial(inherited, iobinding, run_options)
        bound = bound_tensors(iobinding, self.signature, self.gpu) if wants_graph else None
        if bound is None:
            run_without_graph()
            return

        inputs, outputs = bound
        shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items())
        key = Key(shapes, (*inputs.items(), *outputs.items()))
        if self._if_free(key, self._replay_bound) is not None:
            return

        with self._turn_to_capture(key) as is_granted:
            if not is_granted:
                run_without_graph()
                return
            self._wait_for_caller()
            values = [arrays.to_numpy(tensor) for tensor in inputs.values()]
            run_without_graph()
            results = [arrays.to_numpy(tensor) for tensor in outputs.values()]
            try:
                with self._giving_up_on_failure():
                    self._add(key, inputs, outputs, Sample(values, results))
            finally:  # The caller's memory ends as that one run has left it.
                replay.write([*outputs.values()], results, self._stream)

    def release_memory(self) -> None:
        """Drop the graphs and free their memory, unless one is being captured."""
        if not self._lock.acquire(timeout=LOCK_WAIT_SECONDS):
            return
        try:
            self._cache.clear()
            self._buffer = None
            if self._twin:
                memory.shrink_arena(self._twin, next(iter(self.signature.outputs)), self.gpu)
        finally:
            self._lock.release()

    def _if_free(self, key: Key, use: Callable[..., list[Any]], *more: object) -> list[Any] | None:
        """Use a key's graph. Return None if there is none, or if it is busy or fails."""
        if self._cache.get(key) is None or self._lock.locked():
            return None
        with self._lock:
            graph = self._cache.graphs.get(key)
            try:
                with streams.using(self.gpu):
                    self._wait_for_caller()
                    return use(graph, *more) if graph else None
            except Failure as failure:  # If a run fails too, it raises ONNX Runtime's own error.
                log(f"a replay has failed: {failure}")
                return None

    def _replay_run(self, graph: Replay, call: Call) -> list[Any]:
        """Replay with a call's values. One stream keeps it behind any that was interrupted."""
        stream, dense = self._stream.handle, []
        for name, target in graph.inputs.items():
            value = call.feed[name]
            if isinstance(value, Tensor):
                address = value.address
            else:
                dense.append(numpy.ascontiguousarray(value))  # It has to outlive its copy.
                address = arrays.address_of(dense[-1])
            streams.copy(target.address, address, value.nbytes, stream)
        graph.launch()
        outputs = [graph.outputs[name] for name in call.names]
        return tensors.deliver(outputs, call.library or STANDARD, stream)

    def _replay_bound(self, graph: Replay) -> list[Any]:
        try:
            graph.launch()
        finally:  # Even after Ctrl-C, the caller may free its memory next.
            streams.wait_for(self._stream.handle)
        return []

    def _wait_for_caller(self) -> None:
        if self._callers_stream:
            streams.wait_for(self._callers_stream)

    @contextmanager
    def _turn_to_capture(self, key: Key) -> Iterator[bool]:
        """Yield whether to capture a key now. If so, the block is alone and Ctrl-C waits for it."""
        if self._lock.locked() or key in self._cache.graphs or sys.is_finalizing():
            yield False
            return
        with self._lock:
            if self._twin and self._cache.admits(key):
                with defer_signals(), state.gate.exclusive_if_free() as is_free:
                    if is_free:
                        with streams.using(self.gpu):
                            yield True
                        return
        yield False

    def _capture_run(self, key: Key, call: Call, results: Sequence[Any]) -> None:
        outputs = dict(zip(call.names, results))
        sample = Sample([*map(_on_host, call.feed.values())], [*map(_on_host, outputs.values())])
        input_bytes = sum(map(_aligned_size, sample.inputs))
        size = input_bytes + sum(map(_aligned_size, sample.outputs))
        with self._giving_up_on_failure():
            # Earlier graphs keep the buffer that they have. Doubling it keeps those few.
            if self._buffer is None or self._buffer.size < size:
                self._buffer = Buffer(self.gpu, 2 ** (size - 1).bit_length())
            placed_inputs = self._place_in_buffer(call.feed, self.signature.inputs, offset=0)
            placed_outputs = self._place_in_buffer(outputs, self.signature.outputs, input_bytes)
            self._add(key, placed_inputs, placed_outputs, sample)

    def _place_in_buffer(
        self, named: Mapping[str, Any], dtypes: Mapping[str, Any], offset: int
    ) -> dict[str, Tensor]:
        """Return a tensor of each array's shape. They follow one another from that offset."""
        buffer, placed = self._buffer, {}
        assert buffer
        for name, array in named.items():
            address = buffer.address + offset
            placed[name] = Tensor(address, tuple(array.shape), dtypes[name], self.gpu, buffer)
            offset += _aligned_size(placed[name])
        return placed

    def _add(
        self, key: Key, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], sample: Sample
    ) -> None:
        assert self._twin
        try:
            self._cache.graphs[key] = Replay(self._twin, self._stream, inputs, outputs, sample)
        finally:  # A callback of ONNX Runtime's would abort the process if it outlived the twin.
            streams.wait_for(self._stream.handle)
        self._broken_captures = 0
        log(f"{self._name} has a new CUDA graph.")

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """Swallow the failure of a capture, and end the graphs unless a later one may succeed."""
        try:
            yield
            return
        except CannotReplay as refusal:
            reason = str(refusal)
        except Exception as error:
            if not isinstance(error, Failure) and not failures.is_from_ort(error):
                raise
            log(f"a capture has failed: {error}")
            self._broken_captures += 1
            if any(phrase in str(error) for phrase in REFUSAL_PHRASES):
                reason = "one of its nodes waits for a result from the GPU"
            elif self._broken_captures >= MAX_BROKEN_CAPTURES:
                reason = f"{MAX_BROKEN_CAPTURES} captures have failed (the log says why)"
            else:
                return
        self._cache.clear()
        self._twin = self._buffer = None
        self._warn_once(reason)

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            placement.warn_of_no_graph(self._name, reason)


def why_no_graph(session: Session, nodes: PlacedNodes) -> str:
    """Return why a session can have no graph, in words that follow "as", or ""."""
    facts = ModelFacts(
        operators={node.operator for node in nodes},
        has_tensorrt=TENSORRT in session.get_providers(),
        shares_arena=memory.shares_arena(session),
        is_profiled=session.get_session_options().enable_profiling,
    )
    if nodes:  # A release that lists its nodes also tells where its inputs and outputs are.
        facts = facts._replace(
            cpu_inputs=_on_the_cpu(session.get_inputs(), session.get_input_memory_infos()),
            cpu_outputs=_on_the_cpu(session.get_outputs(), session.get_output_memory_infos()),
        )
    return graph_rules.why_no_graph(facts)


def _on_the_cpu(arguments: Sequence[Any], memories: Sequence[Any]) -> list[str]:
    return [each.name for each, its in zip(arguments, memories) if its.name != GPU_MEMORY_NAME]


def _key_of(call: Call) -> Key | None:
    """Return what a call must share with another to use its graph, or None if it can have none."""
    if call.run_options is not None:
        return None
    shapes = []
    for name, value in call.feed.items():
        if type(value) is Tensor:
            shapes.append((name, value.shape, value.dtype))
        elif type(value) is numpy.ndarray and value.dtype in DTYPE_NAMES:
            shapes.append((name, value.shape, DTYPE_NAMES[value.dtype]))
        else:
            return None
    return Key(tuple(shapes), tuple(call.names))


def _on_host(value: Any) -> Any:
    library = arrays.library_of(value)
    return arrays.to_numpy(library.read(value) if library else value)


def _aligned_size(array: Any) -> int:
    """Return the bytes that an array takes if the next is to have an aligned address of its own."""
    return int(array.nbytes // ALIGNMENT + 1) * ALIGNMENT
