"""The steps of `ortboot tune`: make the inputs, check the GPU, and time each candidate."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence, TypeVar

from ortboot._advice.explain import ExplainFailures
from ortboot._doctor import diagnosis
from ortboot._doctor.report import Report
from ortboot._errors import Failure, OrtbootError, Problem
from ortboot._gpu.devices import DeviceChoice
from ortboot._ort.rewritten import count_convolutions
from ortboot._system import child, modules
from ortboot._system.ort_install import release_of
from ortboot._tune import choice, inputs, trials
from ortboot._tune.choice import PLAIN_GPU, WITHOUT_TF32, Result
from ortboot._tune.inputs import GivenSizes
from ortboot._tune.trials import Workload

A = TypeVar("A")
T = TypeVar("T")

# In each round, every candidate is timed in a fresh process. A change in the machine's load then
# affects them all.
ROUNDS = 3


class Tuning(NamedTuple):
    """The outcome of `tune`. A step that was never reached leaves its attribute None or empty.

    Attributes:
        model: The model's path, with ~ expanded.
        device_id: The GPU's number, or None if "auto" or a UUID led to no GPU.
        problems: What keeps the GPU from being compared with the CPU.
        report: The doctor's report on the machine and the model.
        workload: What the candidates were given to run.
        results: The result of each candidate, with the CPU's first.
    """

    model: str
    device_id: int | None
    problems: tuple[OrtbootError, ...] = ()
    report: Report | None = None
    workload: Workload | None = None
    results: tuple[Result, ...] = ()

    @property
    def best(self) -> Result | None:
        """The fastest result once the given shapes are warm, or None if there are problems."""
        return None if self.problems else choice.best(self.results, "steady")

    @property
    def has_changing_convolutions(self) -> bool:
        """Whether the model has convolutions, and has been seen to take more than one shape."""
        feeds = [*self.workload.feeds, *self.workload.extra_feeds] if self.workload else []
        has_several_shapes = len(set(map(inputs.shapes_of, feeds))) > 1
        return has_several_shapes and count_convolutions(self.model, enough=1) > 0


def tune(
    model: str,
    device: DeviceChoice | None,
    sizes: GivenSizes,
    input_files: Sequence[str],
    threads: int,
    on_progress: Callable[[str], None],
) -> Tuning:
    """Time a model on the CPU and the GPU. `on_progress` is told of each step as it begins.

    Raises:
        OrtbootError: An argument is wrong. Any other fault goes into the outcome's problems.
    """
    question = diagnosis.parse_question(model, device)
    tuning = Tuning(str(question.model), None if question.no_such_gpu else question.device_id)
    try:
        on_progress("reading the model and its inputs")
        workload = _make_workload(tuning.model, sizes, input_files)._replace(threads=threads)

        on_progress("checking the GPU")
        report = diagnosis.report_of(question, diagnosis.investigate(question))
        tuning = tuning._replace(report=report, problems=report.problems)
        if report.problems:
            return tuning

        on_progress("getting the CPU's results")
        tuning = tuning._replace(workload=_call_in_child(trials.add_cpu_results, workload))
    except OrtbootError as error:
        if error.code == "bad-option":
            raise
        return tuning._replace(problems=(error,))

    results = _time_candidates(tuning, on_progress)
    return tuning._replace(results=results, problems=_errors_that_prevent_comparing(results))


def _make_workload(model: str, sizes: GivenSizes, paths: Sequence[str]) -> Workload:
    """Turn the arguments --shape, --dim and --inputs into feeds that suit the model."""
    with ExplainFailures():
        contents = inputs.read_files(paths)
        specs = _call_in_child(trials.read_inputs, model)
        files = [inputs.match_names(path, arrays, specs) for path, arrays in zip(paths, contents)]
        made_up = [spec for spec in specs if not any(spec.name in file for file in files)]
        return Workload(model, inputs.make_feeds(specs, sizes, files), made_up)


def _time_candidates(tuning: Tuning, on_progress: Callable[[str], None]) -> tuple[Result, ...]:
    """Time each candidate once in every round, until it fails or gives wrong outputs."""
    report, workload, device_id = tuning.report, tuning.workload, tuning.device_id
    assert report and report.placement and report.onnxruntime and workload and device_id is not None
    release = release_of(report.onnxruntime.version)
    may_rewrite = tuning.has_changing_convolutions and bool(modules.locate("onnx"))
    candidates = choice.candidates_for(report.placement, release, may_rewrite)
    if WITHOUT_TF32.is_supported_by(release):
        candidates.append(WITHOUT_TF32)

    results: dict[str, Result] = {}
    for number in range(1, ROUNDS + 1):
        for candidate in candidates:
            # TF32 keeps 10 bits of a float. It is turned off only where that has proved too few.
            if candidate == WITHOUT_TF32 and not results[PLAIN_GPU.name].has_wrong_outputs:
                continue
            result = results.get(candidate.name, Result(candidate))
            if result.ok:
                on_progress(f"round {number} of {ROUNDS}: {candidate.name}")
                results[candidate.name] = _add_timing(result, workload, device_id)
    return tuple(results.values())


def _add_timing(result: Result, workload: Workload, device_id: int) -> Result:
    """Time a result's candidate in one more process, and add the timing or the error."""
    trial = functools.partial(
        trials.time_candidate, candidate=result.candidate, device_id=device_id
    )
    try:
        timing = _call_in_child(trial, workload)
    except OrtbootError as error:
        return result._replace(error=error)
    return result._replace(timings=(*result.timings, timing))


def _errors_that_prevent_comparing(results: Sequence[Result]) -> tuple[OrtbootError, ...]:
    """Return the CPU's error, or the GPU's first if every candidate there has failed."""
    cpu, *on_gpu = results
    if cpu.error:
        return (cpu.error,)
    errors = [result.error for result in on_gpu if result.error]
    return (errors[0],) if len(errors) == len(on_gpu) else ()


def _call_in_child(function: Callable[[A], T], argument: A) -> T:
    """Call a function in a fresh process, and raise an OrtbootError if there can be none."""
    with ExplainFailures():
        try:
            return child.call(function, argument)
        except child.Unavailable:
            summary = "tune cannot start the processes that it times."
            raise Failure(Problem("process-limit", summary)) from None
