"""CUDA graphs, with the real provider and a driver that captures copies."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import time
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
    rows,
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
        assert all(gives_back(session, 1 + n % 4, 2**16) for n in range(60))
        session = None
        counts = captures(messages), len(calls_of("launch")), len(calls_of("drop-graph"))
        return *counts, start - free_mib(), warned

    captured, launched, dropped, *left = copying.run(program)
    assert captured == dropped == 4 and launched > 40 and left == [0, []]


def test_thread_that_finds_the_graph_busy_runs_without(copying):
    def program():
        session = graph_session()
        assert all(gives_back(session, 2, 3) for _ in range(3))
        launches = len(calls_of("launch"))
        os.environ["FAKE_LAUNCH_MS"] = "1000"
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(gives_back, session, 2, 3)
            while len(calls_of("launch")) == launches:
                time.sleep(0.001)
            assert all(gives_back(session, 2, 3) for _ in range(5)) and slow.result()
        return len(calls_of("launch")) - launches

    assert copying.run(program) == 1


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


def test_nothing_that_the_caller_does_to_its_session_reaches_the_graphs(copying):
    def program():
        session, dropped = graph_session(), []
        import onnxruntime

        shrinking = onnxruntime.RunOptions()
        shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
        x = {"x": numpy.ones((2, 3), "float32")}
        for disturb in (
            lambda: session.run(None, x, onnxruntime.RunOptions()),
            lambda: onnxruntime.IOBinding(session),
            lambda: session.run(None, x, shrinking),
            lambda: gives_back(session, 2, 4),
            lambda: session.run(None, {"x": [[1.0]]}),
            lambda: fails(session),
            lambda: ortboot.release_memory(session),
        ):
            assert all(gives_back(session, 2, 3) for _ in range(3))
            disturb()
            dropped.append(len(calls_of("drop-graph")))
        return dropped

    assert copying.run(program) == [0] * 6 + [1]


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
        from ortboot._ort import state

        messages, warned = watch()
        session, counts = graph_session(), []
        with state.gate.shared(), ThreadPoolExecutor(1) as pool:
            assert all(pool.map(lambda _: gives_back(session, 2, 3), range(8)))
            counts.append(captures(messages))
        assert gives_back(session, 2, 3)
        return [*counts, captures(messages)], warned

    assert copying.run(program) == [[0, 1], []]


def test_interrupt_at_any_call_leaves_no_capture_open(copying):
    def interrupted_at(nth, session):
        calls = iter(range(nth, -1, -1))

        def count(frame, event, argument):
            if not next(calls):
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        x = {"x": numpy.ones((2, nth), "float32")}
        session.run(None, x)
        try:
            sys.setprofile(count)
            session.run(None, x)
            sys.setprofile(None)  # This call is counted too, and so may get the interrupt.
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)

    def program():
        session, nth = graph_session(), 1
        while interrupted_at(nth, session):
            assert len(calls_of("begin-capture")) == len(calls_of("end-capture")) and gc.isenabled()
            assert gives_back(session, 2, nth)
            ortboot.release_memory(session)
            nth += 7
        return nth, len(calls_of("end-capture"))

    points, captured = copying.run(program)
    assert points > 500 and captured > 50


def test_nothing_is_collected_during_a_capture(copying):
    def program():
        def note(phase, info):
            open_captures.append(len(calls_of("begin-capture")) - len(calls_of("end-capture")))

        session, open_captures = graph_session(), []
        gc.set_threshold(1)
        gc.callbacks.append(note)
        assert all(gives_back(session, 2, 3) for _ in range(3))
        gc.callbacks.remove(note)
        return set(open_captures) == {0}, len(calls_of("end-capture"))

    assert copying.run(program) == [True, 1]


@pytest.mark.parametrize("outputs", [["y", "x"], ["x"]])
def test_input_that_is_also_an_output_is_right(copying, outputs):
    def program():
        session = graph_session()
        # The first values would match a buffer that was wiped with zeros, or with ones.
        for bits in (0, 0, -1, -1, 5, 6):
            x = numpy.full((2, 3), bits, "int32").view("float32")
            assert all(y.tobytes() == x.tobytes() for y in session.run(outputs, {"x": x}))
        return True

    nodes = [helper.make_node("Flatten", ["x"], ["y"])]
    models.save(models.build(nodes, {"x": (2, 3)}, {"y": (2, 3), "x": (2, 3)}), copying)
    assert copying.run(program)


def test_only_as_many_shapes_get_a_graph_as_ort_keeps_plans_for(copying):
    def program():
        messages, _ = watch()
        session = graph_session()
        for width in [*range(8, 20)] * 3:
            session.run(["y"], {"x": numpy.ones((1, 1, 4, width), "float32")})
        return captures(messages)

    # The stand-in computes no convolution, so only a copy is an output that can be checked.
    nodes = [helper.make_node("Conv", ["x", "w"], ["z"]), helper.make_node("Flatten", ["x"], ["y"])]
    weights, outputs = {"w": numpy.ones((1, 1, 1, 1), "float32")}, {"y": None, "z": None}
    models.save(models.build(nodes, {"x": (1, 1, 4, "width")}, outputs, weights), copying)
    assert copying.run(program) == 8


@pytest.mark.parametrize("free, reason", [(100, "cannot be loaded"), (200, "no room")])
def test_session_with_no_room_for_a_twin_runs_without_graphs(copying, free, reason):
    def program():
        _, warned = watch()
        session = graph_session("heavy.onnx")
        os.environ["FAKE_FREE_MIB"] = "200"  # That is enough for one copy and a run.
        return len(session.run(None, rows(1))), warned

    models.save(models.wide_inside(width=2**23), copying, "heavy.onnx")
    count, [warning] = copying.run(program, FAKE_FREE_MIB=free)
    assert count == 1 and "the second copy" in warning and reason in warning


@pytest.mark.parametrize("need", ["binding", "session", "another's run"])
def test_twin_gives_way_to_whatever_needs_its_memory(copying, need):
    def program():
        other, (_, warned) = ortboot.create_session("heavy.onnx"), watch()
        session = graph_session("heavy.onnx")
        binding, _x = bound(session, 1)
        os.environ["FAKE_FREE_MIB"] = str(2000 - free_mib() + 16)
        if need == "binding":
            session.run_with_iobinding(binding)
        elif need == "session":
            ortboot.create_session("heavy.onnx")
        else:
            other.run(None, rows(1))
        return warned

    models.save(models.wide_inside(width=2**23), copying, "heavy.onnx")
    [warning] = copying.run(program, FAKE_FREE_MIB=2000)
    assert "no room for the second copy" in warning


def test_batch_that_could_never_fit_costs_no_graphs(copying):
    def program():
        (_, warned), session = watch(), graph_session("wide.onnx")
        with contextlib.suppress(ortboot.OrtbootError):
            session.run(None, rows(2**20))
            return "It has fitted."
        return warned

    assert copying.run(program, FAKE_FREE_MIB=2000) == []


@pytest.mark.parametrize(
    "release, reason",
    [("1.27.0", "nodes are not listed"), ("1.32.0", "SequenceConstruct is not known")],
    indirect=["release"],
)
def test_nhwc_hides_no_node_from_the_rules(copying, reason):
    def program():
        _, warned = watch()
        session = graph_session(prefer_nhwc=True)
        for _ in range(4):
            session.run(["y"], {"x": numpy.ones((1, 8, 8, 8), "float32")})
        return warned, calls_of("launch")

    nodes = [helper.make_node("SequenceConstruct", ["x"], ["z"])]
    nodes += [
        helper.make_node("Flatten", ["x"], ["y"]),
        helper.make_node("Conv", ["x", "w"], ["a"]),
    ]
    weights = {"w": numpy.ones((8, 8, 1, 1), "float32")}
    models.save(models.build(nodes, {"x": (1, 8, 8, 8)}, {"y": None}, weights), copying)
    [warning], launches = copying.run(program)
    assert reason in warning and not launches


def test_random_model_gets_no_graph(copying):
    models.save(models.one_node("Multinomial", {"x": ("FLOAT", (2, 3))}), copying)
    assert "Multinomial is not known" in copying.run(results_and_warnings)[1][0]


def test_random_model_in_ort_format_gets_no_graph_of_a_binding(copying):
    def program():
        _, warned = watch()
        run = old_recipe(graph_session(save_as_ort("model.onnx")))
        for _ in range(4):
            run({"x": numpy.ones((1, 1), "float32")})
        return warned, calls_of("launch")

    models.save(models.one_node("Multinomial", {"x": ("FLOAT", (1, 1))}), copying)
    warned, launches = copying.run(program)
    assert "Multinomial is not known" in warned[0] and not launches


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
        return [run({"x": numpy.full((1, 1), v, "float32")})[0].item() for v in range(5)], len(
            warned
        )

    assert copying.run(program, FAKE_LAUNCH=2) == [[0, 1, 2, 3, 4], 1]


@pytest.mark.parametrize("release", ["1.23.2", "1.32.0"], indirect=True)
def test_old_recipe_is_replayed_beside_plain_runs_and_releases(copying):
    def program():
        session = graph_session()
        run, results = old_recipe(session), []
        for value in range(12):
            results.append(run({"x": numpy.full((2, 3), value, "float32")})[0].sum().item())
            assert gives_back(session, 1, 1 + value)
            if value == 5:
                ortboot.release_memory(session)
        return results, len(calls_of("launch"))

    results, launches = copying.run(program)
    assert results == [6 * value for value in range(12)] and launches >= 8


@pytest.mark.parametrize("release", ["1.23.2"], indirect=True)
def test_tables_move_to_the_gpu_and_leave_no_callback(copying):
    """Concat's tables are freed by a callback, which aborts if it outlives the session."""

    def program():
        from ortboot._gpu import state

        session = graph_session()
        run = old_recipe(session)
        feed = {name: numpy.ones((2, size), "float32") for name, size in zip("abc", (1, 2, 3))}
        for _ in range(3):
            run(feed)
        del session, run
        [stream] = state.idle_streams[0]
        callbacks = ctypes.CDLL("libcuda.so.1").stand_in_callbacks(ctypes.c_void_p(stream), 0)
        return callbacks, [*{*calls_of("copy-from")}]

    inputs = {name: ("FLOAT", (2, f"{name}_columns")) for name in "abc"}
    models.save(models.one_node("Concat", inputs, axis=1), copying)
    assert copying.run(program) == [0, [CU_MEMORYTYPE_DEVICE]]


