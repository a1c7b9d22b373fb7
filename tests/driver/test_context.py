"""A context that a kernel's fault has killed, on the stand-in driver. tests/gpu has a real one."""

import pytest

SESSION = "ortboot.create_session('model.onnx')"
FAULT = "os.environ['FAKE_FAULT'] = '710'"
SOMEONE_ELSES = """
import ctypes, onnxruntime
ortboot.preload()
session = onnxruntime.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
"""


@pytest.mark.parametrize("before", [f"session = {SESSION}", SOMEONE_ELSES], ids=["ours", "theirs"])
def test_everything_notices(working, before):
    available, *problems = working.run(f"""
{before}
ortboot.require_gpu(session)
assert ortboot.is_available()
{FAULT}
tell([ortboot.is_available(), attempt(ortboot.require_gpu, session), attempt(lambda: {SESSION})])
""")
    assert available is False
    for problem in problems:
        assert problem["code"] == "context-lost" and problem["fix"] == []
        assert "Only a restart" in problem["text"] and "CUDA failure 710" in problem["text"]


def test_fallback_still_works(working):
    code = f"{SESSION}; {FAULT}; tell({SESSION[:-1]}, fallback='cpu').get_providers())"
    assert working.run(code) == ["CPUExecutionProvider"]


def test_context_that_the_program_has_reset_is_no_fault(working):
    assert working.run(f"{SESSION}; os.environ['FAKE_FAULT'] = '709'; tell(bool({SESSION}))")


def test_probe_takes_nothing_and_reads_no_file(working):
    events = working.run(f"""
        session = {SESSION}
        ortboot.require_gpu(session)
        os.remove(os.environ["FAKE_LOG"])
        events = []
        sys.addaudithook(lambda event, arguments: events.append(event))
        ortboot.require_gpu(session)
        tell(events)
    """)
    assert events == [] and working.driver_calls() == []


def test_probe_makes_no_context_on_a_gpu_that_has_none(working):
    working.run("""
        ortboot.preload()
        import onnxruntime
        providers = [("CUDAExecutionProvider", {"device_id": 1})]
        ortboot.require_gpu(onnxruntime.InferenceSession("model.onnx", providers=providers))
    """)
    assert working.contexts() == []
