"""CUDA graphs and changing shapes, with the real provider and a driver that captures copies."""

import contextlib
import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from onnx import helper
from support import models
from support.running import (
    calls_of,
    captures,
    free_mib,
    gives_back,
    graph_session,
    old_recipe,
    save_as_ort,
    watch,
)

import ortboot
from ortboot._inference.streams import CU_MEMORYTYPE_DEVICE

pytestmark = pytest.mark.provider


def test_shapes_are_replayed_from_any_thread_and_freed_with_the_session(copying):
    def program():
        gc.disable()
        messages, warned = watch()
        ortboot.create_session("model.onnx")
        start, session = free_mib(), graph_session()
        assert gives_back(session, 4, 2**16)
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda n: gives_back(session, 1 + n % 4, 2**16), range(80)))
        session = None
        counts = captures(messages), len(calls_of("launch")), len(calls_of("drop-graph"))
        return counts, start - free_mib(), warned

    # Seven of the runs have no graph, and each capture is launched once as its check.
    assert copying.run(program) == [[4, 80 - 7 + 4, 4], 0, []]


def test_options_are_reported_as_they_were_given(copying):
    def program():
        options = graph_session().get_provider_options()
        again = ortboot.create_session("model.onnx", provider_options=options)
        assert all(gives_back(again, 2, 3) for _ in range(3)) and calls_of("launch")
        return options["CUDAExecutionProvider"]

    options = copying.run(program)
    assert (options["enable_cuda_graph"], options["user_compute_stream"]) == ("1", "0")


def fails(session):
    with contextlib.suppress(Exception):
        session.run(["absent"], {"x": numpy.ones((1, 1), "float32")})


def test_graphs_are_dropped_before_memory_is_freed(copying):
    def program():
        session, dropped = graph_session(), []
        import onnxruntime

        shrinking = onnxruntime.RunOptions()
        shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
        x = {"x": numpy.ones((2, 3), "float32")}
        for disturb in (
            lambda: session.run(None, x, onnxruntime.RunOptions()),
            lambda: ortboot.release_memory(session),
            lambda: session.run(None, x, shrinking),
            lambda: gives_back(session, 2, 4),
            lambda: session.run(None, {"x": [[1.0]]}),
            lambda: fails(session),
        ):
            assert all(gives_back(session, 2, 3) for _ in range(3))
            disturb()
            dropped.append(len(calls_of("drop-graph")))
        return dropped

    assert copying.run(program) == [0, 1, 2, 3, 4, 5]


def results_and_warnings(**more_inputs):
    _, warned = watch()
    session, right = graph_session(), []
    for value in range(8):
        x = numpy.full((2, 3), value, "float32")
        right.append(numpy.array_equal(session.run(None, {"x": x, **more_inputs})[0], x))
    return all(right), warned


@pytest.mark.parametrize(
    "env, reason",
    [
        ({"FAKE_CAPTURE": 901}, "3 captures have failed"),
        ({"FAKE_CAPTURE": 900}, "waits for a result from the GPU"),
        ({"FAKE_LAUNCH": 1}, "a replay gave other results than a run"),
        ({"FAKE_NODE_TYPE": 3}, "calls back to the CPU"),
    ],
)
def test_failed_capture_costs_no_result(copying, env, reason):
    is_right, [warning] = copying.run(results_and_warnings, **env)
    assert is_right and warning.startswith("SlowModelWarning") and reason in warning


def test_capture_that_another_thread_broke_is_tried_again(copying):
    def program():
        messages, warned = watch()
        session = graph_session()
        for status in ("901", "901", "901", "0", "0"):
            os.environ["FAKE_CAPTURE"] = status
            assert gives_back(session, 2, 3)
        return captures(messages), warned

    assert copying.run(program) == [1, []]


def test_nothing_is_captured_while_a_session_is_being_created(copying):
    def program():
        from ortboot._session import state

        messages, warned = watch()
        session, counts = graph_session(), []
        with state.gate.shared(), ThreadPoolExecutor(1) as pool:
            assert all(pool.map(lambda _: gives_back(session, 2, 3), range(8)))
            counts.append(captures(messages))
        assert gives_back(session, 2, 3)
        return [*counts, captures(messages)], warned

    assert copying.run(program) == [[0, 1], []]


def test_random_model_gets_no_graph(copying):
    models.save(models.one_node("Multinomial", {"x": ("FLOAT", (2, 3))}), copying)
    assert "Multinomial would draw the same numbers" in copying.run(results_and_warnings)[1][-1]


def test_random_model_in_ort_format_gets_no_graph_of_a_binding(copying):
    def program():
        _, warned = watch()
        run = old_recipe(graph_session(save_as_ort("model.onnx")))
        run({"x": numpy.ones((1, 1), "float32")})
        return warned, calls_of("launch")

    models.save(models.one_node("Multinomial", {"x": ("FLOAT", (1, 1))}), copying)
    warned, launches = copying.run(program)
    assert "Multinomial would draw the same numbers" in warned[-1] and not launches


