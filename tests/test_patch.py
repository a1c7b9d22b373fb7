"""Sessions that other code creates: patch(), `ortboot run` and `ortboot env`."""

import signal

import pytest
from support import native
from support.process import told

CUDA, TENSORRT, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "CPU"))
PROGRAM = f"""
import json, multiprocessing, sys

def provider():
    from onnxruntime import InferenceSession
    session = InferenceSession("model.onnx", providers=["{CUDA}"])
    return session.get_provider_options().get("{CUDA}")

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("TOLD", json.dumps([sys.argv[1:], provider(), pool.apply(provider)]))
"""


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
    assert options == [{"device_id": "0", "gpu_mem_limit": "1024"}, {"device_id": "1"}]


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


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]])
def test_run_reaches_the_program_and_its_workers(working, how):
    working.write(working.home / "program.py", PROGRAM)
    arguments = ["--device", "x y", "-m", "--", "-h"]
    assert told(working.command(working.python, *how, *arguments)) == [arguments, None, None]
    on_gpu = {"device_id": "1"}
    assert told(working.cli("run", "--device", "1", *how, *arguments)) == [
        arguments,
        on_gpu,
        on_gpu,
    ]


@pytest.mark.parametrize(
    "code, status",
    [("sys.exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)],
)
def test_run_keeps_the_exit_status(working, code, status):
    assert working.cli("run", working.script(code)).returncode == status


def test_run_explains_an_import_that_fails(world):
    done = world.add_ort().cli("run", world.script("import onnxruntime"), FAKE_ORT="old-glibc")
    assert "[library-missing]" in done.stderr and "\nImportError: " in done.stderr


def test_run_keeps_the_environments_own_sitecustomize(working):
    working.write(working.home / "extra" / "sitecustomize.py", "MARK = 5")
    script = working.script("import sitecustomize; tell(sitecustomize.MARK)")
    assert told(working.cli("run", script, PYTHONPATH=working.home / "extra")) == 5


def test_env_serves_a_program_without_ortboot(world):
    native.wheels(world.home / "it's here")
    provider = world.add_ort().capi / "libonnxruntime_providers_cuda.so"
    export = world.cli("env", "--export", PYTHONPATH="it's here", LD_LIBRARY_PATH="/kept").stdout
    linked = world.command(
        "sh", "-c", f'{export} ldd "$0"; echo "$LD_LIBRARY_PATH"', provider
    ).stdout
    assert "not found" not in linked and "it's here/nvidia/cudnn" in linked
    assert linked.endswith(":/kept\n")
    failed = world.cli("env")
    assert (failed.returncode, failed.stdout) == (1, "") and "[library-missing]" in failed.stderr
