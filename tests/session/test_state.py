"""What a forked child keeps, and what it gets afresh."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import pytest
from support import native
from support.inside import attempt, in_a_fork, mapped

import ortboot
from ortboot._gpu import driver
from ortboot._gpu import state as gpu_state
from ortboot._libraries import load
from ortboot._patch import wrappers
from ortboot._session import state

CUDA = "CUDAExecutionProvider"
SLOW_TO_LOAD = Path(__file__).with_name("programs").joinpath("slow_to_load.c").read_text()
MAPS_WITH_A_GPU = "7f00-7f01 rw-s 00000000 00:05 5  /dev/nvidiactl\n"


def test_locks_that_another_thread_held(working):
    def hold_locks():
        session_locks = (state.gate._lock, state.options_lock, state.head_start_lock)
        other_locks = (state.record_of(0).lock, load._lock, gpu_state.start_lock, wrappers._lock)
        for lock in (*session_locks, *other_locks):
            lock.acquire()

    def in_the_child():
        signal.alarm(120)
        ortboot.patch()
        return ortboot.is_available() and ortboot.create_session("model.onnx").get_providers()[0]

    def program():
        holder = threading.Thread(target=hold_locks)
        holder.start()
        holder.join()
        return in_a_fork(in_the_child)

    assert working.run(program) == CUDA


def test_libraries_and_the_patch_are_kept(working):
    def program():
        plan = ortboot.preload()
        ortboot.patch(1)
        import onnxruntime

        def in_the_child():
            options = onnxruntime.InferenceSession("model.onnx").get_provider_options()
            return ortboot.preload() is plan, options[CUDA]["device_id"]

        return in_a_fork(in_the_child)

    assert working.run(program) == [True, "1"]


def test_what_a_child_proved_is_kept_until_the_parent_starts_cuda(working):
    def program():
        assert ortboot.is_available()
        before = in_a_fork(ortboot.is_available)
        session = ortboot.create_session("model.onnx")
        inherited = in_a_fork(lambda: attempt(ortboot.require_gpu, session)["code"])
        return before, in_a_fork(ortboot.is_available), inherited

    assert working.run(program) == [True, False, "forked"]
    assert len({who for who, _, _ in working.driver_calls()}) == 2, "the parent and one child"


def test_fork_waits_for_the_background_work(working):
    def program():
        ortboot.warm_up()
        return in_a_fork(lambda: driver.has_context(0))

    assert working.run(program, FAKE_DELAY_MS=300)


def test_fork_that_python_is_not_told_of(working):
    def program():
        ortboot.create_session("model.onnx")
        if not ctypes.PyDLL(None).fork():
            Path("error").write_text(attempt(ortboot.create_session, "model.onnx")["text"])
            os._exit(0)
        os.wait()
        return Path("error").read_text()

    assert working.run(program).startswith("[forked] This process was forked")


@pytest.mark.parametrize("name", ["preload", "warm_up", "patch"])
def test_fork_while_another_thread_is_loading_gets_whole_libraries(working, name):
    def in_the_child():
        is_ready = ctypes.c_int.in_dll(ctypes.CDLL("libcurand.so.10"), "ready").value
        return is_ready, any("libcudnn.so" in path for path in mapped())

    def program():
        threading.Thread(target=getattr(ortboot, name)).start()
        while not os.path.exists("loading"):
            time.sleep(0.01)
        return in_a_fork(in_the_child)

    folder = working.wheel_file("libcurand.so.10").parent
    native.library(folder, "libcurand.so.10", source=SLOW_TO_LOAD)
    assert working.run(program) == [1, True]


@pytest.mark.parametrize("has_asked_before", [False, True])
def test_child_of_a_parent_in_which_others_started_cuda(working, has_asked_before):
    def in_the_child():
        return ortboot.is_available(), [problem.code for problem in ortboot.diagnose().problems]

    def program():
        if has_asked_before:
            ortboot.is_available()
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        return in_a_fork(in_the_child)

    working.write("/proc/self/maps", MAPS_WITH_A_GPU)
    assert working.run(program) == [False, ["forked"]]


def test_graphics_on_the_gpu_are_not_taken_for_cuda(working):
    def program():
        ctypes.CDLL("libcuda.so.1")
        return in_a_fork(lambda: [os.getpid(), ortboot.is_available()])

    working.write("/proc/self/maps", MAPS_WITH_A_GPU)
    pid, answer = working.run(program)
    assert answer and pid not in {who for who, _, _ in working.driver_calls()}
