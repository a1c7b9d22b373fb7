"""Which candidates `tune` times, and which it chooses when given made-up timings."""

import math

import numpy
import pytest

from ortboot import OrtbootError
from ortboot._doctor.report import Copies, Placement
from ortboot._tune import choice, report, trials
from ortboot._tune.choice import ON_CPU, PLAIN_GPU, REWRITTEN, WITH_GRAPH, WITH_NHWC, Result, Timing
from ortboot._tune.command import Tuning
from ortboot._tune.trials import Workload

CRASH = OrtbootError("crashed", "A child process died.")
SLOW_CPU = (50, 51, 52)


def result(candidate, steady, new_shape=None, distance=0.001, error=None):
    return Result(candidate, tuple(Timing(1, new_shape, ms, distance) for ms in steady), error)


def tuning(*results, widths=(8,)):
    feeds = [{"x": numpy.ones(width)} for width in widths]
    workload = Workload("m.onnx", feeds, expected=[[0]], stable_outputs=[0])
    return Tuning("m.onnx", 0, workload=workload, results=results)


@pytest.mark.parametrize(
    "nhwc, chosen",
    [
        (result(WITH_NHWC, (1.4, 1.5, 1.6)), WITH_NHWC),
        (result(WITH_NHWC, (1.4, 1.5, 2.0)), PLAIN_GPU),  # the ranges overlap
        (result(WITH_NHWC, (1.97, 1.98, 1.99)), PLAIN_GPU),  # too little
        (result(WITH_NHWC, (1, 1, 1), distance=0.1), PLAIN_GPU),
        (result(WITH_NHWC, (1, 1, 1), distance=math.inf), PLAIN_GPU),
        (result(WITH_NHWC, (1, 1), error=CRASH), PLAIN_GPU),
    ],
)
def test_an_option_has_to_win_clearly_and_soundly(nhwc, chosen):
    timed = tuning(result(ON_CPU, SLOW_CPU), result(PLAIN_GPU, (2.0, 2.05, 2.1)), nhwc)
    assert timed.best.candidate == chosen


@pytest.mark.parametrize(
    "gpu, words",
    [
        (result(PLAIN_GPU, (60, 61, 62)), "the CPU is faster: 51 ms, against 61"),
        (result(PLAIN_GPU, (40, 45, 50.5)), "the CPU is as fast, within the noise"),
        (result(PLAIN_GPU, (1,), distance=1), "the GPU does not give its results"),
    ],
)
def test_the_gpu_has_to_win_clearly_too(gpu, words):
    timed = tuning(result(ON_CPU, SLOW_CPU), gpu)
    assert timed.best.candidate == ON_CPU and words in report.verdict(timed)


@pytest.mark.parametrize("widths", [(8,), (8, 8), (1, 2, 4, 8)])
def test_given_shapes_are_the_ones_in_use(widths):
    cpu, gpu = result(ON_CPU, (5, 5, 5), 5), result(PLAIN_GPU, (2, 2, 2), 120)
    timed = tuning(cpu, gpu, widths=widths)
    [said] = report.notes(timed)
    assert timed.best.candidate == PLAIN_GPU
    assert said.startswith("If the shape keeps changing, the CPU is faster")


def test_the_rewritten_model_is_the_advice_for_new_shapes():
    cpu, gpu = result(ON_CPU, (30, 30, 30), 30), result(PLAIN_GPU, (2, 2, 2), 120)
    winner, how = report.notes(tuning(cpu, gpu, result(REWRITTEN, (4, 4, 4), 5)))
    assert "keeps changing, the best is [GPU, rewritten]: 5 ms" in winner and "by itself" in how
    assert report.call_to_paste(REWRITTEN, "m.onnx", 0).endswith("('m.onnx', shapes='changing')")
    assert REWRITTEN in choice.candidates_for(
        Placement({"Conv": 1}, {}, Copies(0, 0)), (1, 32), True
    )


@pytest.mark.parametrize(
    "gpu, copies, release, names",
    [
        ("Conv", 0, (1, 32), "exhaustive search;no search;NHWC;CUDA graph;CUDA graph, NHWC"),
        ("Conv", 0, (1, 27), "exhaustive search;no search;NHWC;CUDA graph"),
        ("Conv", 0, (1, 23), "exhaustive search;no search;NHWC"),
        ("Conv", 1, (1, 20), "exhaustive search;no search"),
        ("(all)", 0, (1, 15), "exhaustive search;no search"),
        ("MatMul", 0, (1, 32), "CUDA graph"),
    ],
)
def test_candidates(gpu, copies, release, names):
    placement = Placement({gpu: 1}, {}, Copies(copies, copies))
    timed = [each.name for each in choice.candidates_for(placement, release, may_rewrite=False)]
    assert timed == ["CPU", "GPU", *(f"GPU, {name}" for name in names.split(";"))]


@pytest.mark.parametrize(
    "ours, theirs, expected",
    [
        (numpy.array([3.0, 4.5]), numpy.array([3.0, 4.0]), 0.1),
        (numpy.float16([6e4, 6e4]), numpy.float16([6e4, -6e4]), 2**0.5),
        (numpy.zeros(2), numpy.zeros(2), 0),
        (numpy.ones(2), numpy.zeros(2), math.inf),
        (numpy.array([1, math.nan]), numpy.ones(2), math.inf),
        (numpy.array([1, math.nan, -math.inf]), numpy.array([1, math.nan, -math.inf]), 0),
        (numpy.ones(2), numpy.array([1, math.nan]), math.inf),
        (numpy.ones(3), numpy.ones(2), math.inf),
        (numpy.ones(0, int), numpy.ones(0, int), 0),
        (numpy.array([1, 2, 3, 5]), numpy.array([1, 2, 3, 4]), 0.25),
        ([{"a": 3.0, "b": 4.5}], [{"b": 4.0, "a": 3.0}], 0.1),
        ([], [numpy.ones(1)], math.inf),
    ],
)
def test_distance(ours, theirs, expected):
    assert trials.distance(ours, theirs) == pytest.approx(expected)


@pytest.mark.parametrize("output", [numpy.full(2, math.nan), numpy.ones(0, int), []])
def test_output_that_proves_nothing_is_told_of(output):
    def notes(*expected):
        timed = tuning(result(ON_CPU, SLOW_CPU), result(PLAIN_GPU, (2, 2, 2)))
        workload = timed.workload._replace(expected=expected, stable_outputs=[0, 1])
        return report.notes(timed._replace(workload=workload))

    useful = numpy.array([1, math.nan])
    [said] = notes([useful, output])
    assert "1 of the outputs are empty or hold no finite number" in said
    assert notes([useful, output], [useful, useful]) == []


def test_graph_needs_only_its_option():
    call = "ortboot.create_session('m.onnx', provider_options={'enable_cuda_graph': True})"
    assert report.call_to_paste(WITH_GRAPH, "m.onnx", 0) == f"import ortboot\n\nsession = {call}"


@pytest.mark.parametrize("candidate", [ON_CPU, WITH_NHWC, WITH_GRAPH])
def test_path_stays_text_in_the_call(candidate):
    path = 'it\'s "{a}"\n\x1b[2J\\\N{SNOWMAN}.onnx'
    code = report.call_to_paste(candidate, path, 1)
    assert path in compile(code, "call", "exec").co_consts and "\x1b" not in code
