"""The steps of one `ortboot tune`."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence, TypeVar

from ortboot._doctor import diagnosis
from ortboot._doctor.report import Report
from ortboot._errors import Failure, OrtbootError, Problem
from ortboot._explain import ExplainFailures
from ortboot._gpu.devices import DeviceChoice
from ortboot._system import child
from ortboot._system.ort_install import release_of
from ortboot._tune import candidates, files, inputs, results, trial
from ortboot._tune.candidates import AS_IT_COMES, IN_FULL_PRECISION, Candidate
from ortboot._tune.inputs import GivenShape
from ortboot._tune.results import Measure, Result
from ortboot._tune.trial import Trial, Workload

A = TypeVar("A")
T = TypeVar("T")
Tell = Callable[[str], None]

PROCESSES = 3  # for each candidate, in turns, so that a change in the machine's load meets them all
NO_CHILDREN = Problem("process-limit", "tune cannot start the processes that it times.")


class Task(NamedTuple):
    model: str
    device_id: DeviceChoice | None
    shapes: Sequence[GivenShape]
    files: Sequence[str]


class Tuning(NamedTuple):
    task: Task
    problems: tuple[OrtbootError, ...] = ()
    report: Report | None = None
    workload: Workload | None = None
    results: tuple[Result, ...] = ()

    @property
    def measure(self) -> Measure:
        """Several shapes are taken as samples of shapes that keep changing."""
        feeds = self.workload.feeds if self.workload else ()
        return "new_shape" if len(set(map(inputs.shapes_of, feeds))) > 1 else "steady"

    @property
    def best(self) -> Result | None:
        return None if self.problems else results.best(self.results, self.measure)


def tune(task: Task, tell: Tell) -> Tuning:
    """Raises only for a wrong call."""
    asked = diagnosis.parse_question(task.model, task.device_id)
    # With ~ expanded, and with the number that the calls which tune prints have to agree on.
    device_id = None if asked.no_such_gpu else asked.device_id
    tuning = Tuning(task._replace(model=str(asked.model), device_id=device_id))
    try:
        tell("reading the model and its inputs")
        workload = _workload(tuning.task)
        tell("checking the GPU")
        report = diagnosis.report_of(asked, diagnosis.investigate(asked))
        tuning = tuning._replace(report=report, problems=report.problems)
        if report.problems:
            return tuning
        tell("getting the CPU's results")
        tuning = tuning._replace(workload=_in_a_child(trial.complete, workload))
    except OrtbootError as error:
        if error.code == "bad-option":
            raise
        return tuning._replace(problems=(error,))
    timed = _time_all(tuning, tell)
    return tuning._replace(results=timed, problems=_why_nothing_compares(timed))


def _workload(task: Task) -> Workload:
    with ExplainFailures():
        arrays = files.read_all(task.files)
        specs = _in_a_child(trial.read_inputs, task.model)
        given = [files.by_input(path, each, specs) for path, each in zip(task.files, arrays)]
        return Workload(task.model, inputs.feeds(specs, task.shapes, given))


def _time_all(tuning: Tuning, tell: Tell) -> tuple[Result, ...]:
    report, workload = tuning.report, tuning.workload
    assert report and report.placement and report.onnxruntime and workload
    assert report.device_id is not None
    device_id = report.device_id
    release = release_of(report.onnxruntime.version)
    timed: dict[str, Result] = {}

    def take_a_turn(candidate: Candidate, number: int) -> None:
        result = timed.setdefault(candidate.name, Result(candidate))
        if result.is_sound:  # or else it is out, and repeating it would only cost time
            tell(f"round {number} of {PROCESSES}: {candidate.name}")
            attempt = Trial(workload, candidate, device_id)
            timed[candidate.name] = _timed_again(result, attempt)

    usual = candidates.worth_timing(report.placement, release, tuning.measure == "steady")
    for number in range(1, PROCESSES + 1):
        for candidate in usual:
            take_a_turn(candidate, number)
        # TF32 keeps 10 bits of a float, which is too few for some models.
        is_imprecise = timed[AS_IT_COMES.name].gives_other_results
        if is_imprecise and candidates.is_in(IN_FULL_PRECISION, release):
            take_a_turn(IN_FULL_PRECISION, number)
    return tuple(timed.values())


def _timed_again(result: Result, attempt: Trial) -> Result:
    try:
        return result._replace(timings=(*result.timings, _in_a_child(trial.measure, attempt)))
    except OrtbootError as error:
        return result._replace(error=error)


def _why_nothing_compares(timed: Sequence[Result]) -> tuple[OrtbootError, ...]:
    cpu, *on_the_gpu = timed
    if cpu.error:
        return (cpu.error,)
    errors = [result.error for result in on_the_gpu if result.error]
    return (errors[0],) if len(errors) == len(on_the_gpu) else ()


def _in_a_child(function: Callable[[A], T], argument: A) -> T:
    with ExplainFailures():
        try:
            return child.call(function, argument)
        except child.Unavailable:
            raise Failure(NO_CHILDREN) from None
