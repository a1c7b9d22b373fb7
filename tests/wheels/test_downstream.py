"""Real libraries, servers and plugins."""

import ctypes
import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support import machine, native, offline
from support.ocr import PHRASE, read_with_rapidocr
from support.process import ask
from support.stacks import Stack, paste_fixes, undefined_in

import ortboot

pytestmark = pytest.mark.wheels
PROGRAMS = Path(__file__).with_name("programs")
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.mark.large
def test_rapidocr_fails_loudly(home):
    def app():
        text, sessions = read_with_rapidocr(PHRASE)
        return text, [session.get_providers()[0] for session in sessions]

    def app_with_one_added_line():
        ortboot.patch(override_cpu=True)
        app()

    stack = Stack.of(home, "1.32.0", "rapidocr==3.10.0")
    stack.wrapper = (*stack.wrapper, *offline.WRAPPER)
    assert stack.run(app) == [PHRASE, ["CPUExecutionProvider"] * 3]
    patched = stack.command(stack.python, stack.script(app_with_one_added_line))
    unmodified = stack.cli("run", "--override-cpu", stack.script(app))
    for done in (patched, unmodified):
        assert done.returncode == 1 and "[driver-missing]" in done.stderr


@pytest.mark.large
def test_piper_is_named_for_the_cpu_wheel_and_then_fails_loudly(home):
    def load_voice():
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice

        model = hf_hub_download("rhasspy/piper-voices", VOICE)
        hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
        return PiperVoice.load(model, use_cuda=True).session.get_providers()

    def load_voice_patched():
        import piper  # noqa: F401

        ortboot.patch()
        load_voice()

    stack = Stack.of(home, "1.32.0")
    stack.install("piper-tts==1.8.0", "huggingface-hub")
    assert "required by piper-tts" in stack.error(ortboot.preload)["text"]
    paste_fixes(stack, "ort-conflict")
    cache = {"HF_HUB_CACHE": machine.CACHE / "models"}
    assert stack.run(load_voice, **cache) == ["CPUExecutionProvider"]
    assert stack.error(load_voice_patched, **cache)["code"] == "driver-missing"


def test_run_reaches_a_console_script_and_uvicorns_workers(home, installed_release):
    """This uses the released provider, on libraries that compute nothing."""
    stack = Stack(home, "onnxruntime-gpu==1.32.0", "uvicorn", "pytest")
    stubs = installed_release("1.32.0")
    stack.env.update({name: stubs.env[name] for name in ("LD_LIBRARY_PATH", "STUB_RESULT")})
    stack.env["ORTBOOT_PATH"] = str(stubs.site / "nvidia/stub/lib")
    shutil.copy(PROGRAMS / "service.py", home)
    run = [home / "venv/bin/ortboot", "run", "--override-cpu", "--device", "cuda:1"]
    run += ["--option", "gpu_mem_limit=1GiB"]
    expected = ["1", str(2**30)]

    shutil.copy(PROGRAMS / "service_tests.py", home / "test_it.py")
    assert stack.command(home / "venv/bin/pytest").returncode == 1
    (home / "start.sh").write_text("export PYTHONPATH=/elsewhere\nexec pytest\n")
    (home / "start.sh").chmod(0o755)
    for command in (["pytest"], ["./start.sh"], ["python", "-I", "-m", "pytest"]):
        done = stack.command(*run, *command)
        assert (done.returncode, done.stderr.count("ortboot:")) == (0, 0), machine.shown(done)

    serve = [*run, "uvicorn", "--uds=socket", "--workers=2", "--lifespan=off", "service:app"]
    for path in home.glob("worker-*"):
        path.unlink()
    with subprocess.Popen(serve, cwd=home, env=stack.env) as server:
        try:
            deadline = time.monotonic() + 120
            while len(list(home.glob("worker-*"))) < 2 and server.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.1)
            answer = ask(home / "socket", server)
        finally:
            server.terminate()
    workers = {path.name: json.loads(path.read_text()) for path in home.glob("worker-*")}
    assert list(workers.values()) == [expected] * 2 and f"worker-{server.pid}" not in workers
    assert answer.endswith(json.dumps(expected)) and server.returncode == 0


@pytest.mark.large
def test_tensorrt_rtx_registers_after_preload(home):
    stack = Stack(home, "onnxruntime==1.32.0", "onnxruntime-ep-nv-tensorrt-rtx-cu13==0.5.0")
    [library] = stack.site.glob("onnxruntime_ep_*/libonnxruntime_providers_*")
    native.nvml(stack.add_driver(library).home / "driver", undefined_in(library, "nvml"))

    def register():
        import onnxruntime
        import onnxruntime_ep_nv_tensorrt_rtx as plugin

        name, path = plugin.get_ep_name(), plugin.get_library_path()
        try:
            onnxruntime.register_execution_provider_library(name, path)
        except Exception as cause:
            return str(cause)
        return "registered"

    def preload_and_register():
        ortboot.preload()
        return register()

    assert "libcudart.so.13" in stack.run(register)
    assert stack.run(preload_and_register) == "registered"


@pytest.mark.large
def test_genai_finds_its_libraries_after_preload(home):
    stack = Stack.of(home, "1.32.0", "onnxruntime-genai-cuda==0.18.0")
    [library] = stack.site.glob("onnxruntime_genai/libonnxruntime-genai-cuda.so")
    stack.add_driver(library)

    def load():
        import onnxruntime_genai  # noqa: F401

        try:
            ctypes.CDLL(str(library))
        except OSError as cause:
            return str(cause)
        return "loaded"

    def preload_and_load():
        ortboot.preload()
        return load()

    assert "cannot open shared object" in stack.run(load)
    assert stack.run(preload_and_load) == "loaded"
