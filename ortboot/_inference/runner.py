"""What `run` does for a session of ortboot's."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from ortboot._advice.explain import ExplainFailures
from ortboot._data.providers import CONVOLUTIONS, CUDA, GRAPH_OPTIONS
from ortboot._errors import Failure, SlowModelWarning, bad_option, log, printable, warn
from ortboot._gpu import driver
from ortboot._gpu import state as gpu_state
from ortboot._inference import memory, shapes
from ortboot._inference.call import Call, foreign_arrays
from ortboot._ort import construct, failures, out_of_memory
from ortboot._ort.model import describe, source_of
from ortboot._session import slow_model, state
from ortboot._system.ort_install import release_of

if TYPE_CHECKING:
    from ortboot._inference.graphs import Graphs
    from ortboot._inference.tensors import Tensors
    from ortboot._ort.protocols import Binding, Ort, RunOptions, Session

# A release lets the runs of other threads end first, as it cannot free a region that one is using.
DRAIN_SECONDS, POLL_SECONDS = 0.5, 0.001
# torch and CuPy each have a class of this name, and raise it if they cannot allocate an output.
OUT_OF_MEMORY_CLASS = "OutOfMemoryError"


class Runner:
    """Runs one session, and looks after its memory.

    The caller's session refers to its runner. If that referred back, only the garbage collector
    would free the two. So the runner has an InferenceSession of its own, on the same native one.
    """

    def __init__(self, ort: Ort, session: Session, *, keep_memory: bool) -> None:
        self.session = object.__new__(construct.own_class(ort))
        vars(self.session).update(vars(session))
        self.device_id = construct.require_provider(session, CUDA, None)
        self.keeps_memory = keep_memory
        self.graphs: Graphs | None = None

        self._ort = ort
        self._is_unused = True
        self._tensors_once_used: Tensors | None = None
        self._policy = memory.ReleasePolicy()
        self._plans: shapes.PlanCache | None = None
        self._plans_lock = threading.RLock()
        self._lock = threading.RLock()  # No run begins or is counted while this is held.
        self._threads_running: set[int] = set()
        state.runners[id(self)] = weakref.ref(self)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> Sequence[Any]:
        """Compute the outputs, as `InferenceSession.run` does.

        The feed may also hold arrays that are on the GPU. With those of torch or CuPy, the outputs
        are of the same kind.

        Raises:
            OrtbootError: The GPU is out of memory, or an array has the wrong device or type.
        """
        try:
            return self._run_with_second_try(Call(output_names, input_feed, run_options))
        except Failure:
            with ExplainFailures():  # Any other exception is to stay as ONNX Runtime raised it.
                raise

    def run_with_iobinding(self, iobinding: Binding, run_options: RunOptions | None = None) -> None:
        """Compute a binding's outputs, with the session's graphs."""
        assert self.graphs
        with ExplainFailures():
            self.graphs.run_with_iobinding(iobinding, run_options)

    def call_other_method(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of the session's that can allocate where its graphs have their scratch."""
        assert self.graphs
        with ExplainFailures(), self.graphs.alone():
            self.graphs.stop_replays(name)
            return getattr(self.session, name)(*arguments, **keywords)

    def release_memory(self) -> None:
        """Give back all the memory that the session is not using."""
        if self._has_graph_of_orts():  # Its scratch memory looks unused.
            return
        with self._lock:
            deadline = time.monotonic() + DRAIN_SECONDS
            while self._threads_running and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            with self.graphs.lock if self.graphs else nullcontext():
                if self.graphs is None or self.graphs.drop():
                    with gpu_state.capture_lock, driver.keep_current_context():
                        memory.shrink_arena(self._ort, self.session, self.device_id)

    def __del__(self) -> None:
        if sys.is_finalizing():  # A daemon thread may have been stopped with the lock in its hand.
            return
        state.runners.pop(id(self), None)
        with gpu_state.capture_lock:  # The end of a native session waits for the whole GPU.
            self.graphs = None
            vars(self.session).clear()

    def _run_with_second_try(self, call: Call) -> Sequence[Any]:
        """Run a call. If the GPU is full, free what can be freed and run it once more."""
        try:
            return self._run(call)
        except Exception as error:
            if not out_of_memory.is_shown_by(error) and type(error).__name__ != OUT_OF_MEMORY_CLASS:
                raise
            log(f"freeing memory and trying again after: {error}")
            failures.release_frames(error)
            self.release_memory()
            out_of_memory.free_elsewhere(error, self.device_id)

        try:
            return self._run(call)
        except Exception as error:
            if not out_of_memory.is_shown_by(error):
                raise
            failures.release_frames(error)
            taken = self._release_and_measure()
            options = self.session.get_provider_options().get(CUDA, {})
            problem = out_of_memory.explain("batch", str(error), self.device_id, options, taken)
            raise Failure(problem) from (None if isinstance(error, Failure) else error)

    def _run(self, call: Call) -> Sequence[Any]:
        """Run a call once, and then give memory back if that is due."""
        thread = threading.get_ident()
        try:
            with self._lock:
                self._threads_running.add(thread)
            if foreign_arrays(call.feed):
                call = self._tensors().accept(call)
            if self._is_unused:
                self._prepare_first_run(call)
            if self.graphs:
                outputs = self.graphs.run(call, self._run_without_graph)
            else:
                outputs = self._run_without_graph(call)
        finally:
            self._threads_running.discard(thread)

        if not self.keeps_memory:
            size = 0
            for array in (*call.feed.values(), *outputs):
                size += getattr(array, "nbytes", 0)
            with self._lock:
                if self._policy.is_due_after(size, time.monotonic()):
                    self.release_memory()
        return outputs

    def _prepare_first_run(self, call: Call) -> None:
        """Do what would otherwise have lengthened the session's creation, or needs a feed."""
        self._is_unused = False
        if CONVOLUTIONS & slow_model.operators_of(self.session, CUDA):
            release = release_of(self._ort.__version__)
            self._plans = shapes.PlanCache(release, has_graphs=self.graphs is not None)
        small_feed = None if self.keeps_memory else memory.small_first_feed(self.session, call.feed)
        if small_feed:
            with self.graphs.alone() if self.graphs else nullcontext():
                memory.run_quietly(self.session, small_feed, self._ort.RunOptions())

    def _tensors(self) -> Tensors:
        if self._tensors_once_used is None:
            from ortboot._inference.tensors import Tensors

            self._tensors_once_used = Tensors(self.session, self.device_id)
        return self._tensors_once_used

    def _run_without_graph(self, call: Call) -> Sequence[Any]:
        names, feed, run_options, library = call
        if library:
            outputs: Sequence[Any] = failures.retry_during_capture(self._tensors().run, call)
        else:
            outputs = failures.retry_during_capture(self.session.run, names, feed, run_options)
        if not outputs and self._has_graph_of_orts():
            raise bad_option(
                "ONNX Runtime has replayed a CUDA graph of its own, which gives run() no outputs.",
                "Use IO binding, or pass enable_cuda_graph to ortboot, with 1.18 or later.",
            )
        if self._plans:
            self._watch_shapes(call)
        return outputs

    def _watch_shapes(self, call: Call) -> None:
        """Warn, only once, if the session keeps planning its convolutions."""
        with self._plans_lock:
            plans = self._plans
            if not plans or not plans.is_thrashing_after(shapes.shapes_for_convolutions(call.feed)):
                return
            self._plans = None
        message = f"{describe(source_of(self.session))} {shapes.advice(plans.capacity)}"
        warn(SlowModelWarning(printable(message)))

    def _release_and_measure(self) -> int:
        """Give back what is unused, and return how many bytes that has freed."""
        before = driver.memory(self.device_id)
        self.release_memory()
        after = driver.memory(self.device_id)
        return max(0, after.free - before.free) if before and after else 0

    def _has_graph_of_orts(self) -> bool:
        """Return whether ONNX Runtime captures graphs of this session itself."""
        all_options = self.session.get_provider_options()
        return any(
            all_options.get(provider, {}).get(name) in ("1", "True", "true")
            for provider, name in GRAPH_OPTIONS.items()
            if not (self.graphs and provider == CUDA)
        )
