"""What a tuning comes to, in sentences and as code to paste."""

from __future__ import annotations

from ortboot._data.providers import CONV_SEARCH_OPTION, CPU
from ortboot._tune import results
from ortboot._tune.candidates import ON_THE_CPU, Candidate
from ortboot._tune.course import Task, Tuning
from ortboot._tune.results import Measure, Result

CPU_CALL = """\
import onnxruntime

session = onnxruntime.InferenceSession({model}, providers=[{provider}])"""
GPU_CALL = """\
import ortboot

session = ortboot.create_session({arguments})"""
GRAPH_CALL = """\
import numpy
import ortboot

session = ortboot.create_session({arguments})
binding, on_gpu = session.io_binding(), {{}}


def run(feed):  # in place of session.run(None, feed); for one thread and one shape
    from onnxruntime import OrtValue

    if not on_gpu:
        for name, array in feed.items():
            on_gpu[name] = OrtValue.ortvalue_from_numpy(array, "cuda", {device})
            binding.bind_ortvalue_input(name, on_gpu[name])
        for output in session.get_outputs():
            binding.bind_output(output.name, "cuda", {device})
    for name, array in feed.items():
        on_gpu[name].update_inplace(numpy.ascontiguousarray(array))
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()"""
CONDITIONS = {"steady": "Once warm", "new_shape": "With a new shape in each run"}
IF_IT_IS_OTHERWISE = {
    "steady": "If only these shapes ever come",
    "new_shape": "If the shape keeps changing",
}
DRAWBACKS: dict[object, str] = {
    "EXHAUSTIVE": "With that search, create no session while another thread runs this one.",
    "DEFAULT": "With no search, ONNX Runtime from 1.20 logs a warning for each convolution.",
}


def call(candidate: Candidate, task: Task) -> str:
    if candidate.options is None:
        return CPU_CALL.format(model=repr(task.model), provider=repr(CPU))
    arguments = [repr(task.model)]
    if task.device_id:
        arguments.append(f"device_id={task.device_id}")
    if candidate.options:
        arguments.append(f"provider_options={candidate.options!r}")
    template = GRAPH_CALL if candidate.has_a_graph else GPU_CALL
    return template.format(arguments=", ".join(arguments), device=task.device_id)


def verdict(tuning: Tuning) -> str:
    return f"{CONDITIONS[tuning.measure]}, {_finding(tuning, tuning.measure)}"


def notes(tuning: Tuning) -> list[str]:
    best, workload = tuning.best, tuning.workload
    if best is None or workload is None:
        return []
    sentences = []
    other: Measure = "steady" if tuning.measure == "new_shape" else "new_shape"
    has_both = results.on_the_cpu(tuning.results).figure(other) is not None
    if has_both and results.best(tuning.results, other).candidate != best.candidate:
        sentences.append(f"{IF_IT_IS_OTHERWISE[other]}, {_finding(tuning, other)}")
    search = (best.candidate.options or {}).get(CONV_SEARCH_OPTION)
    if search in DRAWBACKS:
        sentences.append(DRAWBACKS[search])
    random = len(workload.expected[0]) - len(workload.compared)
    if random:
        sentences.append(
            f"The CPU's own results vary, so {random} of the outputs are not compared."
        )
    return sentences


def _finding(tuning: Tuning, measure: Measure) -> str:
    best, cpu = results.best(tuning.results, measure), results.on_the_cpu(tuning.results)
    if best.candidate != ON_THE_CPU:
        return f"the best is [{best.candidate.name}]: {_against(best, cpu, measure)} on the CPU."
    rivals = [each for each in tuning.results if each is not cpu and each.is_sound]
    rivals = [each for each in rivals if each.figure(measure)]
    if not rivals:
        return "use the CPU: the GPU does not give its results."
    nearest = min(rivals, key=lambda each: each.figure(measure) or ())
    comparison = f"{_against(cpu, nearest, measure)} for [{nearest.candidate.name}]."
    if all(cpu.beats(rival, measure) for rival in rivals):
        return f"the CPU is faster: {comparison}"
    return f"the CPU is as fast, within the noise: {comparison}"


def _against(one: Result, other: Result, measure: Measure) -> str:
    ours, theirs = one.figure(measure), other.figure(measure)
    assert ours and theirs
    return f"{milliseconds(ours.median)} ms, against {milliseconds(theirs.median)}"


def milliseconds(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"
