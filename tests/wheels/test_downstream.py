"""Real libraries that create their own sessions, and a real frozen app."""

import json

import pytest
from support import machine, ocr, offline
from support.process import codes
from support.stacks import Stack, paste_fixes

pytestmark = pytest.mark.wheels
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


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


def test_frozen_app_holds_the_smoke_model_and_the_libraries(home):
    stack = Stack.of(home, "1.32.0", "pyinstaller")
    (home / "app.py").write_text(
        "import json, ortboot\n"
        "libraries = ortboot.preload().libraries\n"
        "from ortboot._api.diagnose import find, question, report_of\n"
        "asked = question(None, 0)\n"
        "print(json.dumps([libraries, report_of(asked, find(asked, try_cpu=True)).to_dict()]))\n"
    )
    planned = set(stack.preload())
    built = stack.command(stack.python, "-m", "PyInstaller", "app.py", XDG_CACHE_HOME=home)
    assert built.returncode == 0, built.stderr
    (home / "venv").rename(home / "gone")
    done = stack.command(home / "dist/app/app")
    assert done.returncode == 0, done.stderr
    libraries, report = json.loads(done.stdout)
    assert planned <= {name for name, _, _ in libraries}
    assert all(path.startswith(str(home / "dist")) for _, path, _ in libraries)
    assert codes(report) == ["driver-missing"]
    assert report["smoke"] == "cpu" and report["onnxruntime"]["version"] == "1.32.0"
    assert list((home / "dist").rglob("libnvJitLink.so.13"))