def bound(session, value):
    """Return a new binding with an input of that value on the GPU, and that input."""
    from onnxruntime import OrtValue

    x = OrtValue.ortvalue_from_numpy(numpy.full((1, 1), value, "float32"), "cuda", 0)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", "cuda")
    return binding, x


def test_each_binding_has_its_graph_and_the_id_minus_one_has_none(copying):
    def program():
        messages, _ = watch()
        stream = ctypes.c_void_p()
        ortboot.create_session("model.onnx")
        ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(stream), 1)
        session, results = graph_session(user_compute_stream=stream.value), []
        import onnxruntime

        bindings = {graph_id: bound(session, graph_id) for graph_id in (1, 2, -1)}
        for graph_id, (binding, _) in [*bindings.items()] * 5:
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(graph_id))
            session.run_with_iobinding(binding, options)
            results.append(binding.copy_outputs_to_cpu()[0].item())
        return results, captures(messages)

    assert copying.run(program) == [[1, 2, -1] * 5, 2]


def test_graph_id_does_not_bring_back_what_is_no_longer_bound(copying):
    def program():
        session = graph_session()
        (binding, first), (_, second) = bound(session, 1), bound(session, 2)
        import onnxruntime

        def run(graph_id, value=None):
            if value is not None:
                binding.bind_ortvalue_input("x", value)
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(graph_id))
            try:
                session.run_with_iobinding(binding, options)
            except ortboot.OrtbootError as error:
                return error.code
            return binding.copy_outputs_to_cpu()[0].item()

        return run(1), run(2, second), run(1, first), run(2, second), run(1)

    assert copying.run(program) == [1, 2, 1, 2, "bad-option"]


