"""Whose fault a failure to create a session is. Only the caller's own stops a fallback."""

import pytest
from onnx import helper
from support import models

CPU = "CPUExecutionProvider"


def failing_later(working, said, call):
    """The smoke model passes, so that it cannot speak for the failure."""
    return working.run(f"""
        ortboot.create_session("model.onnx")
        os.environ["FAKE_ORT"] = "raise:" + {said!r}
        with warnings.catch_warnings(record=True) as caught:
            try: tell([{call}.get_providers(), str(caught[0].message.cause)])
            except ortboot.OrtbootError as error: tell([None, str(error)])
    """)


@pytest.mark.parametrize(
    "said, code",
    [
        ('Failed to parse provider option "device_id": CUDA failure 36: API', "driver-too-old"),
        ('Failed to parse provider option "device_id": Invalid device ID: 1', "bad-device-id"),
        ("CURAND failure 203: CURAND_STATUS_INITIALIZATION_FAILED", "smoke-failed"),
        ("CUDA failure 906: operation would break a graph capture", "smoke-failed"),
        ("CUDA failure 710: device-side assert triggered", "context-lost"),
        (
            "CUDA error cudaErrorJitCompilationDisabled: PTX JIT compilation disabled",
            "smoke-failed",
        ),
        ("Exception during initialization: std::bad_alloc", "out-of-memory"),
        ("pthread_create failed, error code: 11", "process-limit"),
        ("BatchNorm<T, NCHW>::BatchNorm: a check in the CUDA kernel failed", "session-failed"),
        ("cannot create the engine cache: No such file or directory", "session-failed"),
    ],
)
def test_failure_on_the_gpu_can_fall_back(working, said, code):
    call = "ortboot.create_session('model.onnx', fallback='cpu')"
    providers, cause = failing_later(working, said, call)
    assert providers == [CPU] and cause.startswith(f"[{code}]") and said in cause


def test_lack_of_main_memory_is_not_blamed_on_the_gpu(working):
    _, text = failing_later(working, "std::bad_alloc", "ortboot.create_session('model.onnx')")
    assert "main memory" in text and "MiB free" not in text


def test_option_that_onnxruntime_refuses_does_not_fall_back(working):
    call = "ortboot.create_session('model.onnx', fallback='cpu')"
    providers, text = failing_later(working, 'Unknown provider option: "new_one".', call)
    assert providers is None and text.startswith("[bad-option]")


def test_smoke_models_options_are_never_the_callers_fault(working):
    said = 'Unknown provider option: "cudnn_conv_algo_search".'
    problem = working.error("ortboot.create_session('model.onnx')", FAKE_ORT=f"raise:{said}")
    assert problem["code"] == "smoke-failed" and said in problem["text"]


@pytest.mark.parametrize(
    "path",
    ["out of memory.onnx", "CUDA failure 35: /m.onnx", "provider option/m.onnx", "till opset.onnx"],
)
@pytest.mark.parametrize("content, words", [(None, "does not exist"), ("hello", "is not ONNX")])
def test_path_does_not_choose_the_cause(working, path, content, words):
    if content:
        working.write(working.home / path, content)
    problem = working.error(f"ortboot.create_session({path!r})")
    assert problem["code"] == "bad-model" and words in problem["text"].splitlines()[0]


def test_model_that_fails_the_same_way_on_the_cpu_is_bad(working):
    model = models.build([helper.make_node("NoSuchOperator", ["x"], ["y"])], {"x": [1]}, {"y": [1]})
    (working.home / "model.onnx").write_bytes(model.SerializeToString())
    problem = working.error("ortboot.create_session('model.onnx', fallback='cpu')")
    assert problem["code"] == "bad-model" and "NoSuchOperator" in problem["text"]


def test_model_that_fails_otherwise_on_the_cpu_is_not_shown_to_be_the_cause(working):
    """The CPU has no kernel for this, so only the GPU could have run it."""
    cast = helper.make_node("Cast", ["x"], ["half"], to=10)
    softmax = helper.make_node("BiasSoftmax", ["half", "half"], ["z"], domain="com.microsoft")
    softmax.attribute.append(helper.make_attribute("is_inner_broadcast", 0))
    back = helper.make_node("Cast", ["z"], ["y"], to=1)
    model = models.build([cast, softmax, back], {"x": (1, 4)}, {"y": (1, 4)})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    (working.home / "other.onnx").write_bytes(model.SerializeToString())
    _, text = failing_later(working, "something new", "ortboot.create_session('other.onnx')")
    assert text.startswith("[session-failed]") and "something new" in text and "BiasSoftmax" in text


def test_session_options_that_fail_are_not_called_a_bad_model(working):
    problem = working.run("""
        import onnxruntime
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = "absent/optimised.onnx"
        tell(attempt(ortboot.create_session, "model.onnx", sess_options=options, fallback="cpu"))
    """)
    assert problem["code"] == "session-failed" and "default SessionOptions" in problem["text"]
