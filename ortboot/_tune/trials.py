"""Running and timing the model. Any of this may crash, so it is meant for a child process."""

from __future__ import annotations

import math
import statistics
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Iterable, NamedTuple, Sequence

import numpy

from ortboot._advice.explain import ExplainFailures
from ortboot._api import create_session
from ortboot._doctor.cpu_nodes import read_graph
from ortboot._doctor.placement import Input, inputs_of
from ortboot._errors import Failure, OrtbootError, Problem, bad_option
from ortboot._inference.runner import GpuRunner, runner_of
from ortboot._ort import failures, private
from ortboot._system import child
from ortboot._tune.choice import Candidate, Timing
from ortboot._tune.inputs import Feed, shapes_of, with_other_shapes, with_zeros

if TYPE_CHECKING:
    from ortboot._ort.protocols import Session

Outputs = Sequence[Any]

MIN_NEW_SHAPES = 3  # This many are timed after the first shape, if the model takes them.
STEADY_SECONDS = 0.3
TURNS_TO_CAPTURE = 2  # A shape is captured in its second run, and its third is a replay.
ROUNDING_DISTANCE = 0.0001  # Two runs on the CPU that differ by more have a random output.


class Workload(NamedTuple):
    """The model, and what every candidate is given to run.

    Attributes:
        feeds: The inputs that the user asked for.
        made_up: The inputs whose values come from no file.
        extra_feeds: Inputs of further shapes, which serve only to time a new shape.
        expected: The CPU's outputs for each of `feeds`.
        stable_outputs: The indexes of the outputs that are the same in every run on the CPU.
        threads: The number of threads that run the warm session at once.
    """

    model: str
    feeds: Sequence[Feed]
    made_up: Sequence[Input] = ()
    extra_feeds: Sequence[Feed] = ()
    expected: Sequence[Outputs] = ()
    stable_outputs: Sequence[int] = ()
    threads: int = 1


def read_inputs(model: str) -> tuple[Input, ...]:
    """Return the inputs that a model takes."""
    child.report_progress("loading the model on the CPU")
    inputs = inputs_of(_cpu_session(model))
    # Only the file tells a scalar from an input of unknown rank.
    graph = None if all(spec.shape for spec in inputs) else read_graph(model)
    if graph is not None:
        return tuple(spec._replace(has_rank=graph.has_rank(spec.name)) for spec in inputs)
    if any(spec.shape for spec in inputs):
        return inputs
    # Hardly a model that is worth timing takes nothing but scalars.
    return tuple(spec._replace(has_rank=False) for spec in inputs)


def add_cpu_results(workload: Workload) -> Workload:
    """Run the model on the CPU, and add its outputs and further shapes that it is seen to take."""
    child.report_progress("running the model on the CPU")
    session = _cpu_session(workload.model)
    runner = _Runner(session, "CPU")
    made_up = {spec.name for spec in workload.made_up}
    feeds = [_first_that_suits(runner, with_zeros(feed, made_up)) for feed in workload.feeds]
    expected = [runner.run(feed) for feed in feeds]
    outputs = [output for of_feed in expected for output in of_feed]
    if any(map(_is_all_nan, outputs)) and all(map(proves_nothing, outputs)):
        summary = "On the CPU, the model gives only NaN or infinity with these inputs."
        raise bad_option(summary, "That cannot be compared. Pass real ones with --inputs FILE.npz.")
    distances = map(distance, runner.run(feeds[0]), expected[0])
    stable = [index for index, each in enumerate(distances) if each <= ROUNDING_DISTANCE]

    shapes = {shapes_of(feed) for feed in feeds}
    extra_feeds = []
    for feed in with_other_shapes(inputs_of(session), feeds[0]):
        if len(shapes) > MIN_NEW_SHAPES:
            break
        if shapes_of(feed) not in shapes and runner.accepts(feed):
            shapes.add(shapes_of(feed))
            extra_feeds.append(feed)
    return workload._replace(
        feeds=feeds, extra_feeds=extra_feeds, expected=expected, stable_outputs=stable
    )


def time_candidate(workload: Workload, candidate: Candidate, device_id: int) -> Timing:
    """Create a session in the way that a candidate says, and time it."""
    child.report_progress("creating the session")
    if candidate.options is None:
        session = _cpu_session(workload.model)
    else:
        session = _gpu_session(workload.model, device_id, candidate)

    child.report_progress("running the model")
    runner = _Runner(session, "CPU" if candidate.options is None else "GPU")
    return _time(runner, workload, TURNS_TO_CAPTURE if candidate.uses_cuda_graph else 0)


def distance(output: Any, expected: Any) -> float:
    """Return how far an output is from the expected one, where 0 means that they are equal.

    For floats, it is the norm of the difference divided by the norm of `expected`. For other types,
    it is the share of values that differ. For a list, it is the greatest among its items.
    """
    if isinstance(expected, dict):
        if not isinstance(output, dict) or output.keys() != expected.keys():
            return math.inf
        in_order = [output[key] for key in expected]
        return _array_distance(numpy.array(in_order), numpy.array(list(expected.values())))
    if isinstance(expected, list):
        if not isinstance(output, list) or len(output) != len(expected):
            return math.inf
        return max(map(distance, output, expected), default=0.0)
    return _array_distance(numpy.asarray(output), numpy.asarray(expected))


def proves_nothing(output: Any) -> bool:
    """Return whether an output is empty or has no finite value, so that a wrong one may match."""
    if isinstance(output, list):
        return all(map(proves_nothing, output))
    return isinstance(output, numpy.ndarray) and (output.size == 0 or _is_all_nan(output))


