"""What the caller's signal handler raises comes out unchanged, and the next call is sound."""

import pytest

CUDA = "CUDAExecutionProvider"
# Each try is a fork. It is signalled at its Nth audit event: a file opened, a folder listed, a
# module imported, a library called. In the main thread, the handler then raises at that very spot.
SWEEP = """
import signal, threading, time
import subprocess, ortboot._process.isolation
ortboot.create_session, ortboot.patch, ortboot.diagnose, ortboot.preload, ortboot.is_available
warnings.simplefilter("ignore")
EVENTS = ("open", "os.listdir", "import", "ctypes.dlsym", "subprocess.Popen")

def once(nth):
    seen, raised = [], {kind}("from the handler")
    def handler(*_): raise raised
    def count(event, arguments):
        if event in EVENTS and len(seen) <= nth:
            seen.append(event)
            if len(seen) == nth:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                time.sleep(0.01)
    signal.signal(signal.SIGUSR1, handler)
    sys.addaudithook(count)
    try:
        {call}
    except BaseException as error:
        assert error is raised, (nth, repr(error))
        assert ortboot.create_session("model.onnx").get_providers()[0] == "CUDAExecutionProvider"
        return False
    assert len(seen) < nth, f"swallowed at event {{nth}}, {{seen[nth - 1]}}"
    return True

nth = tries = 1
while True:
    if not os.fork():
        signal.alarm(120)
        try: os._exit(once(nth))
        except BaseException: sys.excepthook(*sys.exc_info()); os._exit(2)
    status = os.wait()[1]
    assert status in (0, 256), status
    if status: break
    nth, tries = nth + 1 + nth // {growth}, tries + 1
tell(tries)
"""


@pytest.mark.parametrize(
    "kind, call, growth",
    [
        ("KeyboardInterrupt", "ortboot.create_session('model.onnx', fallback='cpu')", 3),
        ("TimeoutError", "ortboot.create_session('model.onnx', fallback='cpu')", 3),
        ("RuntimeError", "ortboot.create_session('model.onnx', 9, fallback='cpu')", 1),
        ("TimeoutError", "ortboot.preload()", 2),
        ("ImportError", "ortboot.patch()", 1),
        ("TimeoutError", "ortboot.is_available()", 1),
        ("TimeoutError", "ortboot.diagnose()", 1),
    ],
)
def test_at_every_stage(working, kind, call, growth):
    (working.site / "coverage.pth").unlink(missing_ok=True)  # which opens files of its own
    assert working.run(SWEEP.format(kind=kind, call=call, growth=growth)) > 2


def test_ctrl_c_inside_the_extension_modules_own_start(working):
    """pybind11 would turn it into an ImportError."""
    providers = working.run("""
        import numpy, signal, time
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def once(delay):
            class Aim:
                def find_spec(self, name, path=None, target=None):
                    if name.endswith("onnxruntime_pybind11_state") and not armed:
                        armed.append(signal.setitimer(signal.ITIMER_REAL, delay))
            armed = []
            sys.meta_path.insert(0, Aim())
            try:
                assert ortboot.create_session("model.onnx", fallback="cpu").get_providers()[1:]
                for _ in range(6000): time.sleep(0.01)  # the call was quicker than the timer
            except KeyboardInterrupt:
                return ortboot.create_session("model.onnx").get_providers()[0]
        providers = set()
        for ms in range(2, 62, 6):
            ours, theirs = os.pipe()
            if not os.fork():
                try: os.write(theirs, once(ms / 1000).encode())
                finally: os._exit(0)
            os.close(theirs), os.wait()
            providers.add(os.read(ours, 100).decode())
        tell(list(providers))
    """)
    assert providers == [CUDA]


@pytest.mark.parametrize("kind", ["RuntimeError", "ValueError", "TimeoutError"])
@pytest.mark.parametrize(
    "call",
    [
        "ortboot.create_session('model.onnx', fallback='cpu')",
        "ortboot.patch() or onnxruntime.InferenceSession('model.onnx')",
    ],
)
def test_inside_the_constructor(working, kind, call):
    assert working.run(f"""
        import signal, onnxruntime
        raised = {kind}("CUDA failure 900: but from the handler")
        def handler(*_):
            sys.setprofile(None)
            raise raised
        def aim(frame, event, argument):
            if frame.f_code.co_name == "initialize_session": signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, handler)
        sys.setprofile(aim)
        try: {call}
        except Exception as error: tell(error is raised and bool({call}))
    """)


def test_while_waiting_for_a_driver_that_hangs(working):
    code = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(2)
        try: ortboot.create_session("model.onnx")
        except KeyboardInterrupt: tell(True)
    """
    assert working.run(code, FAKE_DELAY_MS=2_000_000, ORTBOOT_TIMEOUT=2000), "and it exits"


def test_warning_from_the_other_thread_points_at_the_callers_line(working):
    code = """
        with warnings.catch_warnings(record=True) as caught:
            ortboot.create_session("model.onnx")
        tell([warning.filename == __file__ for warning in caught])
    """
    assert working.run(code, FAKE_ARCH=120, ORTBOOT_IGNORE="gpu-unsupported") == [True]


def test_call_from_an_import_hook(working):
    assert working.run("""
        import signal
        signal.alarm(120)
        class Hook:
            def find_spec(self, name, *_):
                if name == "colorsys": tell(bool(ortboot.create_session("model.onnx")))
        sys.meta_path.insert(0, Hook())
        import colorsys
    """)
