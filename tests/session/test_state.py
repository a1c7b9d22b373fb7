"""What a forked child keeps, and what it gets afresh."""

import ctypes
import importlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
from support import native
from support.inside import attempt, in_a_fork, mapped

import ortboot
from ortboot._gpu import driver
from ortboot._system import loader

CUDA = "CUDAExecutionProvider"
SLOW_TO_LOAD = Path(__file__).with_name("programs").joinpath("slow_to_load.c").read_text()
MAPS_WITH_A_GPU = "7f00-7f01 rw-s 00000000 00:05 5  /dev/nvidiactl\n"


def own_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "ortboot"]


def reachable_locks():
    """Return each lock in ortboot's globals, objects and containers, by the path to it."""
    lock_types = (type(threading.Lock()), type(threading.RLock()))
    pending = [(name, vars(sys.modules[name])) for name in own_modules()]
    locks, seen = {}, {}
    while pending:
        path, value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # Keeping the value keeps its id from being used again.
        kind = value if isinstance(value, type) else type(value)
        if isinstance(value, lock_types):
            locks[path] = value
        elif isinstance(value, dict):
            pending += [(f"{path}.{key}", item) for key, item in value.items()]
        elif isinstance(value, (list, tuple, set, frozenset)):
            pending += [(f"{path}.{index}", item) for index, item in enumerate(value)]
        elif kind.__module__.startswith("ortboot") or kind is threading.Condition:
            pending.append((path, dict(getattr(value, "__dict__", {}))))
    return locks


def test_locks_that_another_thread_held(working):
    def use_the_gpu():
        signal.alarm(120)
        ortboot.patch()
        assert ortboot.is_available()
        assert ortboot.create_session("model.onnx").get_providers()[0] == CUDA
        return own_modules()

    def in_the_child():
        still_held = []
        for path, lock in reachable_locks().items():
            if lock.acquire(blocking=False):
                lock.release()
            else:
                still_held.append(path)
        assert not still_held, still_held
        return use_the_gpu()

    def program():
        for name in in_a_fork(use_the_gpu):
            importlib.import_module(name)
        assert ortboot.is_available()  # This makes any locks that belong to one GPU.
        # `fork` itself waits for the loader's lock, as another test shows.
        locks = [lock for lock in reachable_locks().values() if lock is not loader.lock]
        holder = threading.Thread(target=lambda: [lock.acquire() for lock in locks])
        holder.start()
        holder.join()
        in_a_fork(in_the_child)
        return len(locks)

    assert working.run(program) >= 3, "the search has missed the locks"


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
