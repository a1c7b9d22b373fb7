"""When memory is given back, which shapes get a graph, and what a lack of memory is blamed on."""

import itertools
import random

import numpy
import pytest
from onnx import TensorProto, helper
from ortboot._ort.out_of_memory import Shortage, blame

from ortboot._data.providers import ELEMENT_TYPES
from ortboot._gpu.driver import Memory
from ortboot._inference import graph_rules, shapes
from ortboot._inference.graph_rules import GraphCache, ModelFacts
from ortboot._inference.memory import ReleasePolicy

MIB, GIB = 2**20, 2**30


def releases(sizes, seconds_a_run=0.002):
    """Return the indexes of the runs after which memory is given back."""
    policy = ReleasePolicy()
    return [i for i, size in enumerate(sizes) if policy.is_due_after(size, i * seconds_a_run)]


def test_memory_goes_back_once_after_a_large_run():
    assert releases([1] * 50 + [100] + [1] * 5000) == [70]


def test_second_large_run_is_also_given_back_within_50_runs():
    assert releases(([100] + [1] * 50) * 2) == [20, 91]


@pytest.mark.parametrize(
    "sizes", [[7] * 5000, range(5000), [0] * 5000, [1, 2, 4, 8, 16, 32, 64] * 1000]
)
def test_steady_growing_and_cycling_loads_keep_their_memory(sizes):
    assert releases(sizes) == []


@pytest.mark.parametrize("gap", [25, 100, 1000])
def test_large_runs_that_keep_coming_end_the_releases(gap):
    found = releases(([100] + [1] * gap) * 40)
    assert 0 < len(found) <= 6 and found[-1] < 7 * gap


def test_heavy_tailed_load_hardly_churns():
    generator = random.Random(0)
    assert len(releases([int(generator.paretovariate(1)) for _ in range(20000)])) < 20


def test_rare_large_runs_are_given_back_every_time():
    assert len(releases(([100] + [1] * 50) * 40, seconds_a_run=5)) == 40


def test_load_that_shrinks_in_steps_is_followed():
    assert releases([1000] + [100] * 30 + [1] * 30) == [20, 50]


def serve(cache, keys, size=1):
    """Go through runs as a session does, and return the keys that were captured."""
    captured = []
    for key in keys:
        if cache.get(key) is None:
            cache.note_run(key)
            if cache.wants(key, size):
                cache.add(key, "graph", size)
                captured.append(key)
    return captured


def test_shape_is_captured_in_its_second_run():
    assert serve(GraphCache(2), [(9,), (1,), (2,), (1,), (1,), (3,)]) == [(1,)]


def test_more_shapes_than_graphs_do_not_churn():
    in_turn = [(size,) for size in range(100, 0, -1)]
    assert len(serve(GraphCache(2), in_turn * 100)) == graph_rules.MAX_GRAPHS


def test_idle_graphs_give_way():
    cache = GraphCache(2)
    serve(cache, [(size,) for size in range(100, 68, -1)] * 2)
    assert serve(cache, [(1,)] * 1000) == [] and serve(cache, [(1,)] * 1100) == [(1,)]
    assert cache.get((100,)) is None and cache.get((99,))


@pytest.mark.parametrize("size, count", [(100 * MIB, 2), (300 * MIB, 0)])
def test_buffers_are_bounded(size, count):
    assert len(serve(GraphCache(2), [(3,), (2,), (1,)] * 5, size)) == count


@pytest.mark.parametrize(
    "later, survives", [((8, 16), True), ((1, 100), True), ((8, 128), False), (None, False)]
)
def test_run_that_may_be_the_largest_drops_the_graphs(later, survives):
    cache = GraphCache(2)
    serve(cache, [(8, 32), (1, 128), (1, 8), (1, 8)])
    cache.note_run(later)
    assert bool(cache.get((1, 8))) == survives


@pytest.mark.parametrize(
    "facts, of_run, of_binding",
    [
        (ModelFacts({"Conv", "Shape", "Gather"}), "", ""),
        (ModelFacts({"Conv", "Dropout"}), "Dropout", "Dropout"),
        (ModelFacts({"NonZero"}), "NonZero", "NonZero"),
        (ModelFacts({"Loop"}, cpu_inputs=["n"]), "Loop", "Loop"),
        (ModelFacts({"Reshape"}, cpu_inputs=["shape"]), "'shape' is read on the CPU", ""),
        (ModelFacts({"Shape"}, cpu_outputs=["y"]), "'y' is made on the CPU", ""),
        (ModelFacts(()), "1.24", ""),
        (ModelFacts({"Conv"}, shares_arena=True), "share", "share"),
        (ModelFacts({"Conv"}, has_tensorrt=True), "TensorRT", "TensorRT"),
    ],
)
def test_models_that_get_no_graph(facts, of_run, of_binding):
    reasons = graph_rules.why_no_graph_of_run(facts), graph_rules.why_no_graph(facts)
    for reason, words in zip(reasons, (of_run, of_binding)):
        assert words in reason and bool(words) == bool(reason)


@pytest.mark.parametrize(
    "release, in_turn, repeats, thrashes",
    [
        ((1, 32), 8, 1, False),
        ((1, 32), 9, 1, True),
        ((1, 27), 1, 1, False),
        ((1, 27), 2, 1, True),
        ((1, 27), 100, 50, False),
    ],
)
def test_planning_anew_is_noticed(release, in_turn, repeats, thrashes):
    cache = shapes.PlanCache(release, has_graphs=False)
    runs = itertools.cycle([size for size in range(in_turn) for _ in range(repeats)])
    assert any(map(cache.is_thrashing_after, itertools.islice(runs, 5000))) == thrashes


def test_warm_up_of_graphs_is_not_taken_for_planning_anew():
    cache = shapes.PlanCache((1, 27), has_graphs=True)
    assert not any(map(cache.is_thrashing_after, [*range(graph_rules.MAX_GRAPHS)] * 3))
    assert any(map(cache.is_thrashing_after, range(100, 200)))


def test_text_beside_an_image_reaches_no_convolution():
    image, text = numpy.ones((1, 3, 4, 4)), numpy.ones((1, 7))
    assert shapes.shapes_for_convolutions({"a": image, "b": text, "c": [1]}) == (image.shape,)
    assert shapes.shapes_for_convolutions({"b": text}) == (text.shape,)


@pytest.mark.parametrize(
    "known, cause",
    [
        ({"is_at_limit": True, "limit": 50 * MIB}, "within gpu_mem_limit, 50 MiB"),
        ({"is_at_limit": True}, "within the arena's limit"),
        ({"limit": 60 * GIB}, "Other processes hold"),
        ({"needed": 81 * GIB}, "too large for this GPU"),
        ({"memory": Memory(79 * GIB, 80 * GIB)}, "too large for this GPU"),
        ({"held_here": 69 * GIB}, "what this process holds"),
        ({"held_here": None}, "Other processes, or other code in this one"),
        ({"memory": None}, "too little free memory"),
    ],
)
def test_blame_for_a_lack_of_memory(known, cause):
    shortage = Shortage("batch", False, None, 12 * GIB, Memory(10 * GIB, 80 * GIB), GIB)
    assert cause in blame(shortage._replace(**known))[0]


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
def test_element_types_are_onnxs(dtype):
    ort_name, number, size = ELEMENT_TYPES[dtype]
    assert ort_name == f"tensor({TensorProto.DataType.Name(number).lower()})"
    if dtype != "bfloat16":
        assert helper.np_dtype_to_tensor_dtype(numpy.dtype(dtype)) == number
        assert numpy.dtype(dtype).itemsize == size
