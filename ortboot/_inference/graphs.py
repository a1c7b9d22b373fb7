"""The CUDA graphs of a session that has asked for `enable_cuda_graph`.

ONNX Runtime never sees that option. Its own graphs are per thread, can never be freed, and break
other threads' work while they are captured. The session gets a stream of ortboot's instead, and
graphs are captured from that. They use the arena's free memory as scratch, so one lock keeps each
run of the session alone.
"""

from __future__ import annotations

import threading
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, Hashable, Iterator, Mapping, Sequence

import numpy

from ortboot._data.providers import STREAM_OPTION, TENSORRT
from ortboot._errors import Failure, SlowModelWarning, log, printable, warn
from ortboot._gpu.capture import CannotReplay, Graph
from ortboot._inference import graph_rules, memory, replay, streams
from ortboot._inference.call import Call
from ortboot._inference.exchange import Tensor
from ortboot._inference.graph_rules import GraphCache, ModelFacts
from ortboot._inference.replay import Replay
from ortboot._inference.tensors import NO_WAIT_ENTRY, Tensors
from ortboot._ort import construct, failures
from ortboot._ort.construct import run_entry
from ortboot._ort.model import describe, source_of
from ortboot._session import slow_model, state

if TYPE_CHECKING:
    from ortboot._inference.streams import Stream
    from ortboot._ort.protocols import Binding, Ort, RunOptions, Session

    RunWithoutGraph = Callable[[Call], Sequence[Any]]

# The first run of a shape plans its memory, and the second allocates by that plan.
RUNS_BEFORE_CAPTURE, RUNS_OPTION = 2, "min_num_runs_before_cuda_graph_capture"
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
GRAPH_ID_ENTRY, NO_GRAPH_ID = "gpu_graph_id", "-1"
GPU_MEMORY_NAME = "Cuda"


