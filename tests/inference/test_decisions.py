"""When memory is given back, and which models and shapes get a graph."""

import random
import sys
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
from onnx import TensorProto, defs, helper

from ortboot._data.providers import ELEMENT_TYPES
from ortboot._inference import graph_rules, memory
from ortboot._inference.graph_rules import GraphCache, Key, ModelFacts


def releases(sizes, seconds_a_run=0.002):
    """Return the indexes of the runs after which memory is given back."""
    policy, found = memory.ReleasePolicy(), []
    clock = SimpleNamespace(monotonic=lambda: index * seconds_a_run)
    with mock.patch.object(memory, "time", clock):
        for index, size in enumerate(sizes):
            if policy.is_due_after(size):
                policy.note_release()
                found.append(index)
    return found


def test_release_stays_due_until_it_is_made_or_a_large_run_comes():
    policy = memory.ReleasePolicy()
    due = [policy.is_due_after(size) for size in [100, *[1] * 22, 100, 1]]
    assert due == [False] * 20 + [True] * 3 + [False] * 2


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


def serve(cache, shapes, rest=()):
    """Go through calls as a session does, and return the shapes that were captured."""
    captured = []
    for key in (Key(shape, rest) for shape in shapes):
        if cache.get(key) is None and cache.admits(key):
            cache.graphs[key] = "graph"
            captured.append(key.shapes)
    return captured


def test_shape_is_captured_in_its_second_run():
    assert serve(GraphCache(8, 2), [9, 1, 2, 1, 1, 3]) == [1]


def test_no_graph_outlives_more_shapes_than_its_session_keeps():
    cache, generator, ran_since = GraphCache(8, 2), random.Random(0), {}
    for number in range(30000):
        for shape in serve(cache, [number // 5000 * 5 + generator.randrange(20)]):
            for others in ran_since.values():
                others.add(shape)
            ran_since[shape] = {shape}
            assert all(len(ran_since[key.shapes]) <= 8 for key in cache.graphs)
    assert len(ran_since) > 8


def test_bindings_of_one_shape_share_a_plan():
    cache = GraphCache(1, 2)
    assert [serve(cache, [1, 1, 2, 2], rest=addresses) for addresses in "ab"] == [[1], [1]]


def test_more_shapes_than_graphs_hardly_churn():
    assert len(serve(GraphCache(8, 2), [*range(100)] * 1000)) <= 8 * 7


def test_graphs_give_way_only_if_most_calls_miss_them():
    cache = GraphCache(1, 2)
    assert serve(cache, [1, 1, 2] * 3000) == [1] and serve(cache, [2] * 5000) == [2]


@pytest.mark.parametrize(
    "facts, words",
    [
        (ModelFacts({"Conv", "Shape", "Gather"}), ""),
        (ModelFacts(()), ""),
        *(
            (ModelFacts({"Conv", operator}), operator)
            for operator in ("Dropout", "NonZero", "Loop", "NextYearsOperator", "my.domain.Add")
        ),
        (ModelFacts({"Reshape"}, cpu_inputs=["shape"]), "'shape' is read on the CPU"),
        (ModelFacts({"Shape"}, cpu_outputs=["y"]), "'y' is made on the CPU"),
        (ModelFacts({"Conv"}, shares_arena=True), "share"),
        (ModelFacts({"Conv"}, has_tensorrt=True), "TensorRT"),
        (ModelFacts({"Conv"}, is_profiled=True), "profile"),
    ],
)
def test_models_that_get_no_graph(facts, words):
    reason = graph_rules.why_no_graph(facts)
    assert words in reason and bool(words) == bool(reason)


@pytest.mark.parametrize(
    "operators, release, count",
    [
        ({"MatMul", "Add"}, (1, 27), graph_rules.MAX_GRAPHS),
        ({"MatMul", "Gemm"}, (1, 27), 1),
        ({"MatMul", "Gemm"}, (1, 32), graph_rules.MAX_GRAPHS),
        ({"Conv", "Gemm"}, (1, 27), 1),
        ({"Conv", "Gemm"}, (1, 32), 8),
        ({"Conv", "ConvTranspose"}, (1, 32), 1),
        ({"FusedConv"}, (1, 32), 1),
        ({"MatMul"}, (1, 99), 1),
        ((), (1, 23), 1),
    ],
)
def test_shapes_that_a_session_keeps(operators, release, count):
    assert graph_rules.shapes_kept(operators, release) == count


def test_operators_that_may_be_replayed_exist_and_draw_no_numbers():
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    schemas = [*get_all_operator_schema(), *defs.get_all_schemas()]
    listed = graph_rules.STATELESS_OPERATORS | graph_rules.STATEFUL_OPERATORS
    if sys.version_info >= (3, 10):  # An older Python has an older ONNX Runtime.
        assert listed <= {schema.name for schema in schemas}
    assert not listed & {schema.name for schema in schemas if "seed" in schema.attributes}


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
def test_element_types_are_onnxs(dtype):
    ort_name, number, size = ELEMENT_TYPES[dtype]
    assert ort_name == f"tensor({TensorProto.DataType.Name(number).lower()})"
    if dtype != "bfloat16":
        assert helper.np_dtype_to_tensor_dtype(numpy.dtype(dtype)) == number
        assert numpy.dtype(dtype).itemsize == size