def test_patch_returns_after_a_mock_has_taken_it_away(copying):
    def program():
        from unittest import mock

        ortboot.preload()
        import onnxruntime

        with mock.patch.object(onnxruntime.InferenceSession, "run"):
            ortboot.patch()
        ortboot.patch(provider_options={"enable_cuda_graph": True})
        session = onnxruntime.InferenceSession("model.onnx")
        return all(gives_back(session, 2, 3) for _ in range(9)), len(calls_of("launch")) > 5

    assert copying.run(program) == [True, True]


def test_binding_is_not_replayed_after_a_method_that_is_new(copying):
    def program():
        session = graph_session()
        import onnxruntime

        def rebind(binding, value):
            binding._iobinding.bind_ortvalue_input("x", value._ortvalue)

        onnxruntime.IOBinding.next_years_method = rebind
        binding, _first = bound(session, 1)
        for _ in range(4):
            session.run_with_iobinding(binding)
        second = bound(session, 2)[1]
        binding.next_years_method(second)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0].item(), bool(calls_of("launch"))

    assert copying.run(program) == [2, True]


def test_patched_session_has_graphs(copying):
    def program():
        ortboot.patch(provider_options={"enable_cuda_graph": True})
        import onnxruntime

        session = onnxruntime.InferenceSession("model.onnx")
        return all(gives_back(session, 2, 3) for _ in range(9)), len(calls_of("launch")) > 5

    assert copying.run(program) == [True, True]


@pytest.mark.parametrize("release", ["1.15.1"], indirect=True)
def test_run_refuses_to_return_nothing_where_ort_has_the_graph(copying):
    def program():
        session = graph_session()
        return [gives_back(session, 2, 3) for _ in range(5)]

    assert "gives run() no outputs" in copying.error(program)["text"]
