"""Real libraries, servers and plugins."""

import json
import subprocess
import time

import pytest
from support import machine, native, ocr, offline
from support.process import ask
from support.stacks import Stack, paste_fixes, undefined_in

pytestmark = pytest.mark.wheels
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SERVICE = """
import json, os, onnxruntime

session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
options = session.get_provider_options().get("CUDAExecutionProvider", {})
SEEN = [options.get("device_id"), options.get("gpu_mem_limit")]
with open(f"draft-{os.getpid()}", "w") as file:
    json.dump(SEEN, file)
os.rename(file.name, f"worker-{os.getpid()}")

async def app(scope, receive, send):
    body = json.dumps(SEEN).encode()
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
"""


def test_rapidocr_fails_loudly(home):
    stack = Stack.of(home, "1.32.0", "rapidocr==3.10.0")
    stack.wrapper = (*stack.wrapper, *offline.WRAPPER)
    assert stack.run(ocr.PROGRAM) == [ocr.PHRASE, ["CPUExecutionProvider"] * 3]
    patched = stack.command(stack.python, stack.script(ocr.ADDED_LINE + ocr.PROGRAM))
    unmodified = stack.cli("run", "--override-cpu", stack.script(ocr.PROGRAM))
    for done in (patched, unmodified):
        assert done.returncode == 1 and "[driver-missing]" in done.stderr


def test_piper_is_named_for_the_cpu_wheel_and_then_fails_loudly(home):
    stack = Stack.of(home, "1.32.0")
    stack.install("piper-tts==1.8.0", "huggingface-hub")
    assert "required by piper-tts" in stack.error("ortboot.preload()")["text"]
    paste_fixes(stack, "ort-conflict")
    load = f"""
from huggingface_hub import hf_hub_download
from piper import PiperVoice
model, _ = (hf_hub_download("rhasspy/piper-voices", "{VOICE}" + end) for end in ("", ".json"))
def load(): return PiperVoice.load(model, use_cuda=True).session.get_providers()
"""
    cache = {"HF_HUB_CACHE": machine.CACHE / "models"}
    assert stack.run(f"{load}tell(load())", **cache) == ["CPUExecutionProvider"]
    assert (
        stack.run(f"{load}ortboot.patch(); tell(attempt(load))", **cache)["code"]
        == "driver-missing"
    )


def test_run_reaches_a_console_script_and_uvicorns_workers(home, installed_release):
    """The released provider, on libraries that compute nothing."""
    stack = Stack(home, "onnxruntime-gpu==1.32.0", "uvicorn", "pytest")
    stubs = installed_release("1.32.0")
    stack.env.update({name: stubs.env[name] for name in ("LD_LIBRARY_PATH", "STUB_RESULT")})
    stack.env["ORTBOOT_PATH"] = str(stubs.site / "nvidia/stub/lib")
    (home / "service.py").write_text(SERVICE)
    run = [home / "venv/bin/ortboot", "run", "--override-cpu", "--device", "cuda:1"]
    run += ["--option", "gpu_mem_limit=1GiB"]
    expected = ["1", str(2**30)]

    (home / "test_it.py").write_text(
        f"import service\ndef test(): assert service.SEEN == {expected}"
    )
    assert stack.command(home / "venv/bin/pytest").returncode == 1
    (home / "start.sh").write_text("export PYTHONPATH=/elsewhere\nexec pytest\n")
    (home / "start.sh").chmod(0o755)
    for command in (["pytest"], ["./start.sh"], ["python", "-I", "-m", "pytest"]):
        done = stack.command(*run, *command)
        assert (done.returncode, done.stderr.count("ortboot:")) == (0, 0), machine.shown(done)

    serve = [
        *run,
        "uvicorn",
        "--uds",
        "socket",
        "--workers",
        "2",
        "--lifespan",
        "off",
        "service:app",
    ]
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


def test_tensorrt_rtx_registers_after_preload(home):
    stack = Stack(home, "onnxruntime==1.32.0", "onnxruntime-ep-nv-tensorrt-rtx-cu13==0.5.0")
    [library] = stack.site.glob("onnxruntime_ep_*/libonnxruntime_providers_*")
    native.nvml(stack.add_driver(library).home / "driver", undefined_in(library, "nvml"))
    register = """
        import onnxruntime, onnxruntime_ep_nv_tensorrt_rtx as plugin
        name, path = plugin.get_ep_name(), plugin.get_library_path()
        try: tell(onnxruntime.register_execution_provider_library(name, path) or "registered")
        except Exception as cause: tell(str(cause))
    """
    assert "libcudart.so.13" in stack.run(register)
    assert stack.run(f"\n        ortboot.preload(){register}") == "registered"


def test_genai_finds_its_libraries_after_preload(home):
    stack = Stack.of(home, "1.32.0", "onnxruntime-genai-cuda==0.18.0")
    [library] = stack.site.glob("onnxruntime_genai/libonnxruntime-genai-cuda.so")
    stack.add_driver(library)
    load = f"""
        import ctypes, onnxruntime_genai
        try: tell(bool(ctypes.CDLL("{library}")))
        except OSError as cause: tell(str(cause))
    """
    assert "cannot open shared object" in stack.run(load)
    assert stack.run(f"\n        ortboot.preload(){load}") is True
