"""What a forked child keeps, and what it gets afresh."""

import textwrap

import pytest
from support import native


def in_a_fork(machine, before, after, **env):
    code = f"""
import signal, threading
from ortboot._process import state
process = state.current()
{textwrap.dedent(before)}
if not os.fork():
    signal.alarm(60)
    tell({after})
    os._exit(0)
assert os.wait()[1] == 0
"""
    return machine.run(code, **env)


@pytest.mark.parametrize("lock", ["process.lock", "process.gate._lock", "process.device(0).asking"])
def test_lock_that_another_thread_held(working, lock):
    before = f"holder = threading.Thread(target={lock}.acquire); holder.start(); holder.join()"
    after = "ortboot.is_available() and bool(ortboot.create_session('model.onnx'))"
    assert in_a_fork(working, before, after)


def test_libraries_and_the_patch_are_kept(working):
    before = "plan = ortboot.preload(); ortboot.patch(1); import onnxruntime"
    options = "onnxruntime.InferenceSession('model.onnx').get_provider_options()"
    after = f"[ortboot.preload() is plan, {options}['CUDAExecutionProvider']['device_id']]"
    assert in_a_fork(working, before, after) == [True, "1"]


def test_what_a_child_process_proved_is_kept(working):
    assert in_a_fork(working, "ortboot.is_available()", "ortboot.is_available()")
    assert len({who for who, _, _ in working.driver_calls()}) == 1


def test_proof_is_no_use_once_the_parent_has_started_cuda(working):
    before = "assert ortboot.is_available(); ortboot.create_session('model.onnx')"
    assert in_a_fork(working, before, "ortboot.is_available()") is False


def test_fork_waits_for_the_background_jobs(working):
    after = "process.driver.has_context(0)"
    assert in_a_fork(working, "ortboot.warm_up()", after, FAKE_DELAY_MS=300)


def test_fork_that_python_is_not_told_of(working):
    assert working.run("""
        import ctypes
        ortboot.create_session("model.onnx")
        if not ctypes.PyDLL(None).fork():
            tell(attempt(ortboot.create_session, "model.onnx")["text"])
            os._exit(0)
        os.wait()
    """).startswith("[forked] This process was forked")


@pytest.mark.parametrize("call", ["preload", "warm_up", "patch"])
def test_fork_while_another_thread_is_loading_gets_whole_libraries(working, call):
    slow = """
        #include <stdio.h>
        #include <unistd.h>
        int ready;
        __attribute__((constructor)) void start(void) {
            fclose(fopen("loading", "w")), usleep(1000000), ready = 1;
        }
    """
    native.library(working.wheel_file("libcurand.so.10").parent, "libcurand.so.10", source=slow)
    before = f"""
        import ctypes, time
        threading.Thread(target=ortboot.{call}).start()
        while not os.path.exists("loading"): time.sleep(0.01)
    """
    ready = "ctypes.c_int.in_dll(ctypes.CDLL('libcurand.so.10'), 'ready').value"
    after = f"[{ready}, any('libcudnn.so' in path for path in mapped())]"
    assert in_a_fork(working, before, after) == [1, True]


@pytest.mark.parametrize("earlier", ["", "ortboot.is_available()"])
def test_child_of_a_parent_in_which_others_started_cuda(working, earlier):
    working.write("/proc/self/maps", "7f00-7f01 rw-s 00000000 00:05 5  /dev/nvidiactl\n")
    before = f"{earlier}\nimport ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    after = "[ortboot.is_available(), [problem.code for problem in ortboot.diagnose().problems]]"
    assert in_a_fork(working, before, after) == [False, ["forked"]]


def test_graphics_on_the_gpu_are_not_taken_for_cuda(working):
    working.write("/proc/self/maps", "7f00-7f01 rw-s 00000000 00:05 5  /dev/nvidiactl\n")
    before = "import ctypes; ctypes.CDLL('libcuda.so.1')"
    pid, answer = in_a_fork(working, before, "[os.getpid(), ortboot.is_available()]")
    assert answer and pid not in {who for who, _, _ in working.driver_calls()}


def test_inherited_session_is_not_on_the_gpu(working):
    before = "session = ortboot.create_session('model.onnx')"
    assert in_a_fork(working, before, "attempt(ortboot.require_gpu, session)['code']") == "forked"
