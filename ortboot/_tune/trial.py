"""What is done with the model. Any of it may crash, so each function is for a child process."""

from __future__ import annotations

import functools
import statistics
import time
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

from ortboot._api import create_session
from ortboot._doctor import signature
from ortboot._doctor.signature import Input
from ortboot._errors import Failure, OrtbootError, Problem
from ortboot._explain import ExplainFailures
from ortboot._libraries.plan import LibraryRequest
from ortboot._session import create, failures
from ortboot._session.request import SessionRequest
from ortboot._system import child
from ortboot._tune import distance, inputs
from ortboot._tune.candidates import Candidate
from ortboot._tune.inputs import Feed

if TYPE_CHECKING:
    from ortboot._session.protocols import Session

Outputs = Sequence[Any]
Run = Callable[[Feed], Outputs]

NEW_SHAPES = 3  # at least, where the model takes them
STEADY_SECONDS = 0.3


class Workload(NamedTuple):
    model: str
    feeds: Sequence[Feed]
    made_up: Sequence[Feed] = ()  # of other shapes, to time a new one
    expected: Sequence[Outputs] = ()  # of each feed, on the CPU
    compared: Sequence[int] = ()  # the outputs that the CPU gives alike every time


class Trial(NamedTuple):
    workload: Workload
    candidate: Candidate
    device_id: int


class Timing(NamedTuple):
    """One process's, in milliseconds."""

    first_run: float
    new_shape: float | None
    steady: float
    distance: float


def read_inputs(model: str) -> tuple[Input, ...]:
    child.report_progress("loading the model on the CPU")
    return signature.inputs_of(_on_the_cpu(model))


def complete(workload: Workload) -> Workload:
    """Add the CPU's results, and other shapes that the model is seen to take."""
    child.report_progress("running the model on the CPU")
    session = _on_the_cpu(workload.model)
    run = _explained(functools.partial(session.run, None), "on the CPU")
    expected = [run(feed) for feed in workload.feeds]
    again = run(workload.feeds[0])
    pairs = enumerate(zip(again, expected[0]))
    compared = [index for index, pair in pairs if distance.between(*pair) <= distance.OF_ROUNDING]

    seen, made_up = set(map(inputs.shapes_of, workload.feeds)), []
    for feed in inputs.with_other_shapes(signature.inputs_of(session), workload.feeds[0]):
        if len(seen) <= NEW_SHAPES and inputs.shapes_of(feed) not in seen and _takes(run, feed):
            seen.add(inputs.shapes_of(feed))
            made_up.append(feed)
    return workload._replace(made_up=made_up, expected=expected, compared=compared)


def measure(trial: Trial) -> Timing:
    workload, options = trial.workload, trial.candidate.options
    child.report_progress("creating the session")
    if options is None:
        session = _on_the_cpu(workload.model)
    else:
        session = create_session(workload.model, trial.device_id, provider_options=options)
    child.report_progress("running the model")
    run: Run = functools.partial(session.run, None)
    if trial.candidate.has_a_graph:
        run = _ReplayedGraph(session, trial.device_id).run
        workload = workload._replace(made_up=())  # a graph has one shape
    return _time(_explained(run, "on the CPU" if options is None else "on the GPU"), workload)


def _time(run: Run, workload: Workload) -> Timing:
    first_runs: dict[object, float] = {}  # by shape
    for feed in workload.feeds:
        first_runs.setdefault(inputs.shapes_of(feed), _milliseconds(run, [feed]))

    deadline = time.perf_counter() + STEADY_SECONDS
    rounds = [_milliseconds(run, workload.feeds)]
    while time.perf_counter() < deadline:
        rounds.append(_milliseconds(run, workload.feeds))
    # Only now, because a CUDA graph can be right in its first run and wrong in later ones.
    distances = [0.0]
    for feed, expected in zip(workload.feeds, workload.expected):
        result = run(feed)
        if len(result) != len(expected):
            distances.append(float("inf"))
        else:
            distances += [distance.between(result[at], expected[at]) for at in workload.compared]

    first_run, *new_shapes = first_runs.values()
    new_shapes += [_milliseconds(run, [feed]) for feed in workload.made_up]
    new_shape = statistics.median(new_shapes) if new_shapes else None
    return Timing(first_run, new_shape, statistics.median(rounds), max(distances))


def _milliseconds(run: Run, feeds: Sequence[Feed]) -> float:
    """The mean. A run ends when its outputs are on the host, so no GPU work is left out."""
    start = time.perf_counter()
    for feed in feeds:
        run(feed)
    return (time.perf_counter() - start) * 1000 / len(feeds)


def _on_the_cpu(model: str) -> Session:
    with ExplainFailures():
        return create.open_on_cpu(SessionRequest(0, LibraryRequest(), model=model))


def _explained(run: Run, where: str) -> Run:
    def run_or_explain(feed: Feed) -> Outputs:
        try:
            return run(feed)
        except Exception as cause:
            if not failures.is_from_ort(cause):
                raise
            summary = f"The model fails {where} with these inputs."
            with ExplainFailures():
                raise Failure(Problem("session-failed", summary, (str(cause),))) from cause

    return run_or_explain


def _takes(run: Run, feed: Feed) -> bool:
    try:
        run(feed)
    except OrtbootError:
        return False
    return True


class _ReplayedGraph:
    """As in the call that tune prints: a graph's inputs and outputs must keep their addresses."""

    def __init__(self, session: Any, device_id: int) -> None:
        self._session, self._device_id = session, device_id
        self._binding = session.io_binding()
        self._inputs: dict[str, Any] = {}

    def run(self, feed: Feed) -> Outputs:
        if not self._inputs:
            self._bind(feed)
        for name, array in feed.items():
            self._inputs[name].update_inplace(array)
        self._session.run_with_iobinding(self._binding)
        return list(self._binding.copy_outputs_to_cpu())

    def _bind(self, feed: Feed) -> None:
        from onnxruntime import OrtValue

        for name, array in feed.items():
            self._inputs[name] = OrtValue.ortvalue_from_numpy(array, "cuda", self._device_id)
            self._binding.bind_ortvalue_input(name, self._inputs[name])
        for output in self._session.get_outputs():
            self._binding.bind_output(output.name, "cuda", self._device_id)
