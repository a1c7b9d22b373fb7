"""Real frozen apps, which run with their environment gone."""

import json
import shutil
from pathlib import Path

import pytest
from support import machine
from support.process import codes
from support.stacks import Stack

CUDA = "CUDAExecutionProvider"
APP = Path(__file__).with_name("programs") / "frozen_app.py"
# The arguments of the build, as the manual gives them, and where it leaves the program.
FREEZERS = {
    "PyInstaller": (["app.py"], "dist/app/app"),
    "nuitka": (["--standalone", "app.py"], "app.dist/app.bin"),
}


@pytest.mark.parametrize(
    "freezer",
    [
        pytest.param("PyInstaller", marks=[pytest.mark.wheels, pytest.mark.large]),
        pytest.param("nuitka", marks=pytest.mark.nuitka),
    ],
)
def test_app(home, freezer, installed_release):
    stack, (arguments, program) = Stack.of(home, "1.32.0", freezer), FREEZERS[freezer]
    shutil.copy(APP, home / "app.py")
    planned, folder = set(stack.preload()), (home / program).parent
    caches = {"XDG_CACHE_HOME": str(home), "CCACHE_DIR": str(machine.CACHE / "ccache")}
    env = {**stack.env, **caches, "CFLAGS": "-O0"}  # which only shortens Nuitka's build
    machine.call(*stack.wrapper, stack.python, "-m", freezer, *arguments, cwd=home, env=env)
    (home / "venv").rename(home / "gone")

    def run(**env):
        done = stack.command(home / program, **env)
        assert done.returncode == 0, machine.shown(done)
        return json.loads(done.stdout)

    seen = run()
    assert planned <= {name for name, _, _ in seen["libraries"]}
    assert all(path.startswith(str(folder)) for _, path, _ in seen["libraries"])
    assert codes(seen["report"]) == ["driver-missing"]
    assert seen["report"]["onnxruntime"]["version"] == "1.32.0"
    assert seen["providers"] == ["CPUExecutionProvider"] * 2
    assert list(folder.rglob("libnvJitLink.so.13"))

    for libraries in folder.rglob("nvidia"):
        shutil.rmtree(libraries)
    seen = run()
    assert codes(seen["report"])[0] == "library-missing"
    assert not any(problem["fix"] for problem in seen["report"]["problems"])
    assert seen["warnings"] and "pip" not in str(seen["warnings"])

    # The app's own provider and smoke model, on libraries that compute nothing.
    stubs = installed_release("1.32.0")
    env = {name: stubs.env[name] for name in ("LD_LIBRARY_PATH", "STUB_RESULT")}
    seen = run(ORTBOOT_PATH=stubs.site / "nvidia/stub/lib", **env)
    assert (seen["providers"], seen["report"]["ok"]) == ([CUDA] * 2, True)
