"""`ortboot fix`, with installers that only pretend. tests/wheels has the real ones."""

import base64
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import native
from support.process import codes

import ortboot

INSTALLER = Path(__file__).with_name("programs") / "installer.py"
PYPROJECT = b'[project]\r\nname = "app"  # ours\r\ndependencies = ["fastembed"]\r\n'
LOCK = b'[[package]]\nname = "fastembed"\nversion = "0.10"\n'


@pytest.fixture
def broken(working):
    """Return a machine that lacks cuRAND, which its pip and its uv will put back."""
    library = working.wheel_file("libcurand.so.10")
    library.rename(working.home / "spare")
    working.env.update(INSTALLER_LOG=str(working.home / "calls"), MISSING_LIBRARY=str(library))
    code = INSTALLER.read_text()
    working.write(working.site / "pip" / "__main__.py", code)
    working.write(working.home / "bin" / "uv", f"#!{sys.executable} -S\n{code}").chmod(0o755)
    working.env["PATH"] = f"{working.home / 'bin'}:{working.env['PATH']}"
    return working


@pytest.fixture
def project(broken):
    broken.env["UV_PROJECT_ENVIRONMENT"] = "venv"
    broken.record("onnxruntime-gpu", "1.23.2")
    broken.record("fastembed", "0.10", ["onnxruntime"], installer="uv")
    (broken.home / "pyproject.toml").write_bytes(PYPROJECT)
    (broken.home / "uv.lock").write_bytes(LOCK)
    return broken


def calls(world):
    log = world.home / "calls"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def is_as_before(project):
    files = [(project.home / name).read_bytes() for name in ("pyproject.toml", "uv.lock")]
    return files == [PYPROJECT, LOCK]


def start(world, *words, stdin=subprocess.DEVNULL, under=(), **env):
    command = [*under, world.python, "-m", "ortboot", "fix", *words]
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=world.home, env={**world.env, **env}, **pipes)


def hanging_installer(world, process):
    """Wait until the installer hangs, and return its process id."""
    mark = world.home / "hanging"
    while process.poll() is None and not (mark.exists() and mark.read_text()):
        time.sleep(0.05)
    return int(mark.read_text())


def test_it_shows_the_plan_applies_it_and_then_does_nothing(broken):
    done = broken.cli("fix", "--yes")
    order = ["[library-missing]", "\nPlan: ", "\nprogress of install", "\nFixed. `ortboot doctor`"]
    assert done.returncode == 0 and sorted(order, key=done.stdout.index) == order
    again = broken.cli("fix")
    assert again.returncode == 0 and again.stdout.endswith("There is nothing to do.\n")
    [[verb, requirement, *_]] = calls(broken)
    assert (verb, requirement) == ("install", "nvidia-curand-cu12==10.*")


def test_with_no_terminal_it_changes_nothing(project):
    done = project.cli("fix")
    assert done.returncode == 2
    assert "--yes" in done.stdout and "+override-dependencies" in done.stdout
    assert calls(project) == [] and is_as_before(project)


@pytest.mark.parametrize("typed, status", [(b" Y \n", 0), (b"\n", 1), (b"\x04", 1)])
def test_question(broken, typed, status):
    keyboard, terminal = pty.openpty()
    with start(broken, stdin=terminal) as process:
        os.write(keyboard, typed)
        assert "Apply this plan? [y/N]" in process.stdout.read()
    os.close(keyboard), os.close(terminal)
    assert (process.returncode, len(calls(broken))) == (status, 1 - status)


def test_dry_run_gives_a_program_the_steps(project):
    done = project.cli("fix", "--dry-run", "--yes", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], codes(report)) == (0, False, ["library-missing"])
    write, add, sync = report["steps"]
    assert base64.b64decode(write["base64"]).startswith(PYPROJECT)
    assert add["words"][:2] == ["uv", "add"]
    assert "nvidia-curand-cu12==10.*" in report["requirements"] and sync["kind"] == "run"
    assert calls(project) == [] and is_as_before(project)


def test_json_stays_apart_from_the_progress_and_line_ends_are_kept(project):
    (project.home / "pyproject.toml").rename(project.home / "real.toml")
    (project.home / "pyproject.toml").symlink_to("real.toml")
    (project.home / "real.toml").chmod(0o640)
    done = project.cli("fix", "--yes", "--json")
    assert json.loads(done.stdout)["steps_done"] == 3 and "progress of sync" in done.stderr
    content = (project.home / "real.toml").read_bytes()
    assert content.startswith(PYPROJECT) and content.endswith(b'"]\r\n# added\r\n')
    assert (project.home / "real.toml").stat().st_mode & 0o777 == 0o640


def test_fix_that_does_not_cure_is_no_success(broken):
    done = broken.cli("fix", "--yes", NO_CURE=1)
    assert done.returncode == 1 and done.stdout.endswith("is still not right.\n")


