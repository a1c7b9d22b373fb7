"""The one order of checks: every entry point names the same root cause, with the same fix."""

import pytest
from support import native


def missing_library(machine):
    machine.wheel_file("libcurand.so.10").unlink()


def library_that_does_not_load(machine):
    native.library(machine.site / "nvidia/cudnn/lib", "libcudnn_graph.so.9", ["libzzz.so.1"])


def nothing(machine):
    pass


# Each row has two faults. The one that is checked first is expected.
@pytest.mark.parametrize(
    "damage, env, code",
    [
        (missing_library, {"FAKE_GPUS": 0}, "library-missing"),
        (library_that_does_not_load, {"FAKE_GPUS": 0}, "library-missing"),
        (nothing, {"FAKE_VERSION": 11080, "FAKE_GPUS": 0}, "driver-too-old"),
        (nothing, {"FAKE_GPUS": 0, "FAKE_ORT": "cpu-build"}, "no-device"),
        (nothing, {"FAKE_ARCH": 61, "FAKE_CONTEXT": 2}, "gpu-unsupported"),
        (nothing, {"FAKE_CONTEXT": 2, "FAKE_ORT": "wrong"}, "out-of-memory"),
        (nothing, {"FAKE_ORT": "wrong"}, "smoke-failed"),
    ],
)
def test_root_cause(working, damage, env, code):
    damage(working)
    calls = [
        "ortboot.create_session('absent.onnx')",
        "ortboot.create_session('absent.onnx', validate='isolated')",
        "ortboot.patch() or sys.modules['onnxruntime'].InferenceSession('absent.onnx')",
    ]
    raised = [working.error(call, **env) for call in calls]
    reported = working.doctor("absent.onnx", **env)["problems"][0]
    assert [(e["code"], e["fix"]) for e in raised] == [(code, reported["fix"])] * len(calls)
    assert reported["code"] == code


def test_import_comes_before_the_driver(working):
    env = {"FAKE_ORT": "old-glibc", "FAKE_GPUS": 0}
    assert (
        working.error("ortboot.create_session('model.onnx')", **env)["code"] == "ort-incompatible"
    )
    assert working.doctor(**env)["problems"][0]["code"] == "ort-incompatible"


def test_checks_that_have_passed_are_not_repeated(working):
    first, later = working.run("""
        def starts():
            ortboot.create_session("model.onnx")
            return open(os.environ["FAKE_LOG"]).read().count("cuInit")
        first = starts()
        tell([first, starts() - first])
    """)
    assert first > later == 1, "only ONNX Runtime's own call is left"


def test_later_session_starts_no_thread(working):
    assert working.run("""
        import threading
        ortboot.create_session("model.onnx")
        started, start = [], threading.Thread.start
        threading.Thread.start = lambda thread: started.append(thread.name) or start(thread)
        ortboot.create_session("model.onnx")
        tell(started == [])
    """)
