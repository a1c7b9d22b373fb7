"""Sessions that other code creates, under patch()."""

import pytest

CUDA, TENSORRT, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "CPU"))


def test_reaches_subclasses_earlier_imports_and_set_providers(working):
    options = working.run(f"""
        from onnxruntime import InferenceSession
        class Theirs(InferenceSession):
            def __init__(self, path, **more):
                super().__init__(path, **more)
        ortboot.patch()
        first = Theirs("model.onnx", providers=[("{CUDA}", {{"cuda_mem_limit": "1K"}}), "{CPU}"])
        second = InferenceSession("model.onnx", None, ["{CPU}"])
        assert second.get_providers() == ["{CPU}"]
        assert attempt(second.set_providers, ["{CUDA}"], [{{"device_id": 5}}])
        second.set_providers(["{CUDA}"], [{{"device_id": 1}}])
        tell([session.get_provider_options()["{CUDA}"] for session in (first, second)])
    """)
    given = [(each["device_id"], each.get("gpu_mem_limit")) for each in options]
    assert given == [("0", "1024"), ("1", None)]


@pytest.mark.parametrize(
    "patch, providers, device",
    [
        ("", None, "0"),
        ("", [CPU], None),
        ("override_cpu=True", [CPU], "0"),
        ("1, override_cpu=True", [CPU, CUDA], "1"),
        ("1", [(CUDA, {"device_id": 0})], "1"),
        ("", [CUDA, "CoreMLExecutionProvider", CPU], "0"),
    ],
)
def test_which_sessions_move(working, patch, providers, device):
    assert device == working.run(f"""
        import onnxruntime
        ortboot.patch({patch})
        session = onnxruntime.InferenceSession("model.onnx", providers={providers!r})
        tell(session.get_provider_options().get("{CUDA}", {{}}).get("device_id"))
    """)


def test_failure_is_loud(working):
    call = "ortboot.patch() or sys.modules['onnxruntime'].InferenceSession('model.onnx')"
    assert working.error(call, FAKE_GPUS=0)["code"] == "no-device"
    assert working.error(call, FAKE_ORT="drop-cuda")["code"] == "cpu-fallback"


def test_cpu_wheel_is_warned_of_at_once(world):
    done = world.add_cpu_ort().command(world.python, world.script("ortboot.patch()"))
    assert done.returncode == 0 and "[ort-cpu-only]" in done.stderr


def test_tensorrt_that_cannot_load_is_dropped_with_a_warning(working):
    working.add_tensorrt_provider()
    providers, [warning] = working.run("""
        import onnxruntime as ort
        ortboot.patch()
        with warnings.catch_warnings(record=True) as caught:
            session = ort.InferenceSession("model.onnx", providers=ort.get_available_providers())
        tell([session.get_providers(), [str(warning.message) for warning in caught]])
    """)
    assert providers == [CUDA, CPU] and "libnvinfer.so.10" in warning


def test_tensorrt_that_this_user_may_not_read_is_dropped_too(working):
    working.add_tensorrt_provider(), working.add_tensorrt()
    (working.site / "tensorrt_libs/libnvinfer.so.10").chmod(0)
    assert working.without_roots_rights().run("""
        import onnxruntime as ort
        ortboot.patch()
        session = ort.InferenceSession("model.onnx", providers=ort.get_available_providers())
        tell(session.get_providers())
    """) == [CUDA, CPU]


def test_unpatch_is_exact_and_leaves_a_later_wrapper_working(working):
    assert working.run("""
        from onnxruntime import InferenceSession
        def state(): return [dict(vars(kind)) for kind in InferenceSession.__mro__]
        before = state()
        ortboot.unpatch(), ortboot.patch(), ortboot.patch(1)
        assert state() != before
        ortboot.unpatch()
        assert state() == before

        ortboot.patch()
        ours = InferenceSession.__init__
        theirs = InferenceSession.__init__ = lambda *a, **k: ours(*a, **k)
        ortboot.unpatch()
        assert InferenceSession.__init__ is theirs
        tell(InferenceSession("model.onnx").get_providers())
    """) == [CPU]


def test_session_stays_where_it_was_if_the_gpu_fails_its_smoke_model(working):
    assert working.run(
        f"""
        import onnxruntime
        ortboot.patch()
        session = onnxruntime.InferenceSession("model.onnx", providers=["{CPU}"])
        tell([attempt(session.set_providers, ["{CUDA}"])["code"], session.get_providers()])
        """,
        FAKE_ORT="wrong",
    ) == ["smoke-failed", [CPU]]


def test_our_own_cpu_session_is_not_overridden(working):
    code = """
        ortboot.patch(override_cpu=True)
        tell(ortboot.create_session("model.onnx", 9, fallback="cpu").get_providers())
    """
    assert working.run(code) == [CPU]
