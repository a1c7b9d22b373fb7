"""Background work and threads."""

import ctypes
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import native
from support.inside import attempt, mapped, override
from support.process import told

import ortboot
from ortboot._session import head_start
from ortboot._system import loader, threads

CUDA = "CUDAExecutionProvider"


def test_warm_up_returns_while_the_driver_is_still_starting(working):
    def program():
        ortboot.warm_up(1)
        assert "onnxruntime" not in sys.modules
        log = Path(os.environ["FAKE_LOG"])
        assert not log.exists() or "context" not in log.read_text()
        os.environ["FAKE_DELAY_MS"] = "0"
        ortboot.create_session("model.onnx", 1)
        return [thread.name for thread in threading.enumerate()]

    assert working.run(program, FAKE_DELAY_MS=700) == ["MainThread"]
    assert working.contexts() == [1]


@pytest.mark.parametrize(
    "env, code", [({"FAKE_GPUS": 0}, "no-device"), ({"FAKE_CONTEXT": 2}, "out-of-memory")]
)
def test_background_error_surfaces_in_the_caller(working, env, code):
    def program():
        ortboot.warm_up()
        return attempt(ortboot.create_session, "model.onnx")["code"]

    done = working.command(working.python, working.script(program), **env)
    assert (told(done), done.stderr) == (code, "")


def test_warm_up_on_a_broken_installation_is_silent_and_starts_nothing(working):
    def program():
        ortboot.warm_up()
        assert not os.path.exists(os.environ["FAKE_LOG"])
        return os.getpid(), attempt(ortboot.create_session, "model.onnx")["code"]

    working.wheel_file("libcudnn.so.9").unlink()
    pid, code = working.run(program)
    assert code == "library-missing"
    assert pid not in {caller for caller, _, _ in working.driver_calls()}


def test_interpreter_exits_cleanly_during_warm_up(working):
    script = working.script(lambda: ortboot.warm_up())
    done = working.command(working.python, script, FAKE_DELAY_MS=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert working.contexts()


def slow_down_the_loader():
    # The delay is between loads. Inside one, the system's own lock would hold others back.
    load = loader.load
    loader.load = lambda path: time.sleep(0.05) or load(path)


@pytest.mark.parametrize("is_imported", [False, True])
def test_plain_session_right_after_warm_up_finds_every_library(working, is_imported):
    def program():
        import numpy  # noqa: F401  Its import must not give the libraries time to load.

        slow_down_the_loader()
        if is_imported:
            import onnxruntime
        ortboot.warm_up()
        import onnxruntime

        return onnxruntime.InferenceSession("model.onnx", providers=[CUDA]).get_providers()

    assert CUDA in working.run(program)


@pytest.mark.parametrize("call", ["import", "create_session", "patch"])
def test_ctrl_c_ends_the_wait_for_warm_ups_libraries(working, call):
    def program():
        load, may_go_on = loader.load, threading.Event()

        def load_when_told(path):
            if threading.current_thread() is not threading.main_thread():
                assert may_go_on.wait(30)
            load(path)

        loader.load = load_when_told
        ortboot.warm_up()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            __import__("onnxruntime") if call == "import" else getattr(ortboot, call)(*arguments)
        except KeyboardInterrupt:
            may_go_on.set()
            return ortboot.create_session("model.onnx").get_providers()[0]

    arguments = ["model.onnx"] if call == "create_session" else []
    assert working.run(program) == CUDA


def test_warm_up_takes_the_device_of_run(working):
    script = working.script(lambda: ortboot.warm_up() or bool(ortboot.create_session("model.onnx")))
    assert working.cli("run", "--device", "1", script).returncode == 0
    assert set(working.contexts()) == {1}


def test_search_during_warm_up_never_mixes_in_other_copies(working):
    def program():
        slow_down_the_loader()
        ortboot.warm_up()
        plan = ortboot.preload(search_paths="toolkit")
        return [library.source for library in plan.libraries], mapped()

    native.toolkit(working.home / "toolkit", 12)
    sources, files = working.run(program)
    assert set(sources) == {"loaded"} and not [path for path in files if "/toolkit/" in path]


def test_smoke_model_never_runs_beside_the_creation_of_a_session(working):
    """The stand-in drops CUDA from any session that is created during a run."""

    def create(index):
        time.sleep(0.04 * index)
        session = ortboot.create_session("model.onnx", index % 2, validate=index % 3 == 0)
        return session.get_provider_options()[CUDA]["device_id"]

    def program():
        return list(ThreadPoolExecutor(16).map(create, range(16)))

    assert working.run(program, FAKE_ORT="capture") == ["0", "1"] * 8


def test_preload_after_warm_up_gives_the_same_plan_and_waits_for_no_numpy(working):
    def program():
        override(head_start, NUMPY_WAIT_SECONDS=2000)
        ortboot.warm_up()
        return [library.source for library in ortboot.preload().libraries], "numpy" in sys.modules

    sources, has_numpy = working.run(program)
    assert set(sources) == {"wheel"} and not has_numpy


def test_without_threads_the_work_is_done_in_the_caller(working):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def program():
        threading.Thread.start = refuse
        return ortboot.create_session("model.onnx").get_providers()[0]

    assert working.run(program) == CUDA


@pytest.mark.parametrize(
    "call",
    [
        lambda: ortboot.create_session("model.onnx"),
        lambda: ortboot.patch(),
    ],
    ids=["create_session", "patch"],
)
def test_libraries_load_beside_numpys_import_but_after_its_core(working, call):
    """NumPy's import is held up in two places, to see what has been loaded by then."""

    def program():
        head_start.NUMPY_WAIT_SECONDS, has_cudnn = 2000, []

        class Spy:
            def find_spec(self, name, path=None, target=None):
                if name == "numpy":
                    time.sleep(0.3)
                if name == "numpy.linalg":
                    for task in [task for task in threads._tasks if task.name == "libraries"]:
                        task.wait()
                if name in ("numpy", "numpy.linalg"):
                    has_cudnn.append(any("libcudnn" in path for path in mapped()))

        sys.meta_path.insert(0, Spy())
        call()
        return has_cudnn[-2:]

    assert working.run(program) == [False, True]


def test_thread_of_a_task_is_gone_once_it_has_been_waited_for(world):
    """Until then a fork would warn of a threaded process."""

    def program():
        libc, key = ctypes.CDLL(None), ctypes.c_uint()
        libc.pthread_key_create(ctypes.byref(key), libc.usleep)
        override(threads, POLL_SECONDS=60)
        # This gives the thread a destructor that takes 20 ms.
        threads.Task("slow to end", libc.pthread_setspecific, key, ctypes.c_void_p(20_000)).wait()
        return len(os.listdir("/proc/self/task"))

    assert world.run(program) == 1
