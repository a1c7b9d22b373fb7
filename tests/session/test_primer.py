"""The first use of cuBLAS and cuDNN, on stand-ins that log each call."""

from pathlib import Path

import pytest
from support import native

SOURCE = Path(native.__file__).with_name("first_use.c").read_text()
SESSION = """
import logging
logging.basicConfig(level="INFO")
tell(attempt(ortboot.create_session, "model.onnx", validate=False))
"""
BACKGROUND, FOREGROUND = 0, 1
DESCRIPTORS = ("Tensor", "Filter", "Convolution")


@pytest.fixture
def logging_libraries(working):
    for name, needs in (("libcublas.so.12", ["libcublasLt.so.12"]), ("libcudnn.so.9", [])):
        native.library(working.wheel_file(name).parent, name, needs, SOURCE)
    return working


def create_session(machine, before="", **env):
    done = machine.command(machine.python, machine.script(before + SESSION), **env)
    assert done.returncode == 0, done.stderr
    return done


def calls(machine, *prefixes):
    return [(call, value) for _, call, value in machine.driver_calls() if call.startswith(prefixes)]


def test_cublas_multiplies_in_the_background_and_is_freed_in_the_foreground(logging_libraries):
    assert "failed" not in create_session(logging_libraries).stderr
    names = ("cublasCreate_v2", "cublasSetStream_v2", "cublasSetMathMode", "cublasSgemm_v2")
    assert calls(logging_libraries, "cublas") == [
        *((name, BACKGROUND) for name in names),
        ("cublasDestroy_v2", FOREGROUND),
    ]
    assert (
        calls(logging_libraries, "take", "free") == [("take", 0)] * 2 + [("free", FOREGROUND)] * 2
    )


def test_cudnn_is_asked_in_the_background_and_freed_in_the_foreground(logging_libraries):
    assert "failed" not in create_session(logging_libraries).stderr
    used = [
        "cudnnCreate",
        *(f"cudnnCreate{kind}Descriptor" for kind in DESCRIPTORS),
        *(f"cudnnSet{kind}Descriptor" for kind in ("Tensor4d", "Filter4d", "Convolution2d")),
        "cudnnGetConvolutionForwardAlgorithm_v7",
    ]
    freed = [*(f"cudnnDestroy{kind}Descriptor" for kind in reversed(DESCRIPTORS)), "cudnnDestroy"]
    assert calls(logging_libraries, "cudnn") == [
        *((name, BACKGROUND) for name in used),
        *((name, FOREGROUND) for name in freed),
    ]


def test_each_thread_relaxes_its_capture_mode(logging_libraries):
    create_session(logging_libraries)
    assert calls(logging_libraries, "capture-mode") == [("capture-mode", 2)] * 2


def test_failure_is_logged_frees_what_was_taken_and_stops_nothing(logging_libraries):
    done = create_session(logging_libraries, FAKE_FIRST_USE="cublasSgemm_v2")
    assert "TOLD null" in done.stdout
    assert "'first use of libcublas.so.12' failed: cublasSgemm_v2 returned 7" in done.stderr
    assert calls(logging_libraries, "cublasDestroy") == [("cublasDestroy_v2", FOREGROUND)]


def test_not_where_others_may_be_using_the_gpu(logging_libraries):
    before = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    assert "TOLD null" in create_session(logging_libraries, before).stdout
    assert calls(logging_libraries, "cublas", "cudnn", "capture-mode") == []


@pytest.mark.parametrize("before", ["import onnxruntime", "ortboot.patch()"])
def test_also_once_onnx_runtime_is_imported(logging_libraries, before):
    create_session(logging_libraries, before)
    assert calls(logging_libraries, "cublasSgemm") == [("cublasSgemm_v2", BACKGROUND)]


@pytest.mark.parametrize(
    "before, milliseconds, freed",
    [
        ("ortboot.warm_up(); state.current().driver_jobs.wait()", 0, True),
        ("import onnxruntime", 300, False),
    ],
    ids=["ended", "still at work"],
)
def test_smoke_model_follows_primers_that_have_ended_and_waits_for_no_other(
    logging_libraries, before, milliseconds, freed
):
    code = f"""
        from ortboot._session import smoke
        from ortboot._process import state
        {before}
        run, held = smoke.run_on_gpu, []
        smoke.run_on_gpu = lambda *given: held.extend(state.current().primers) or run(*given)
        ortboot.create_session("model.onnx")
        tell([not held, state.current().primers])
    """
    assert logging_libraries.run(code, FAKE_FIRST_USE_MS=milliseconds) == [freed, []]


def test_cudnn_of_mixed_releases_is_never_called(logging_libraries):
    native.cudnn(logging_libraries.site / "nvidia/cudnn/lib", release=(9, 2, 0), only=["adv"])
    assert "library-mismatch" in create_session(logging_libraries).stdout
    assert calls(logging_libraries, "cublas", "cudnn", "capture-mode") == []


def test_cudnn_8_is_never_called(world):
    world.add_ort(11).add_wheels(11).add_driver()
    native.library(world.site / "nvidia/cudnn/lib", "libcudnn.so.8", source=SOURCE)
    assert "TOLD null" in create_session(world).stdout
    assert calls(world, "cudnn") == []


def test_libraries_with_a_waived_flaw_are_never_called(logging_libraries):
    logging_libraries.wheel_file("libcudnn_adv.so.9").unlink()
    done = create_session(logging_libraries, ORTBOOT_IGNORE="library-missing")
    assert "TOLD null" in done.stdout and calls(logging_libraries, "cublas", "cudnn") == []


def test_exit_waits_for_a_first_use_that_is_only_slow(logging_libraries):
    """A real CUDA that is unloaded under such a thread can crash."""
    code = """
        from ortboot._process import state
        ortboot.warm_up()
        state.current().driver_jobs.wait("GPU 0")
        state.EXIT_PATIENCE = 0.05
    """
    logging_libraries.run(code, FAKE_FIRST_USE_MS=200)
    assert calls(logging_libraries, "cublasSgemm") == [("cublasSgemm_v2", BACKGROUND)]
