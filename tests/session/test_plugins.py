"""Plugin providers: a small one of our own, in released CPU wheels of ONNX Runtime."""

import json

import pytest
from support import native, plugin
from support.process import codes

pytestmark = pytest.mark.provider
CUDA, RTX, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "NvTensorRTRTX", "CPU"))
SESSION = "ortboot.create_session('model.onnx')"
newest_only = pytest.mark.parametrize("cpu_wheel", plugin.RELEASES[-1:], indirect=True)


@pytest.fixture(params=plugin.RELEASES)
def cpu_wheel(world, request):
    return plugin.add_cpu_wheel(world, request.param).add_driver()


@pytest.fixture
def with_cuda(cpu_wheel):
    plugin.add_cuda(cpu_wheel.site)
    return cpu_wheel.add_wheels(13)


def devices_used(world):
    return [device for _, call, device in world.driver_calls() if call == "plugin"]


def preset(module, name, device=0):
    """What the plugins' own manuals have a program do."""
    return f"""
        ortboot.preload()
        import onnxruntime as ort, {module} as plugin
        ort.register_execution_provider_library("{name}", plugin.get_library_path())
        options = ort.SessionOptions()
        [device] = [each for each in ort.get_ep_devices()
                    if each.ep_options.get("device_id") == "{device}"]
        options.add_provider_for_devices([device], {{}})
    """


@pytest.mark.parametrize("device", [0, 1])
def test_session_is_on_the_plugin_and_on_that_device(with_cuda, device):
    assert with_cuda.run(f"""
        warnings.simplefilter("error")
        session = ortboot.create_session("model.onnx", {device})
        ortboot.require_gpu(session, {device})
        tell([session.get_providers(), attempt(ortboot.require_gpu, session, {1 - device})["code"]])
    """) == [[CUDA, CPU], "cpu-fallback"]
    assert devices_used(with_cuda) == [device, device]  # the second is the smoke model's


@newest_only
def test_needs_are_read_from_the_plugin_and_preloading_registers_nothing(with_cuda):
    loaded = with_cuda.preload()
    assert {"libcudart.so.13", "libcublas.so.13", "libcudnn.so.9"} <= set(loaded)
    assert "libcurand.so.10" not in loaded
    assert not with_cuda.run("ortboot.patch(); tell([p for p in mapped() if 'ep_cuda' in p])")
    assert with_cuda.driver_calls() == []


@newest_only
@pytest.mark.parametrize(
    "env, code, words",
    [
        ({"FAKE_PLUGIN": "idle"}, "cpu-fallback", "assigned to the default CPU"),
        ({"FAKE_PLUGIN": "wrong"}, "smoke-failed", "result is wrong"),
        ({"FAKE_PLUGIN": "blind"}, "cpu-fallback", "plugin does not offer it"),
        ({"FAKE_PLUGIN": "refuse"}, "cpu-fallback", "the stand-in's reason"),
        ({"FAKE_VERSION": 12040}, "driver-too-old", "built for CUDA 13"),
        ({"FAKE_ARCH": 75}, "gpu-unsupported", "(CUDA 13 plugin) has no code"),
    ],
)
def test_faults(with_cuda, env, code, words):
    problem, on_the_cpu = with_cuda.run(
        f"""
        problem = attempt(lambda: {SESSION})
        tell([problem, ortboot.create_session("model.onnx", fallback="cpu").get_providers()])
        """,
        **env,
    )
    assert (problem["code"], on_the_cpu) == (code, [CPU]) and words in problem["text"]


@newest_only
def test_fix_for_a_missing_library_keeps_the_plugin(with_cuda):
    with_cuda.wheel_file("libcublas.so.13").unlink()
    problem = with_cuda.error(SESSION)
    assert problem["code"] == "library-missing"
    assert "nvidia-cublas" in problem["fix"][-1] and "onnxruntime" not in str(problem["fix"])


def test_doctor_check_and_fix_accept_it(with_cuda):
    report = with_cuda.doctor("model.onnx")
    assert report["ok"] and report["onnxruntime"]["cuda"] == 13 and not report["placement"]["cpu"]
    assert "onnxruntime_ep_cuda" in report["notes"][0]
    plan = with_cuda.cli("fix", "--dry-run", "--json", "--gpu", "8.6", "--driver", "580")
    assert (json.loads(plan.stdout)["ok"], json.loads(plan.stdout)["steps"]) == (True, [])


def test_echo_of_an_option_is_not_believed(with_cuda):
    [warning] = with_cuda.run("""
        with warnings.catch_warnings(record=True) as caught:
            options = {"gpu_mem_limit": "1G", "use_tf32": False}
            ortboot.create_session("model.onnx", provider_options=options)
        tell([str(each.message) for each in caught])
    """)
    assert "not known to read gpu_mem_limit, and" in warning


