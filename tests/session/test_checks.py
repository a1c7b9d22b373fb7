"""The one path of a session: every entry point names the same root cause, and no other."""

import ctypes
import os
import threading
from pathlib import Path

import pytest
from support import native
from support.inside import attempt, in_a_fork, override

import ortboot
from ortboot._ort import failures


def missing_library(machine):
    machine.wheel_file("libcurand.so.10").unlink()


def library_that_does_not_load(machine):
    native.library(machine.site / "nvidia/cudnn/lib", "libcudnn_graph.so.9", ["libzzz.so.1"])


def nothing(machine):
    pass


def patched_session(model, **settings):
    ortboot.patch(**settings)
    import onnxruntime

    return onnxruntime.InferenceSession(model)


# Each row has two faults beside the absent model, or one. That which is checked first is expected.
@pytest.mark.parametrize(
    "damage, env, code",
    [
        (missing_library, {"FAKE_GPUS": 0}, "library-missing"),
        (library_that_does_not_load, {"FAKE_GPUS": 0}, "library-missing"),
        (nothing, {"FAKE_ORT": "old-glibc", "FAKE_GPUS": 0}, "ort-incompatible"),
        (nothing, {"FAKE_VERSION": 11080, "FAKE_GPUS": 0}, "driver-too-old"),
        (nothing, {"FAKE_GPUS": 0, "FAKE_ORT": "cpu-build"}, "no-device"),
        (nothing, {"FAKE_ARCH": 61, "FAKE_CONTEXT": 2}, "gpu-unsupported"),
        (nothing, {"FAKE_CONTEXT": 2, "FAKE_ORT": "wrong"}, "out-of-memory"),
        (nothing, {"FAKE_ORT": "wrong"}, "smoke-failed"),
    ],
)
def test_root_cause(working, damage, env, code):
    def program():
        import numpy  # noqa: F401  The forks below share this import.

        problem = ortboot.diagnose("absent.onnx").problems[0]
        create = ortboot.create_session
        return [
            {"code": problem.code, "fix": problem.fix},
            in_a_fork(lambda: attempt(create, "absent.onnx")),
            in_a_fork(lambda: attempt(create, "absent.onnx", validate="isolated")),
            in_a_fork(lambda: attempt(patched_session, "absent.onnx")),
        ]

    damage(working)
    errors = working.run(program, **env)
    assert [(error["code"], error["fix"]) for error in errors] == [(code, errors[0]["fix"])] * 4


def test_later_session_repeats_no_check_and_starts_no_thread(working):
    def program():
        log = Path(os.environ["FAKE_LOG"])
        ortboot.create_session("model.onnx")
        first = log.read_text().count("cuInit")
        started, start = [], threading.Thread.start
        threading.Thread.start = lambda thread: started.append(thread.name) or start(thread)
        ortboot.create_session("model.onnx")
        return first, log.read_text().count("cuInit") - first, started

    first, later, started = working.run(program)
    assert first > later == 1, "only ONNX Runtime's own call is left"
    assert started == []


def test_session_is_constructed_in_the_callers_thread(working):
    def program():
        import onnxruntime

        threads, construct = set(), onnxruntime.InferenceSession.__init__

        def spy(*arguments, **keywords):
            threads.add(threading.current_thread().name)
            construct(*arguments, **keywords)

        onnxruntime.InferenceSession.__init__ = spy
        ortboot.create_session("model.onnx")
        return list(threads)

    assert working.run(program) == ["MainThread"]


def test_bug_of_ortboots_own_is_neither_explained_nor_a_reason_to_fall_back(working):
    """A method that returns None makes a line of ortboot's fail, for each model that it loads."""

    def raised_by(call):
        try:
            call()
        except Exception as error:
            return type(error).__name__

    def program():
        import onnxruntime

        onnxruntime.InferenceSession.get_provider_options = lambda self: None
        ortboot.warm_up()  # With CUDA in use, is_available runs the smoke model in this process.
        return [
            raised_by(lambda: ortboot.create_session("model.onnx", fallback="cpu")),
            raised_by(lambda: patched_session("model.onnx", fallback="cpu")),
            raised_by(ortboot.is_available),
        ]

    assert working.run(program) == ["AttributeError"] * 3


def test_bug_of_ortboots_own_in_a_child_is_not_taken_for_a_crash(working):
    def program():
        try:
            ortboot.create_session("model.onnx", validate="isolated", fallback="cpu")
        except TypeError as error:
            return str(error.__cause__)

    working.write(
        working.site / "bug.pth", "import ortboot._session.smoke as s; s.TOLERANCE = None"
    )
    assert "in _run_and_compare" in working.run(program)


def test_retries_during_a_capture_are_not_nested(working):
    def program():
        override(failures, RETRY_DELAY_SECONDS=(0,) * len(failures.RETRY_DELAY_SECONDS))
        error = attempt(ortboot.create_session, "model.onnx")
        from onnxruntime.capi._pybind_state import requests

        attempts = len(requests)
        ortboot.is_available()  # This runs the smoke model alone.
        return error, attempts, len(requests) - attempts

    error, *attempts = working.run(program, FAKE_ORT="raise:CUDA failure 900: capturing")
    assert error["code"] == "smoke-failed" and "CUDA failure 900" in error["text"]
    assert attempts == [8, 8]


def test_smoke_model_leaves_the_threads_gpu_as_it_was(working):
    """ONNX Runtime makes a session's GPU the current one of its thread, which torch then uses."""

    def program():
        import onnxruntime

        driver, construct = ctypes.CDLL("libcuda.so.1"), onnxruntime.InferenceSession.__init__

        def construct_on_another_gpu(*arguments, **keywords):
            driver.cuCtxSetCurrent(ctypes.c_void_p(2))
            construct(*arguments, **keywords)

        onnxruntime.InferenceSession.__init__ = construct_on_another_gpu
        driver.cuInit(0)
        driver.cuCtxSetCurrent(ctypes.c_void_p(1))
        assert ortboot.is_available(1)
        current = ctypes.c_void_p()
        driver.cuCtxGetCurrent(ctypes.byref(current))
        return current.value

    assert working.run(program) == 1
