"""A context that a kernel's fault has killed, on the stand-in driver. tests/gpu has a real one."""

import ctypes
import os
import sys

import pytest
from support.inside import attempt

import ortboot

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def our_session():
    return ortboot.create_session("model.onnx")


def their_session():
    """Create a plain session, and the context that a real provider would make for it."""
    import onnxruntime

    ortboot.preload()
    session = onnxruntime.InferenceSession("model.onnx", providers=[CUDA])
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    return session


@pytest.mark.parametrize("create", [our_session, their_session])
def test_everything_notices_and_fallback_still_works(working, create):
    def program():
        session = create()
        ortboot.require_gpu(session)
        assert ortboot.is_available()
        os.environ["FAKE_FAULT"] = "710"
        return [
            ortboot.is_available(),
            attempt(ortboot.require_gpu, session),
            attempt(our_session),
            ortboot.create_session("model.onnx", fallback="cpu").get_providers(),
        ]

    available, *problems, providers = working.run(program)
    assert available is False and providers == [CPU]
    for problem in problems:
        assert problem["code"] == "context-lost" and problem["fix"] == []
        assert "Only a restart" in problem["text"] and "CUDA failure 710" in problem["text"]


def test_lost_context_is_not_always_blamed_on_a_kernel(working):
    def program():
        our_session()
        os.environ["FAKE_FAULT"] = "810"
        return attempt(our_session)

    problem = working.run(program)
    assert problem["code"] == "context-lost" and "Multi-Process Service" in problem["text"]


def test_context_that_the_program_has_reset_is_no_fault(working):
    def program():
        our_session()
        os.environ["FAKE_FAULT"] = "709"
        return our_session().get_providers()

    assert working.run(program) == [CUDA, CPU]


def test_probe_takes_nothing_and_reads_no_file(working):
    def program():
        session = our_session()
        ortboot.require_gpu(session)
        os.remove(os.environ["FAKE_LOG"])
        events = []
        sys.addaudithook(lambda event, arguments: events.append(event))
        ortboot.require_gpu(session)
        return list(events)

    assert working.run(program) == [] and working.driver_calls() == []


def test_probe_makes_no_context_on_a_gpu_that_has_none(working):
    def program():
        ortboot.preload()
        import onnxruntime

        providers = [(CUDA, {"device_id": 1})]
        ortboot.require_gpu(onnxruntime.InferenceSession("model.onnx", providers=providers))

    working.run(program)
    assert working.contexts() == []