def test_patch_offers_it_to_a_library_and_then_uses_it(with_cuda):
    assert with_cuda.run("""
        import onnxruntime as ort
        ortboot.patch(1)
        options, providers = ort.SessionOptions(), ort.get_available_providers()
        sessions = [ort.InferenceSession("model.onnx", options, providers) for _ in range(2)]
        tell([session.get_providers()[0] for session in sessions])
    """) == [CUDA, CUDA]
    assert set(devices_used(with_cuda)) == {1}


@pytest.mark.parametrize("cpu_wheel", ["1.24.4"], indirect=True)
def test_options_that_hold_the_plugin_are_not_used_for_another_device(with_cuda):
    problems = with_cuda.run("""
        import onnxruntime
        options = onnxruntime.SessionOptions()
        tell([attempt(ortboot.create_session, "model.onnx", device, sess_options=options)
              for device in (0, 0, 1)] + [attempt(ortboot.providers)])
    """)
    assert [each and each["code"] for each in problems] == [None, None, "bad-option", "bad-option"]


@newest_only
def test_providers_suit_a_plain_session(with_cuda):
    assert with_cuda.run("""
        providers = ortboot.providers()
        import onnxruntime
        tell(onnxruntime.InferenceSession("model.onnx", providers=providers).get_providers())
    """) == [CUDA, CPU]
    assert set(devices_used(with_cuda)) == {0}


@newest_only
def test_copy_that_the_program_has_registered_is_used(cpu_wheel):
    path = plugin.add_cuda(cpu_wheel.home)
    folder = native.toolkit(cpu_wheel.home / "cuda", 13)
    code = f"""
        import onnxruntime
        onnxruntime.register_execution_provider_library("{CUDA}", "{path}")
        tell({SESSION}.get_providers())
    """
    paths = f"{folder}:{cpu_wheel.env['LD_LIBRARY_PATH']}"
    assert cpu_wheel.run(code, LD_LIBRARY_PATH=paths) == [CUDA, CPU]


def test_plugin_beside_too_old_a_release_or_without_its_file(world):
    world.add_ort(version="1.23.2")
    (world.capi / "libonnxruntime_providers_cuda.so").unlink()
    path = plugin.add_cuda(world.site)
    assert "needs ONNX Runtime 1.24.4 or later" in world.error(SESSION)["text"]
    path.unlink()
    assert f"has lost {path}" in world.error(SESSION)["text"]


def test_bundled_provider_comes_before_the_plugin(working):
    plugin.add_cuda(working.site)
    assert working.doctor()["onnxruntime"]["cuda"] == 12


def test_cuda_on_sess_options_is_kept_and_validated(with_cuda):
    code = f"""{preset("onnxruntime_ep_cuda", CUDA, device=1)}
        tell([attempt(ortboot.create_session, "model.onnx", device, sess_options=options)
              for device in (None, 1, 0)])
    """
    *sound, elsewhere = with_cuda.run(code)
    assert sound == [None, None] and "on GPU 1, not on GPU 0" in elsewhere["text"]
    assert set(devices_used(with_cuda)) == {1}
    assert with_cuda.run(code, FAKE_PLUGIN="wrong")[0]["code"] == "smoke-failed"


def test_tensorrt_rtx_needs_no_cuda_provider(cpu_wheel):
    plugin.add_rtx(cpu_wheel.site, cuda=12)  # as a machine's own CUDA 13 would hide a fault
    assert cpu_wheel.run(f"""{preset("onnxruntime_ep_nv_tensorrt_rtx", RTX)}
        ours = ortboot.create_session("model.onnx", sess_options=options)
        ortboot.patch(override_cpu=True)
        theirs = ort.InferenceSession("model.onnx", options)
        ortboot.require_gpu(ours, 0), ortboot.require_gpu(theirs)
        tell([ours.get_providers(), theirs.get_providers(), attempt(lambda: {SESSION})["code"]])
    """) == [[RTX, CPU], [RTX, CPU], "ort-cpu-only"]


@newest_only
def test_runtime_for_tensorrt_rtx_comes_from_a_wheel_before_its_own_copy(cpu_wheel):
    plugin.add_rtx(cpu_wheel.site, cuda=12)
    assert [source for _, source in cpu_wheel.preload().values()] == ["plugin"]
    assert [source for _, source in cpu_wheel.add_wheels().preload().values()] == ["wheel"]
    assert codes(cpu_wheel.doctor()) == ["ort-cpu-only"]
    assert cpu_wheel.error("ortboot.providers()")["code"] == "ort-cpu-only"


@newest_only
def test_sess_options_that_give_only_the_cpu_are_no_silent_success(cpu_wheel):
    problem = cpu_wheel.run("""
        import onnxruntime as ort
        options = ort.SessionOptions()
        options.add_provider_for_devices(ort.get_ep_devices(), {})
        tell(attempt(ortboot.create_session, "model.onnx", sess_options=options))
    """)
    assert problem["code"] == "cpu-fallback" and "sess_options" in problem["text"]