def test_failed_step_puts_the_files_back_and_says_what_was_done(project):
    done = project.cli("fix", "--yes", FAILS_AT="sync")
    said = done.stdout.partition("The fix stopped: a command ended with status 3.\n")[2]
    finished, _, rest = said.partition("Failed:\n")
    assert done.returncode == 1 and "uv add" in finished and rest.startswith("  uv sync")
    assert "uv.lock" in rest and is_as_before(project)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupt_ends_the_installer_and_puts_the_files_back(project, number):
    with start(project, "--yes", HANGS_AT="sync") as process:
        installer = hanging_installer(project, process)
        assert not is_as_before(project)
        process.send_signal(number)
        assert "it was interrupted" in process.stdout.read()
    assert process.returncode == 130 and is_as_before(project)
    assert not os.path.exists(f"/proc/{installer}")


def test_under_nohup_a_closed_terminal_does_not_interrupt(project):
    with start(project, "--yes", under=["nohup"], HANGS_AT="sync") as process:
        installer = hanging_installer(project, process)
        process.send_signal(signal.SIGHUP)
        os.kill(installer, signal.SIGTERM)
        assert f"ended with status {-signal.SIGTERM}" in process.stdout.read()
    assert process.returncode == 1


def test_file_that_is_edited_during_the_question_is_not_overwritten(project):
    keyboard, terminal = pty.openpty()
    with start(project, stdin=terminal) as process:
        next(line for line in process.stdout if "uv sync" in line)
        (project.home / "pyproject.toml").write_bytes(PYPROJECT + b"# meanwhile\n")
        os.write(keyboard, b"y\n")
        assert "has changed since the plan was made" in process.stdout.read()
    os.close(keyboard), os.close(terminal)
    assert (project.home / "pyproject.toml").read_bytes() == PYPROJECT + b"# meanwhile\n"


def test_failed_download_removes_nothing(broken):
    broken.record("onnxruntime", "1.23.2")
    broken.record("onnxruntime-gpu", "1.23.2")
    assert broken.cli("fix", "--yes", FAILS_AT="wheel").returncode == 1
    [[verb, *_, folder]] = calls(broken)
    assert verb == "wheel" and not os.path.exists(folder)


def test_failed_step_takes_a_new_file_away_again(broken):
    broken.record("onnxruntime-gpu", "1.23.2")
    broken.record("fastembed", "0.10", ["onnxruntime"])
    done = broken.cli("fix", "--yes", FAILS_AT="install")
    assert "Done:\n  Write " in done.stdout and not (broken.prefix / "ortboot-libs").exists()


def unparsable(project):
    (project.home / "pyproject.toml").write_text("[project\n")


def no_uv(project):
    project.env["PATH"] = ""


def no_pip(project):
    (project.home / "uv.lock").unlink()
    (project.site / "pip-25.0.dist-info" / "METADATA").unlink()


def read_only(project):
    project.without_roots_rights().site.chmod(0o555)


@pytest.mark.parametrize(
    "hinder, words",
    [
        (unparsable, "pyproject.toml cannot be parsed"),
        (no_uv, "uv, which is not on PATH"),
        (no_pip, "python -m ensurepip"),
        (read_only, "may not change"),
    ],
)
def test_it_says_what_to_do_and_forces_nothing(project, hinder, words):
    hinder(project)
    done = project.cli("fix", "--yes")
    assert (done.returncode, done.stdout.count(words), calls(project)) == (1, 1, []), done.stderr
    assert words in project.error(lambda: ortboot.preload())["text"]


def test_fault_that_only_loading_shows(broken):
    folder = broken.site / "nvidia/curand/lib"
    (broken.home / "spare").rename(folder / "libcurand.so.10")
    native.cudnn(broken.site / "nvidia/cudnn/lib", release=(9, 2, 0), only=["adv"])
    report = json.loads(broken.cli("fix", "--dry-run", "--json").stdout)
    assert (codes(report), report["requirements"]) == (
        ["library-mismatch"],
        ["nvidia-cudnn-cu12==9.*"],
    )


def test_with_no_gpu_the_cpu_build_is_installed_and_then_left_alone(world):
    report = json.loads(world.cli("fix", "--dry-run", "--json").stdout)
    assert report["requirements"] == ["onnxruntime"]
    done = world.add_cpu_ort().cli("fix", "--yes")
    assert done.returncode == 0 and done.stdout.endswith("There is nothing to do.\n")
    world.write("/sys/bus/pci/devices/0/vendor", "0x10de\n")
    world.write("/sys/bus/pci/devices/0/class", "0x030200\n")
    assert "onnxruntime-gpu" in world.cli("fix", "--dry-run").stdout, "it only lacks a driver"
