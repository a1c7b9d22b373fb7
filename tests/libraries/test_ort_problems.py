"""Reading the installed ONNX Runtime, sound or not."""

import shutil

import pytest
from support import native

SESSION = "ortboot.create_session('model.onnx')"
ON_CPU = """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = ortboot.create_session("model.onnx", fallback="cpu")
    tell([session.get_providers(), [w.message.cause.code for w in caught]])
"""


def version_of(world):
    return world.run(
        "from ortboot._system import modules; tell(modules.current_version('onnxruntime'))"
    )


def extension_of(world):
    return next(world.capi.glob("onnxruntime_pybind11_state*"))


def record_cpu_wheel(world, size):
    folder = world.record("onnxruntime", version_of(world))
    world.write(folder / "RECORD", f"onnxruntime/capi/{extension_of(world).name},sha256=x,{size}\n")


@pytest.mark.parametrize("arguments", ["", ", fallback='cpu'"])
def test_no_runtime(world, arguments):
    problem = world.add_driver().error(f"ortboot.create_session('model.onnx'{arguments})")
    assert problem["code"] == "ort-missing" and "onnxruntime-gpu" in problem["fix"][0]


def test_own_file_named_onnxruntime(working):
    working.write(working.home / "onnxruntime.py")
    working.record("onnxruntime-gpu", "1.23.2")
    problem = working.error(SESSION)
    assert problem["fix"] == [], "no install would help"
    assert problem["code"] == "ort-missing" and f"{working.home}/onnxruntime.py" in problem["text"]


def test_cpu_wheel_alone(world):
    assert world.add_cpu_ort().error(SESSION)["code"] == "ort-cpu-only"
    assert world.run(ON_CPU) == [["CPUExecutionProvider"], ["ort-cpu-only"]]


def test_cpu_wheel_over_the_gpu_wheel_names_who_pulled_it_in(working):
    working.record("onnxruntime-gpu", "1.23.2")
    working.record("fastembed", "0.7", ["onnxruntime>=1.17"])
    working.record("rembg", "2.0", ["onnxruntime; extra == 'cpu'", "onnxruntime-gpu"])
    record_cpu_wheel(working, extension_of(working).stat().st_size)
    problem = working.error(SESSION)
    assert problem["code"] == "ort-conflict" and "required by fastembed;" in problem["text"]
    assert problem["fix"] == [f"{working.python} -m ortboot fix --yes"]


def test_gpu_wheel_over_the_cpu_wheel_works(working):
    working.record("onnxruntime-gpu", version_of(working))
    record_cpu_wheel(working, 12345)
    assert working.run(f"tell({SESSION}.get_providers()[0])") == "CUDAExecutionProvider"


def test_overwriting_that_the_files_do_not_show(working):
    assert working.error(SESSION, FAKE_ORT="cpu-build")["code"] == "ort-conflict"


@pytest.mark.parametrize(
    "pattern",
    [
        "__init__.py",
        "capi/*pybind11*",
        "capi/*_shared.so",
        "capi/*_cuda.so",
        "capi",
        "../onnxruntime",
    ],
)
def test_gutted_runtime(working, pattern):
    working.record("onnxruntime-gpu", "1.23.2")
    path = next(working.capi.parent.glob(pattern)).absolute()
    shutil.rmtree(path.resolve()) if path.is_dir() else path.unlink()
    problem = working.error(SESSION)
    assert problem["code"] == "ort-conflict" and "onnxruntime-gpu==1.23.2" in problem["fix"][-1]


def test_truncated_provider(working):
    provider = working.capi / "libonnxruntime_providers_cuda.so"
    provider.write_bytes(provider.read_bytes()[:3000])
    assert f"{provider} is truncated" in working.error(SESSION)["text"]


def test_numpy_2_with_an_old_runtime(world):
    world.add_ort(11, "1.16.3").add_wheels(11)
    native.library(world.capi, extension_of(world).name)
    world.write(world.home / "numpy" / "__init__.py")
    world.write(world.home / "numpy" / "version.py", 'version = "2.1.0"\n')
    problem = world.error(SESSION)
    assert problem["code"] == "ort-incompatible" and problem["fix"][0].endswith("'numpy<2'")
    native.library(world.capi, extension_of(world).name, source='char name[] = "numpy._core";')
    assert world.preload(), "a build that was made for NumPy 2 is no problem"


def test_runtime_that_cannot_be_imported(working):
    problem = working.error(f"{SESSION[:-1]}, fallback='cpu')", FAKE_ORT="old-glibc")
    assert problem["code"] == "ort-incompatible" and "GLIBC_2.29" in problem["text"]


def test_cuda_10_linked_into_the_extension_module(world):
    """As in 1.6 and 1.7."""
    world.add_ort(10, "1.6.0").add_wheels(10)
    for path in world.capi.glob("libonnxruntime_providers_*"):
        path.unlink()
    needs = ["libcudart.so.10.2", "libcublas.so.10", "libcurand.so.10", "libcudnn.so.8"]
    native.library(world.capi, extension_of(world).name, needs, 'char name[] = "numpy._core";')
    assert {*needs, "libcublasLt.so.10", "libnvrtc.so.10.2"} <= set(world.preload())


def test_system_without_cuda(world):
    world.add_cpu_ort()
    mac = "\n    from ortboot._process import state; process = state.current()"
    mac += "; host = process.host()._replace(system='darwin'); process.host = lambda: host"
    assert world.run(mac + ON_CPU) == [["CPUExecutionProvider"], ["ort-cpu-only"]]
    problem = world.run(f"{mac}\n    tell(attempt(ortboot.preload))")
    assert "no CUDA for this system" in problem["text"] and problem["fix"] == []
    problem = world.run(f"{mac}\n    tell(attempt(ortboot.provider_options, 'auto'))")
    assert "no CUDA for this system" in problem["text"]


def with_a_bundled_plugin(working, registration):
    return working.run(f"""
        import onnxruntime as ort
        registered = []
        ort.get_build_info = lambda: "cuda-plugin-ep=1"
        ort.get_available_providers = lambda: ["CPUExecutionProvider", *registered]
        ort.register_execution_provider_library = lambda *arguments: {registration}
        tell([attempt(ortboot.create_session, "model.onnx"), registered])
    """)


def test_bundled_plugin_is_registered(working):
    outcome = with_a_bundled_plugin(working, "registered.append(arguments[0])")
    assert outcome == [None, ["CUDAExecutionProvider"]]


def test_bundled_plugin_that_cannot_be_registered(working):
    problem, _ = with_a_bundled_plugin(working, "1 / 0")
    assert "plugin cannot be registered" in problem["text"]
