"""Plugin providers: a small one of our own, in released CPU wheels of ONNX Runtime."""

import importlib
import json
import warnings

import pytest
from support import native, plugin
from support.inside import attempt, mapped

import ortboot

pytestmark = pytest.mark.provider
CUDA, RTX, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "NvTensorRTRTX", "CPU"))
OLDEST, NEWEST = plugin.RELEASES


@pytest.fixture
def cpu_wheel(world, request):
    return plugin.add_cpu_wheel(world, getattr(request, "param", NEWEST)).add_driver()


@pytest.fixture
def with_cuda(cpu_wheel):
    plugin.add_cuda(cpu_wheel.site)
    return cpu_wheel.add_wheels(13)


def devices_used(world):
    return [device for _, call, device in world.driver_calls() if call == "plugin"]


def options_with_plugin(module, name, device_id=0):
    """Do what the plugins' own manuals have a program do."""
    import onnxruntime

    path = importlib.import_module(module).get_library_path()
    onnxruntime.register_execution_provider_library(name, path)
    devices = onnxruntime.get_ep_devices()
    [device] = [each for each in devices if each.ep_options.get("device_id") == str(device_id)]
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices([device], {})
    return options


@pytest.mark.parametrize("device", [0, 1])
def test_session_is_on_the_plugin_and_on_that_device(with_cuda, device):
    def program():
        warnings.simplefilter("error")
        session = ortboot.create_session("model.onnx", device)
        ortboot.require_gpu(session, device)
        return session.get_providers(), attempt(ortboot.require_gpu, session, 1 - device)["code"]

    assert with_cuda.run(program) == [[CUDA, CPU], "cpu-fallback"]
    assert devices_used(with_cuda) == [device, device]  # The second is the smoke model's.


def test_needs_are_read_from_the_plugin_and_preloading_registers_nothing(with_cuda):
    def program():
        plan = ortboot.preload()
        ortboot.patch()
        return {name: path for name, path, _ in plan.libraries}, mapped()

    loaded, files = with_cuda.run(program)
    assert {"libcudart.so.13", "libcublas.so.13", "libcudnn.so.9"} <= set(loaded)
    assert "libcurand.so.10" not in loaded and set(loaded.values()) <= set(files)
    assert not [path for path in files if "ep_cuda" in path]
    assert with_cuda.driver_calls() == []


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
    def program():
        error = attempt(ortboot.create_session, "model.onnx")
        return error, ortboot.create_session("model.onnx", fallback="cpu").get_providers()

    error, providers = with_cuda.run(program, **env)
    assert (error["code"], providers) == (code, [CPU]) and words in error["text"]


def test_fix_for_a_missing_library_keeps_the_plugin(with_cuda):
    with_cuda.wheel_file("libcublas.so.13").unlink()
    error = with_cuda.error(lambda: ortboot.create_session("model.onnx"))
    assert error["code"] == "library-missing"
    assert "nvidia-cublas" in error["fix"][-1] and "onnxruntime" not in str(error["fix"])


def test_doctor_and_fix_accept_it(with_cuda):
    report = with_cuda.doctor("model.onnx")
    assert report["ok"] and report["onnxruntime"]["cuda"] == 13 and not report["placement"]["cpu"]
    assert "onnxruntime_ep_cuda" in report["notes"][0]
    plan = with_cuda.cli("fix", "--dry-run", "--json", "--gpu", "8.6", "--driver", "580")
    assert (json.loads(plan.stdout)["ok"], json.loads(plan.stdout)["steps"]) == (True, [])


def test_its_own_options_arrive_and_the_echo_of_others_is_not_believed(with_cuda):
    def program():
        own = {"arena.max_mem": 2**30, "enable_gemm_auto_tune": True}
        options = {"gpu_mem_limit": "1G", "use_tf32": False, **own}
        with warnings.catch_warnings(record=True) as caught:
            ortboot.create_session("model.onnx", provider_options=options)
        return [str(each.message) for each in caught]

    [warning] = with_cuda.run(program)
    assert "not known to read gpu_mem_limit, and" in warning
    read = {key: value for _, key, value in with_cuda.driver_calls() if key.startswith("ep.")}
    assert read == {"ep.cuda.arena.max_mem": 2**30, "ep.cuda.enable_gemm_auto_tune": 1}


def test_its_own_options_are_refused_for_the_provider_of_onnxruntime_gpu(working):
    error = working.error(lambda: ortboot.providers(enable_gemm_auto_tune=True))
    assert error["code"] == "bad-option" and "no option 'enable_gemm_auto_tune'" in error["text"]


def test_patch_offers_it_to_a_library_and_then_uses_it(with_cuda):
    def program():
        import onnxruntime as ort

        ortboot.patch(1)
        options, providers = ort.SessionOptions(), ort.get_available_providers()
        sessions = [ort.InferenceSession("model.onnx", options, providers) for _ in range(2)]
        return [session.get_providers()[0] for session in sessions]

    assert with_cuda.run(program) == [CUDA, CUDA]
    assert set(devices_used(with_cuda)) == {1}


