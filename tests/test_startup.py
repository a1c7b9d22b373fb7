"""Background work and threads."""

import pytest
from support import native

CUDA = "CUDAExecutionProvider"


def test_warm_up_returns_while_the_driver_is_still_starting(working):
    assert working.run(
        """
        import threading
        ortboot.warm_up(1)
        assert "onnxruntime" not in sys.modules
        log = os.environ["FAKE_LOG"]
        assert not os.path.exists(log) or "context" not in open(log).read()
        ortboot.create_session("model.onnx", 1)
        tell([thread.name for thread in threading.enumerate()])
        """,
        FAKE_DELAY_MS=700,
    ) == ["MainThread"]
    assert working.contexts() == [1]


@pytest.mark.parametrize(
    "env, code", [({"FAKE_GPUS": 0}, "no-device"), ({"FAKE_CONTEXT": 2}, "out-of-memory")]
)
def test_background_error_surfaces_in_the_caller(working, env, code):
    script = working.script(
        "ortboot.warm_up(); tell(attempt(ortboot.create_session, 'model.onnx'))"
    )
    done = working.command(working.python, script, **env)
    assert f'"code": "{code}"' in done.stdout and not done.stderr


def test_warm_up_on_a_broken_installation_is_silent_and_starts_nothing(working):
    working.wheel_file("libcudnn.so.9").unlink()
    problem = working.error("ortboot.warm_up() or ortboot.create_session('model.onnx')")
    assert problem["code"] == "library-missing" and working.driver_calls() == []


def test_interpreter_exits_cleanly_during_warm_up(working):
    done = working.command(working.python, working.script("ortboot.warm_up()"), FAKE_DELAY_MS=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert working.contexts()


@pytest.mark.parametrize(
    "before, primed",
    [
        ("", True),
        ("import onnxruntime", False),
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", False),
    ],
)
def test_primer_runs_only_on_an_idle_gpu_and_frees_in_the_foreground(working, before, primed):
    working.run(f"{before}\nortboot.create_session('model.onnx', validate=False)")
    calls = [row[1:] for row in working.driver_calls() if row[1] not in ("cuInit", "context")]
    assert sorted(calls) == sorted([("capture-mode", 2), ("take", 0), ("free", 1)] * 2 * primed)


def test_cudnn_of_mixed_releases_is_never_called(working):
    native.cudnn(working.site / "nvidia/cudnn/lib", release=(9, 2, 0), only=["adv"])
    assert working.error("ortboot.create_session('model.onnx')")["code"] == "library-mismatch"
    assert "capture-mode" not in [call for _, call, _ in working.driver_calls()]


@pytest.mark.parametrize("first", ["", "import onnxruntime"])
def test_plain_session_right_after_warm_up_finds_every_library(working, first):
    slow = "#include <unistd.h>\n__attribute__((constructor)) void slow(void) { usleep(500000); }"
    native.library(working.site / "nvidia/cuda_runtime/lib", "libcudart.so.12", source=slow)
    assert CUDA in working.run(f"""
        {first}
        ortboot.warm_up()
        import onnxruntime
        tell(onnxruntime.InferenceSession("model.onnx", providers=["{CUDA}"]).get_providers())
    """)


def test_smoke_model_never_runs_beside_the_creation_of_a_session(working):
    """The stand-in drops CUDA from any session that is created during a run."""
    devices = working.run(
        f"""
        import time
        from concurrent.futures import ThreadPoolExecutor
        def create(index):
            time.sleep(0.04 * index)
            session = ortboot.create_session("model.onnx", index % 2, validate=index % 3 == 0)
            return session.get_provider_options()["{CUDA}"]["device_id"]
        tell(list(ThreadPoolExecutor(16).map(create, range(16))))
        """,
        FAKE_ORT="capture",
    )
    assert devices == ["0", "1"] * 8


def test_fork_while_another_thread_holds_the_lock_does_not_hang(working):
    assert working.run("""
        import signal, threading
        from ortboot import _startup
        holder = threading.Thread(target=_startup.loading().acquire)
        holder.start(), holder.join()
        if not os.fork():
            signal.alarm(60)
            tell(bool(ortboot.preload().libraries))
            os._exit(0)
        assert os.wait()[1] == 0
    """)
