"""Whose fault a failure to create a session is. Only the caller's own stops a fallback."""

import os
import warnings

from onnx import helper
from support import models
from support.inside import attempt

import ortboot

CPU = "CPUExecutionProvider"
# What ONNX Runtime says, and the code that it gets.
GPU_FAILURES = {
    'Failed to parse provider option "device_id": CUDA failure 36: API': "driver-too-old",
    'Failed to parse provider option "device_id": Invalid device ID: 1': "bad-device-id",
    "CURAND failure 203: CURAND_STATUS_INITIALIZATION_FAILED": "smoke-failed",
    "CUDA failure 906: operation would break a graph capture": "smoke-failed",
    "CUDA error cudaErrorJitCompilationDisabled: PTX JIT compilation disabled": "smoke-failed",
    "Exception during initialization: std::bad_alloc": "out-of-memory",
    "pthread_create failed, error code: 11": "process-limit",
    "BatchNorm<T, NCHW>::BatchNorm: a check in the CUDA kernel failed": "session-failed",
    "cannot create the engine cache: No such file or directory": "session-failed",
    "CUDA failure 710: device-side assert triggered": "context-lost",
}


def make_later_sessions_fail(said):
    """Let the smoke model pass first, so that it cannot speak for the failure."""
    ortboot.create_session("model.onnx")
    os.environ["FAKE_ORT"] = f"raise:{said}"


def test_failure_on_the_gpu_can_fall_back(working):
    def program():
        ortboot.create_session("model.onnx")  # The smoke model passes.
        outcomes = []
        for said in GPU_FAILURES:
            os.environ["FAKE_ORT"] = f"raise:{said}"
            with warnings.catch_warnings(record=True) as caught:
                session = ortboot.create_session("model.onnx", fallback="cpu")
            outcomes.append([session.get_providers(), str(caught[0].message.cause)])
        return outcomes

    for (said, code), (providers, cause) in zip(GPU_FAILURES.items(), working.run(program)):
        assert providers == [CPU] and cause.startswith(f"[{code}]") and said in cause


def test_lack_of_main_memory_is_not_blamed_on_the_gpu(working):
    def program():
        make_later_sessions_fail("std::bad_alloc")
        ortboot.create_session("model.onnx")

    text = working.error(program)["text"]
    assert "main memory" in text and "MiB free" not in text


def test_option_that_onnxruntime_refuses_does_not_fall_back(working):
    def program():
        make_later_sessions_fail('Unknown provider option: "new_one".')
        ortboot.create_session("model.onnx", fallback="cpu")

    assert working.error(program)["text"].startswith("[bad-option]")


def test_smoke_models_options_are_never_the_callers_fault(working):
    said = 'Unknown provider option: "cudnn_conv_algo_search".'
    problem = working.error(lambda: ortboot.create_session("model.onnx"), FAKE_ORT=f"raise:{said}")
    assert problem["code"] == "smoke-failed" and said in problem["text"]


def test_path_does_not_choose_the_cause(working):
    paths = [
        "out of memory.onnx",
        "CUDA failure 35: /m.onnx",
        "provider option/m.onnx",
        "till opset.onnx",
    ]

    def program():
        absent = [attempt(ortboot.create_session, path) for path in paths]
        for path in paths:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(path, "w") as file:
                file.write("hello")
        return absent, [attempt(ortboot.create_session, path) for path in paths]

    for problems, words in zip(working.run(program), ["does not exist", "is not ONNX"]):
        for problem in problems:
            assert problem["code"] == "bad-model" and words in problem["text"].splitlines()[0]


def test_model_that_fails_the_same_way_on_the_cpu_is_bad(working):
    model = models.build([helper.make_node("NoSuchOperator", ["x"], ["y"])], {"x": [1]}, {"y": [1]})
    models.save(model, working)
    problem = working.error(lambda: ortboot.create_session("model.onnx", fallback="cpu"))
    assert problem["code"] == "bad-model" and "NoSuchOperator" in problem["text"]


def test_model_that_fails_otherwise_on_the_cpu_is_not_shown_to_be_the_cause(working):
    """The CPU has no kernel for this model, so only the GPU could have run it."""
    cast = helper.make_node("Cast", ["x"], ["half"], to=10)
    softmax = helper.make_node("BiasSoftmax", ["half", "half"], ["z"], domain="com.microsoft")
    softmax.attribute.append(helper.make_attribute("is_inner_broadcast", 0))
    back = helper.make_node("Cast", ["z"], ["y"], to=1)
    model = models.build([cast, softmax, back], {"x": (1, 4)}, {"y": (1, 4)})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    models.save(model, working, "other.onnx")

    def program():
        make_later_sessions_fail("something new")
        ortboot.create_session("other.onnx")

    text = working.error(program)["text"]
    assert text.startswith("[session-failed]") and "something new" in text and "BiasSoftmax" in text


def test_session_options_that_fail_are_not_called_a_bad_model(working):
    def program():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = "absent/optimised.onnx"
        ortboot.create_session("model.onnx", sess_options=options, fallback="cpu")

    problem = working.error(program)
    assert problem["code"] == "session-failed" and "default SessionOptions" in problem["text"]