def test_providers_suit_a_plain_session(with_cuda):
    def program():
        providers = ortboot.providers()
        import onnxruntime

        return onnxruntime.InferenceSession("model.onnx", providers=providers).get_providers()

    assert with_cuda.run(program) == [CUDA, CPU]
    assert set(devices_used(with_cuda)) == {0}


def test_copy_that_the_program_has_registered_is_used(cpu_wheel):
    def program():
        import onnxruntime

        onnxruntime.register_execution_provider_library(CUDA, path)
        return ortboot.create_session("model.onnx").get_providers()

    path = str(plugin.add_cuda(cpu_wheel.home))
    folder = native.toolkit(cpu_wheel.home / "cuda", 13)
    paths = f"{folder}:{cpu_wheel.env['LD_LIBRARY_PATH']}"
    assert cpu_wheel.run(program, LD_LIBRARY_PATH=paths) == [CUDA, CPU]


@pytest.mark.parametrize("cpu_wheel", [OLDEST], indirect=True)
def test_release_that_would_lose_its_options_is_refused(cpu_wheel):
    def program():
        errors = [attempt(ortboot.create_session, "model.onnx"), attempt(ortboot.providers)]
        options = options_with_plugin("onnxruntime_ep_cuda", CUDA)
        return [*errors, attempt(ortboot.create_session, "model.onnx", sess_options=options)]

    plugin.add_cuda(cpu_wheel.site)
    paths = f"{native.toolkit(cpu_wheel.home / 'cuda', 13)}:{cpu_wheel.env['LD_LIBRARY_PATH']}"
    for error in cpu_wheel.run(program, LD_LIBRARY_PATH=paths):
        assert error["code"] == "ort-cpu-only" and "ONNX Runtime 1.28 or later" in error["text"]


def test_plugin_without_its_file(cpu_wheel):
    path = plugin.add_cuda(cpu_wheel.site)
    path.unlink()
    error = cpu_wheel.error(lambda: ortboot.create_session("model.onnx"))
    assert f"has lost {path}" in error["text"]


def test_bundled_provider_comes_before_the_plugin(working):
    plugin.add_cuda(working.site)
    assert working.doctor()["onnxruntime"]["cuda"] == 12


def test_cuda_on_sess_options_is_kept_and_validated(with_cuda):
    def program():
        ortboot.preload()
        options = options_with_plugin("onnxruntime_ep_cuda", CUDA, device_id=1)
        return [
            attempt(ortboot.create_session, "model.onnx", device, sess_options=options)
            for device in (None, 1, 0)
        ]

    *sound, elsewhere = with_cuda.run(program)
    assert sound == [None, None] and "on GPU 1, not on GPU 0" in elsewhere["text"]
    assert set(devices_used(with_cuda)) == {1}
    assert with_cuda.run(program, FAKE_PLUGIN="wrong")[0]["code"] == "smoke-failed"


@pytest.mark.parametrize("cpu_wheel", plugin.RELEASES, indirect=True)
def test_tensorrt_rtx_needs_no_cuda_provider(cpu_wheel):
    def program():
        ortboot.preload()
        import onnxruntime

        options = options_with_plugin("onnxruntime_ep_nv_tensorrt_rtx", RTX)
        ours = ortboot.create_session("model.onnx", sess_options=options)
        ortboot.patch(override_cpu=True)
        theirs = onnxruntime.InferenceSession("model.onnx", options)
        ortboot.require_gpu(ours, 0)
        ortboot.require_gpu(theirs)
        error = attempt(ortboot.create_session, "model.onnx")
        return ours.get_providers(), theirs.get_providers(), error["code"]

    plugin.add_rtx(cpu_wheel.site, cuda=12)  # A machine's own CUDA 13 could hide a fault.
    assert cpu_wheel.run(program) == [[RTX, CPU], [RTX, CPU], "ort-cpu-only"]
    assert cpu_wheel.cli("run", cpu_wheel.script(program)).returncode == 0


def test_runtime_for_tensorrt_rtx_comes_from_a_wheel_before_its_own_copy(cpu_wheel):
    def program():
        [(_, path, source)] = ortboot.preload().libraries
        assert path in mapped()
        codes = [problem.code for problem in ortboot.diagnose().problems]
        return source, codes, attempt(ortboot.providers)["code"]

    plugin.add_rtx(cpu_wheel.site, cuda=12)
    assert cpu_wheel.run(lambda: [each.source for each in ortboot.preload().libraries]) == [
        "plugin"
    ]
    assert cpu_wheel.add_wheels().run(program) == ["wheel", ["ort-cpu-only"], "ort-cpu-only"]


def test_sess_options_that_give_only_the_cpu_are_no_silent_success(cpu_wheel):
    def program():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.add_provider_for_devices(onnxruntime.get_ep_devices(), {})
        ortboot.create_session("model.onnx", sess_options=options)

    error = cpu_wheel.error(program)
    assert error["code"] == "cpu-fallback" and "sess_options" in error["text"]