class _Runner:
    """Runs a session on the "CPU" or the "GPU", and explains an error of ONNX Runtime's."""

    def __init__(self, session: Any, device: str) -> None:
        self._session, self._device = session, device

    def run(self, feed: Feed) -> Outputs:
        """Return the outputs for a feed, or raise an OrtbootError if the model fails on it."""
        try:
            outputs: Outputs = self._session.run(None, feed)
            return outputs
        except Exception as error:
            if not failures.is_from_ort(error):
                raise
            summary = f"The model fails on the {self._device} with these inputs."
            with ExplainFailures():
                raise Failure(Problem("session-failed", summary, (str(error),))) from error

    def accepts(self, feed: Feed) -> bool:
        """Return whether the model runs with a feed."""
        try:
            self.run(feed)
        except OrtbootError:
            return False
        return True

    def milliseconds(self, *feeds: Feed) -> float:
        """Return the mean time of a run, which ends only when the outputs are on the host."""
        start = time.perf_counter()
        for feed in feeds:
            self.run(feed)
        return (time.perf_counter() - start) * 1000 / len(feeds)


def _cpu_session(model: str) -> Session:
    session: Session = create_session(model, "cpu")
    return session


def _gpu_session(model: str, device_id: int, candidate: Candidate) -> Session:
    """Return a candidate's session. Raise if it was to be rewritten, and has the original."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session: Session = create_session(
            model, device_id, provider_options=candidate.options, shapes=candidate.shapes
        )
    runner = runner_of(private.native(session))
    if candidate.shapes == "changing" and not (isinstance(runner, GpuRunner) and runner.original):
        reasons = " ".join(str(each.message) for each in caught)
        raise OrtbootError("session-failed", f"It cannot be rewritten. {reasons}".strip())
    return session


def _is_all_nan(output: Any) -> bool:
    """Return whether an output holds floats, every one of which is NaN or infinite."""
    if not isinstance(output, numpy.ndarray) or output.dtype.kind != "f":
        return False
    return output.size > 0 and not numpy.isfinite(output).any()


def _first_that_suits(runner: _Runner, feeds: Iterable[Feed]) -> Feed:
    """Return the first feed that gives numbers, or else the first that runs, or else the first."""
    with_nan, refused = [], []
    for feed in feeds:
        try:
            outputs = runner.run(feed)
        except OrtbootError:
            refused.append(feed)
            continue
        if not any(map(_is_all_nan, outputs)):
            return feed
        with_nan.append(feed)
    return (with_nan or refused)[0]


def _time(runner: _Runner, workload: Workload, warm_up_turns: int) -> Timing:
    """Time the first run of each shape, then warm runs, and then the further shapes."""
    first_run_by_shape: dict[object, float] = {}
    for feed in workload.feeds:
        first_run_by_shape.setdefault(shapes_of(feed), runner.milliseconds(feed))
    for _ in range(warm_up_turns):
        runner.milliseconds(*workload.feeds)

    steady = _steady_time(runner, workload)
    # The outputs are checked only now, as a CUDA graph can be right at first and wrong later.
    greatest_distance = _greatest_distance(runner, workload)

    first_run, *new_shapes = first_run_by_shape.values()
    new_shapes += [runner.milliseconds(feed) for feed in workload.extra_feeds]
    new_shape = statistics.median(new_shapes) if new_shapes else None
    return Timing(first_run, new_shape, steady, greatest_distance)


def _steady_time(runner: _Runner, workload: Workload) -> float:
    """Return the milliseconds for each warm run."""
    if workload.threads == 1:
        return statistics.median(_warm_turns(runner, workload))
    runners, workloads = [runner] * workload.threads, [workload] * workload.threads
    with ThreadPoolExecutor(workload.threads) as pool:
        list(pool.map(_warm_turns, runners, workloads))  # A thread's first run sets it up.
        start = time.perf_counter()
        turns = sum(map(len, pool.map(_warm_turns, runners, workloads)))
        return (time.perf_counter() - start) * 1000 / (turns * len(workload.feeds))


def _warm_turns(runner: _Runner, workload: Workload) -> list[float]:
    """Run the feeds in turn for a while, and return the milliseconds for a run in each turn."""
    deadline = time.perf_counter() + STEADY_SECONDS
    times = [runner.milliseconds(*workload.feeds)]
    while time.perf_counter() < deadline:
        times.append(runner.milliseconds(*workload.feeds))
    return times


def _greatest_distance(runner: _Runner, workload: Workload) -> float | None:
    """Run each feed, and return the greatest distance of an output that can be compared."""
    distances = []
    for feed, expected in zip(workload.feeds, workload.expected):
        outputs = runner.run(feed)
        if len(outputs) != len(expected):
            return math.inf
        for index in workload.stable_outputs:
            each = distance(outputs[index], expected[index])
            if each or not proves_nothing(expected[index]):  # Such an output can only disprove.
                distances.append(each)
    return max(distances, default=None)


def _array_distance(output: numpy.ndarray, expected: numpy.ndarray) -> float:
    """Return the distance between two arrays, whose NaNs and infinities have to match exactly."""
    if output.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(numpy.mean(output != expected)) if expected.size else 0.0
    finite = numpy.isfinite(expected)
    if not numpy.array_equal(output[~finite], expected[~finite], equal_nan=True):
        return math.inf
    ours, theirs = output[finite].astype("float64"), expected[finite].astype("float64")
    difference, size = float(numpy.linalg.norm(ours - theirs)), float(numpy.linalg.norm(theirs))
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf
