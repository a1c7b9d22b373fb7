"""A driver or a GPU that does not answer.

Each hang is longer than the tests' own limit on a command, so a process that waited for it fails.
"""

import ctypes
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import native
from support.inside import attempt, in_a_fork, override

import ortboot
from ortboot._gpu import state
from ortboot._system import threads

FOR_EVER_MS = 2_000_000
FIRST_USE = Path(native.__file__).with_name("first_use.c").read_text()


# With too old a driver there is no head start, and the checks meet the hang themselves.
@pytest.mark.parametrize("where", ["FAKE_DELAY_MS", "FAKE_CONTEXT_DELAY_MS"])
@pytest.mark.parametrize(
    "env", [{}, {"FAKE_VERSION": 11080, "ORTBOOT_IGNORE": "driver-too-old"}], ids=["early", "late"]
)
def test_hang_becomes_an_error_and_the_cpu_still_works(working, where, env):
    def program():
        error = attempt(ortboot.create_session, "model.onnx")
        os.environ["ORTBOOT_TIMEOUT"] = "2000"  # Any second wait would now show.
        session = ortboot.create_session("model.onnx", fallback="cpu")
        return error, ortboot.is_available(), session.get_providers()

    error, *others = working.run(program, ORTBOOT_TIMEOUT=0.5, **{where: FOR_EVER_MS}, **env)
    assert error["code"] == "driver-broken" and "has not answered for 0.5 s" in error["text"]
    assert others == [False, ["CPUExecutionProvider"]]


def test_driver_that_comes_back_is_used(working):
    def program():
        import onnxruntime  # noqa: F401  Otherwise the driver could be back before its import ends.

        first = attempt(ortboot.create_session, "model.onnx")
        os.environ.update(FAKE_DELAY_MS="0", ORTBOOT_TIMEOUT="100")
        state.hang[0].wait()
        return first["code"], attempt(ortboot.create_session, "model.onnx")

    assert working.run(program, FAKE_DELAY_MS=3000, ORTBOOT_TIMEOUT=0.1) == ["driver-broken", None]


def test_exit_is_not_held_up_after_warm_up(working):
    def program():
        override(threads, EXIT_WAIT_SECONDS=0.1)
        ortboot.warm_up()
        return "ends"

    assert working.run(program, FAKE_DELAY_MS=FOR_EVER_MS, ORTBOOT_TIMEOUT=2000) == "ends"


def test_exit_is_not_held_up_after_a_child_has_met_the_hang_too(working):
    def program():
        override(threads, EXIT_WAIT_SECONDS=0.1)
        ortboot.warm_up()
        session = ortboot.create_session("model.onnx", validate="isolated", fallback="cpu")
        os.environ["ORTBOOT_TIMEOUT"] = "2000"
        return session.get_providers()

    env = {"FAKE_DELAY_MS": FOR_EVER_MS, "ORTBOOT_TIMEOUT": 5}
    assert working.run(program, **env) == ["CPUExecutionProvider"]


def interrupt_when(condition, call):
    """Call a function, press Ctrl-C once a condition holds, and return whether that ended it."""

    def send():
        while not condition():
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    override(threads, EXIT_WAIT_SECONDS=0.1)
    threading.Thread(target=send, daemon=True).start()
    try:
        call()
    except KeyboardInterrupt:
        return True
    return False


def has_logged(word):
    with suppress(FileNotFoundError):
        return word in Path(os.environ["FAKE_LOG"]).read_text()


@pytest.mark.parametrize(
    "call",
    [
        lambda: ortboot.create_session("model.onnx"),
        lambda: ortboot.create_session("model.onnx", "auto", fallback="cpu"),
        lambda: ortboot.is_available("auto"),
        lambda: ortboot.is_available(),
        lambda: ortboot.diagnose(),
    ],
)
def test_interrupt_ends_a_process_whose_driver_hangs(working, call):
    def program():
        return interrupt_when(lambda: has_logged("cuInit"), call)

    assert working.run(program, FAKE_DELAY_MS=FOR_EVER_MS, ORTBOOT_TIMEOUT=2000)


def test_interrupt_ends_a_process_whose_primer_hangs(working):
    def program():
        return interrupt_when(
            lambda: has_logged("take"),
            lambda: ortboot.create_session("model.onnx"),
        )

    folder = working.wheel_file("libcublas.so.12").parent
    native.library(folder, "libcublas.so.12", ["libcublasLt.so.12"], FIRST_USE)
    assert working.run(program, FAKE_FIRST_USE_MS=FOR_EVER_MS, ORTBOOT_TIMEOUT=2000)


def test_interrupt_ends_a_process_whose_smoke_model_hangs_in_native_code(working):
    def program():
        import onnxruntime

        run, is_stuck = onnxruntime.capi._pybind_state.InferenceSession.run, threading.Event()

        def deadlock(*_):
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            is_stuck.set()
            libc.pthread_mutex_lock(mutex)  # Unlike a sleep, this goes on after a signal.

        def create():
            return ortboot.create_session("model.onnx", fallback="cpu")

        onnxruntime.capi._pybind_state.InferenceSession.run = deadlock
        came_out = interrupt_when(is_stuck.is_set, create)
        onnxruntime.capi._pybind_state.InferenceSession.run = run
        return came_out, create().get_providers()[0]

    assert working.run(program, ORTBOOT_TIMEOUT=2000) == [True, "CUDAExecutionProvider"]


def test_fork_is_held_up_once_and_its_child_is_told(working):
    def in_the_child():
        return attempt(ortboot.create_session, "model.onnx")["code"], ortboot.is_available()

    def program():
        override(threads, FORK_WAIT_SECONDS=0.1, EXIT_WAIT_SECONDS=0.1)
        ortboot.warm_up()
        while not has_logged("cuInit"):
            time.sleep(0.01)
        first = in_a_fork(in_the_child)
        override(threads, FORK_WAIT_SECONDS=2000)
        return first, in_a_fork(in_the_child)

    env = {"FAKE_DELAY_MS": FOR_EVER_MS, "ORTBOOT_TIMEOUT": 2000}
    assert working.run(program, **env) == [["forked", False]] * 2


@pytest.mark.parametrize("text, seconds", [(" 30 ", 30), ("1e3", 1000), ("", 300)])
def test_limit_as_people_type_it(monkeypatch, text, seconds):
    monkeypatch.setenv("ORTBOOT_TIMEOUT", text)
    assert threads.timeout_seconds() == seconds


def test_wrong_limit(working):
    error = working.error(lambda: ortboot.create_session("model.onnx"), ORTBOOT_TIMEOUT=0)
    assert error["code"] == "bad-option" and "ORTBOOT_TIMEOUT" in error["text"]