def test_input_that_the_cpu_reads_gets_no_graph(copying):
    inputs = {"x": ("FLOAT", (2, 3)), "shape": ("INT64", (2,))}
    models.save(models.one_node("Reshape", inputs), copying)
    is_right, [warning] = copying.run(lambda: results_and_warnings(shape=numpy.array([2, 3])))
    assert is_right and "its input 'shape' is read on the CPU" in warning


def test_model_with_a_node_on_the_cpu_gets_no_graph(copying):
    steps = ("Abs", "x", "a"), ("Hardmax", "a", "b"), ("Abs", "b", "y")
    nodes = [helper.make_node(operator, [x], [y]) for operator, x, y in steps]
    models.save(models.build(nodes, {"x": (2, 3)}, {"y": (2, 3)}), copying)
    _, [warning] = copying.run(results_and_warnings)
    assert "copies data between the CPU and the GPU" in warning


def test_wrong_replay_costs_a_binding_no_result(copying):
    def program():
        _, warned = watch()
        run = old_recipe(graph_session())
        return [run({"x": numpy.full((1, 1), v, "float32")})[0].item() for v in (1, 2)], len(warned)

    assert copying.run(program, FAKE_LAUNCH=2) == [[1, 2], 1]


@pytest.mark.parametrize("release", ["1.23.2", "1.32.0"], indirect=True)
def test_old_recipe_is_replayed_and_keeps_its_memory(copying):
    def program():
        _, warned = watch()
        session = graph_session()
        run, results = old_recipe(session), []
        assert gives_back(session, 64, 2**16) and len(warned) == 1
        for value in range(4):
            results.append(run({"x": numpy.full((2, 3), value, "float32")})[0].sum().item())
            before = free_mib()
            ortboot.release_memory(session)
            assert gives_back(session, 2, 3) and free_mib() == before
        return results, len(calls_of("launch")), len(warned)

    assert copying.run(program) == [[0, 6, 12, 18], 4, 1]


@pytest.mark.parametrize("release", ["1.23.2"], indirect=True)
def test_tables_move_to_the_gpu_and_leave_no_callback(copying):
    """Concat's tables are freed by a callback, which aborts if it outlives the session."""

    def program():
        session = graph_session()
        stream = ctypes.c_void_p(session._ortboot_runner.graphs._stream.handle)
        callbacks = ctypes.CDLL("libcuda.so.1").stand_in_callbacks
        feed = {name: numpy.ones((2, size), "float32") for name, size in zip("abc", (1, 2, 3))}
        session.run(None, feed)
        after_run = callbacks(stream, 0)
        old_recipe(session)(feed)
        del session
        return after_run, callbacks(stream, 0), [*{*calls_of("copy-from")}]

    inputs = {name: ("FLOAT", (2, f"{name}_columns")) for name in "abc"}
    models.save(models.one_node("Concat", inputs, axis=1), copying)
    assert copying.run(program) == [0, 0, [CU_MEMORYTYPE_DEVICE]]


def test_each_graph_id_has_its_graph_and_minus_one_has_none(copying):
    def program():
        session, results = graph_session(user_compute_stream=7), []
        import onnxruntime

        for graph_id in (1, 2, -1) * 2:
            options, binding = onnxruntime.RunOptions(), session.io_binding()
            options.add_run_config_entry("gpu_graph_id", str(graph_id))
            binding.bind_cpu_input("x", numpy.full((1, 1), graph_id, "float32"))
            binding.bind_output("y", "cuda")
            session.run_with_iobinding(binding, options)
            results.append(len(calls_of("launch")))
        return results, calls_of("wait").count(7) >= 6

    assert copying.run(program) == [[1, 2, 2, 3, 4, 4], True]


def test_patched_session_has_graphs(copying):
    def program():
        ortboot.patch(provider_options={"enable_cuda_graph": True})
        import onnxruntime

        session = onnxruntime.InferenceSession("model.onnx")
        return all(gives_back(session, 2, 3) for _ in range(5)), len(calls_of("launch"))

    assert copying.run(program) == [True, 4]


@pytest.mark.parametrize("release", ["1.15.1"], indirect=True)
def test_run_refuses_to_return_nothing_where_ort_has_the_graph(copying):
    def program():
        session = graph_session()
        return [gives_back(session, 2, 3) for _ in range(5)]

    assert "gives run() no outputs" in copying.error(program)["text"]


@pytest.mark.parametrize("model, count", [("convolves.onnx", 1), ("model.onnx", 0)])
def test_changing_shapes_are_told_of_once_if_there_are_convolutions(copying, model, count):
    def program():
        _, warned = watch()
        session = ortboot.create_session(model)
        for width in range(8, 48):
            shape = (1, width) if model == "model.onnx" else (1, 32, 64, width)
            session.run(None, {"x": numpy.ones(shape, "float32")})
        return warned

    models.save(models.pooling(opset=17, width="width"), copying, "convolves.onnx")
    warned = copying.run(program)
    assert len(warned) == count and all("Pad the inputs to at most 8 shapes" in w for w in warned)
