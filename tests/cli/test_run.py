"""`ortboot run`, and the hook that it leaves in the program."""

import signal

import pytest
from support.process import told

CUDA = "CUDAExecutionProvider"
PROGRAM = f"""
import json, multiprocessing, sys

def provider():
    from onnxruntime import InferenceSession
    session = InferenceSession("model.onnx", providers=["{CUDA}"])
    return session.get_provider_options().get("{CUDA}", {{}}).get("device_id")

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("TOLD", json.dumps([sys.argv[1:], provider(), pool.apply(provider)]))
"""


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]])
def test_run_reaches_the_program_and_its_workers(working, how):
    working.write(working.home / "program.py", PROGRAM)
    arguments = ["--device", "x y", "-m", "--", "-h"]
    assert told(working.command(working.python, *how, *arguments)) == [arguments, None, None]
    assert told(working.cli("run", "--device", "1", *how, *arguments)) == [arguments, "1", "1"]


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