class Graphs:
    """Serves the runs of one session from graphs, wherever that gives the same results."""

    def __init__(
        self, ort: Ort, session: Session, stream: Stream, options: Mapping[str, str]
    ) -> None:
        """`options` are CUDA's, as the caller gave them."""
        self.lock = threading.RLock()
        self._ort, self._session, self._stream = ort, session, stream
        self._on_the_gpu = streams.using(stream.device_id)
        self._tensors = Tensors(session, stream.device_id)
        self._callers_stream = int(options.get(STREAM_OPTION, 0))
        runs_before_capture = max(RUNS_BEFORE_CAPTURE, int(options.get(RUNS_OPTION, 0)))
        self._replays: GraphCache[Replay] = GraphCache(runs_before_capture)
        # Each of these graphs is kept with its binding, whose memory it uses.
        self._bound_graphs: dict[str, tuple[Graph, Binding]] = {}

        facts = _facts_of(session)
        self._why_no_graph = graph_rules.why_no_graph(facts)
        self._why_no_replay = graph_rules.why_no_graph_of_run(facts)
        self._broken_captures = 0
        self._has_warned = False

    def run(self, call: Call, run_without_graph: RunWithoutGraph) -> Sequence[Any]:
        """Replay a call's graph. If it has none, run it without, and then perhaps capture one."""
        key = _key_of(call)
        with self.lock, self._on_the_gpu:
            known = self._replays.get(key) if call.run_options is None else None
            if known:
                self._wait_for_caller()
                return known.run(call)

            outputs = self._run_and_drop_stale_graphs(key, call, run_without_graph)
            if key is not None and call.run_options is None and not self._why_no_replay:
                with self.alone():
                    self._capture_run(key, call, outputs)
            self._warn_once(self._why_no_replay)
            return outputs

    def run_with_iobinding(self, iobinding: Binding, run_options: RunOptions | None) -> None:
        """Do as ONNX Runtime does: capture the first run with each gpu_graph_id, and replay it."""
        graph_id = run_entry(run_options, GRAPH_ID_ENTRY) or "0"
        if run_entry(run_options, NO_WAIT_ENTRY) == "1":
            run_options = None  # The caller cannot wait for a stream of ours, so each run does.
        with self.alone():
            self.stop_replays("run_with_iobinding")
            if graph_id in self._bound_graphs:
                self._bound_graphs[graph_id][0].launch(self._stream.handle)
                return

            self._session.run_with_iobinding(iobinding, run_options)
            if graph_id != NO_GRAPH_ID:
                if not self._why_no_graph:
                    self._try_capture(self._capture_binding, graph_id, iobinding, run_options)
                self._warn_once(self._why_no_graph)

    def drop(self) -> bool:
        """Drop the graphs that can be captured again, and return whether none is left."""
        self._replays.clear()
        return not self._bound_graphs

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep other runs out, and wait for the stream on which the caller wanted this one.

        At the end, wait for the session's stream. ONNX Runtime may have left a callback there,
        which would abort the process if the session ended first.
        """
        with self.lock, self._on_the_gpu:
            self._wait_for_caller()
            yield
            streams.wait_for(self._stream.handle)

    def stop_replays(self, method: str) -> None:
        """Stop replaying `run`, which could overwrite what the program now keeps in the arena."""
        self._why_no_replay = self._why_no_replay or f"the program also calls {method}"
        self._replays.clear()

    def _wait_for_caller(self) -> None:
        if self._callers_stream:
            streams.wait_for(self._callers_stream)

    def _run_and_drop_stale_graphs(
        self, key: Hashable, call: Call, run_without_graph: RunWithoutGraph
    ) -> Sequence[Any]:
        """Run a call without a graph, and drop the graphs whose memory that may have freed."""
        dimensions = None
        try:
            with self.alone():
                outputs = run_without_graph(call)
            if key is not None and not run_entry(call.run_options, memory.SHRINK_ENTRY):
                dimensions = _dimensions_of(call)
        finally:
            self._replays.note_run(dimensions)
        return outputs

    def _capture_run(self, key: Hashable, call: Call, outputs: Sequence[Any]) -> None:
        tensors = self._tensors
        if not tensors.can_bind(call) or call.feed.keys() != tensors.required:
            self._why_no_replay = "it has inputs or outputs that cannot be bound to the GPU"
            return
        inputs = _described(call.feed, tensors.inputs)
        results = _described(dict(zip(call.names or tensors.outputs, outputs)), tensors.outputs)
        if self._replays.wants(key, replay.size_of([*inputs.values(), *results.values()])):
            self._try_capture(self._add_replay, key, call, inputs, results)

    def _add_replay(
        self, key: Hashable, call: Call, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        new = Replay(self._stream, inputs, outputs)
        new.capture(self._ort, self._session, call)
        self._replays.add(key, new, new.nbytes)

    def _capture_binding(self, graph_id: str, binding: Binding, options: RunOptions | None) -> None:
        self._session.run_with_iobinding(binding, options)  # This is the second run.
        graph = Graph(self._stream)
        replay.capture_binding(
            self._ort, self._session, binding, graph, self._stream, options, owns_outputs=False
        )
        self._bound_graphs[graph_id] = graph, binding

    def _try_capture(self, capture: Callable[..., None], *arguments: object) -> None:
        """Capture, unless a session is being created. If that fails for good, note the reason."""
        try:
            with state.gate.exclusive_if_free() as is_free:
                if is_free:
                    capture(*arguments)
                    self._broken_captures = 0
                    log(f"{describe(source_of(self._session))} has a new CUDA graph.")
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
        self._why_no_graph = self._why_no_replay = reason
        self._replays.clear()

    def _warn_once(self, reason: str) -> None:
        if reason and not self._has_warned:
            self._has_warned = True
            model = describe(source_of(self._session))
            warn(SlowModelWarning(printable(f"{model} runs without a CUDA graph, as {reason}.")))


def _facts_of(session: Session) -> ModelFacts:
    sess_options = session.get_session_options()
    facts = ModelFacts(
        operators=slow_model.operators_of(session),
        has_tensorrt=TENSORRT in session.get_providers(),
        shares_arena=construct.config_entry(sess_options, "session.use_env_allocators") == "1",
    )
    if not facts.operators:
        return facts
    return facts._replace(
        cpu_inputs=_on_the_cpu(session.get_inputs(), session.get_input_memory_infos()),
        cpu_outputs=_on_the_cpu(session.get_outputs(), session.get_output_memory_infos()),
    )


def _on_the_cpu(arguments: Sequence[Any], memories: Sequence[Any]) -> list[str]:
    return [each.name for each, its in zip(arguments, memories) if its.name != GPU_MEMORY_NAME]


def _key_of(call: Call) -> Hashable:
    """Return what a call must share with another to use its graph, or None if it can have none."""
    inputs = []
    for name, value in call.feed.items():
        if not isinstance(value, (numpy.ndarray, Tensor)):
            return None
        inputs.append((name, value.shape, value.dtype))
    return tuple(call.names or ()), tuple(inputs)


def _dimensions_of(call: Call) -> list[int]:
    return [size for name in sorted(call.feed) for size in call.feed[name].shape]


def _described(arrays: Mapping[str, Any], dtypes: Mapping[str, str | None]) -> dict[str, Tensor]:
    """Return the shape and the dtype of each array, as tensors that have no memory yet."""
    return {n: Tensor(0, tuple(a.shape), str(dtypes[n]), owner=None) for n, a in arrays.items()}
