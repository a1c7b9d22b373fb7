"""What the caller's signal handler raises comes out unchanged, and the next call is sound."""

import signal
import sys
import threading
import time
import warnings

import pytest
from support.inside import in_a_fork

import ortboot

CUDA = "CUDAExecutionProvider"
# Python raises an audit event for each file opened, folder listed, module imported and so on.
EVENTS = ("open", "os.listdir", "import", "ctypes.dlsym", "subprocess.Popen")


def ends_before_event(nth, kind, call):
    """Signal this process at the nth event of a call, and check what comes of it."""
    seen, raised = [], kind("from the handler")

    def handler(*_):
        raise raised

    def count(event, arguments):
        if event in EVENTS and len(seen) <= nth:
            seen.append(event)
            if len(seen) == nth:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                time.sleep(0.01)

    signal.alarm(120)
    signal.signal(signal.SIGUSR1, handler)
    sys.addaudithook(count)
    try:
        call()
    except BaseException as error:
        assert error is raised, (nth, repr(error))
        assert signal.getsignal(signal.SIGUSR1) is handler
        assert ortboot.create_session("model.onnx").get_providers()[0] == CUDA
        return False
    assert len(seen) < nth, f"swallowed at event {nth}, {seen[nth - 1]}"
    return True


@pytest.mark.parametrize(
    "kind, growth, call",
    [
        (KeyboardInterrupt, 1, lambda: ortboot.create_session("model.onnx", fallback="cpu")),
        (TimeoutError, 3, lambda: ortboot.create_session("model.onnx", fallback="cpu")),
        (RuntimeError, 1, lambda: ortboot.create_session("model.onnx", 9, fallback="cpu")),
        (TimeoutError, 2, lambda: ortboot.preload()),
        (ImportError, 1, lambda: ortboot.patch()),
        (TimeoutError, 1, lambda: ortboot.is_available()),
        (TimeoutError, 1, lambda: ortboot.diagnose()),
    ],
)
def test_at_every_stage(working, kind, growth, call):
    """Each try is a fork, and is signalled at a later event than the last."""

    def program():
        # Python itself drops an OSError while it reads the bytecode of these first modules.
        assert ortboot.create_session and ortboot.patch
        warnings.simplefilter("ignore")
        nth = tries = 1
        while not in_a_fork(lambda: ends_before_event(nth, kind, call)):  # noqa: B023
            nth, tries = nth + 1 + nth // growth, tries + 1
        return tries

    (working.site / "coverage.pth").unlink(missing_ok=True)  # That opens files of its own.
    assert working.run(program) > 2


def test_ctrl_c_inside_the_extension_modules_own_start(working):
    """pybind11 would turn it into an ImportError."""

    def interrupted_after(seconds):
        timers = []

        class StartTimer:
            def find_spec(self, name, path=None, target=None):
                if name.endswith("onnxruntime_pybind11_state") and not timers:
                    timers.append(signal.setitimer(signal.ITIMER_REAL, seconds))

        sys.meta_path.insert(0, StartTimer())
        try:
            assert ortboot.create_session("model.onnx", fallback="cpu").get_providers()[0] == CUDA
            time.sleep(60)  # The call was quicker than the timer.
        except KeyboardInterrupt:
            return ortboot.create_session("model.onnx").get_providers()[0]

    def program():
        import numpy  # noqa: F401  The forks share this import.

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        delays = [ms / 1000 for ms in range(2, 62, 6)]
        return [in_a_fork(lambda: interrupted_after(delay)) for delay in delays]  # noqa: B023

    assert set(working.run(program)) == {CUDA}


def test_inside_the_constructor(working):
    def comes_out(raised, call):
        def handler(*_):
            sys.setprofile(None)
            raise raised

        def signal_in_the_constructor(frame, event, argument):
            if frame.f_code.co_name == "initialize_session":
                signal.raise_signal(signal.SIGUSR1)

        signal.signal(signal.SIGUSR1, handler)
        sys.setprofile(signal_in_the_constructor)
        try:
            call()
        except Exception as error:
            return error is raised and call().get_providers()[0] == CUDA

    def program():
        import onnxruntime

        def create():
            return ortboot.create_session("model.onnx", fallback="cpu")

        def create_under_patch():
            ortboot.patch()
            return onnxruntime.InferenceSession("model.onnx")

        def in_a_new_process(kind, call):
            return in_a_fork(lambda: comes_out(kind("CUDA failure 900: from the handler"), call))

        kinds, calls = (RuntimeError, ValueError, TimeoutError), (create, create_under_patch)
        return [in_a_new_process(kind, call) for kind in kinds for call in calls]

    assert working.run(program) == [True] * 6


def test_waiver_points_at_the_callers_line(working):
    def program():
        with warnings.catch_warnings(record=True) as caught:
            ortboot.create_session("model.onnx")
        return [warning.filename for warning in caught]

    assert working.run(program, FAKE_ARCH=120, ORTBOOT_IGNORE="gpu-unsupported") == [__file__]


def test_call_from_an_import_hook(working):
    """The hook holds Python's import lock, so a thread that imported would never finish."""

    def program():
        sessions = []

        class Hook:
            def find_spec(self, name, *_):
                if name == "colorsys":
                    sessions.append(ortboot.create_session("model.onnx"))

        signal.alarm(120)
        sys.meta_path.insert(0, Hook())
        import colorsys  # noqa: F401

        return sessions[0].get_providers()[0]

    assert working.run(program) == CUDA
