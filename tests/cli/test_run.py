"""`ortboot run` with real processes, and the hook that it leaves in them."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest
from support import machine
from support.process import told
from support.world import World

PROGRAMS = Path(__file__).with_name("programs")
RUN = ("run", "--override-cpu")


def write_executable(world, name, text):
    world.write(world.home / name, text).chmod(0o755)


@pytest.fixture
def apps(working):
    """Return a working machine that has the programs, and app.py in several other forms."""
    shutil.copytree(PROGRAMS, working.home, dirs_exist_ok=True)
    app = (PROGRAMS / "app.py").read_text()
    working.write(working.home / "-dash.py", app)
    write_executable(working, "venv/bin/console-script", f"#!{working.python}\n{app}")
    write_executable(working, "no-shebang.sh", "console-script\n")
    return working


@pytest.mark.parametrize("program", [["app_with_worker.py"], ["-m", "app_with_worker"]])
def test_program_and_its_workers_are_patched(apps, program):
    arguments = ["--device", "x y", "-m", "--", "-h"]
    assert told(apps.cli("run", "--device", "1", *program, *arguments)) == [arguments, "1", "1"]


def test_installed_pth_file_does_nothing_outside_ortboot_run(apps):
    shutil.copy(machine.REPO / "ortboot/_run/ortboot.pth", apps.site)
    assert told(apps.command(apps.python, "app_with_worker.py")) == [[], None, None]


@pytest.mark.parametrize("words", ["-- -dash.py", "start.sh", "./no-shebang.sh"])
def test_script_or_command_is_patched(apps, words):
    done = apps.cli(*RUN, *words.split())
    assert told(done)["device_id"] == "0" and done.stderr == ""


def test_options_reach_the_session(apps):
    options = ["--option", "cudnn_conv_algo_search=default", "--option=gpu_mem_limit = 1KiB"]
    seen = told(apps.cli(*RUN, *options, "app.py"))
    assert (seen["cudnn_conv_algo_search"], seen["gpu_mem_limit"]) == ("DEFAULT", "1024")


def test_session_is_on_the_cpu_only_with_fallback(apps):
    assert apps.cli(*RUN, "app.py", FAKE_GPUS=0).returncode == 1
    done = apps.cli(*RUN, "--fallback", "cpu", "app.py", FAKE_GPUS=0)
    assert told(done) is None and "FallbackWarning" in done.stderr


def test_exit_status_is_the_scripts_own(working):
    exits = working.script(lambda: sys.exit(7))
    assert working.cli("run", exits).returncode == 7
    is_killed = working.script(lambda: os.kill(os.getpid(), 15))
    assert working.cli("run", is_killed).returncode == -signal.SIGTERM


def test_command_is_this_process_with_its_own_signals_status_and_arguments(apps):
    words = [PROGRAMS / "show-process.sh", "a b", "$HOME;", "--option", ""]
    plain = apps.command(*words)
    command = [apps.python, "-m", "ortboot", "run", *words]
    with subprocess.Popen(command, env=apps.env, stdout=subprocess.PIPE, text=True) as process:
        pid, *rest = process.stdout.read().splitlines()
    assert (int(pid), process.returncode) == (process.pid, 7)
    assert rest == plain.stdout.splitlines()[1:]


@pytest.mark.parametrize(
    "name, status, message",
    [
        ("absent.py", 2, "can't open file"),
        ("./orphan", 127, "no such interpreter"),
        ("./closed.sh", 126, "Permission denied"),
        ("./venv", 126, "Permission denied"),
    ],
)
def test_program_that_cannot_be_run(world, name, status, message):
    write_executable(world, "orphan", "#!/no/such/shell\n")
    world.write(world.home / "closed.sh", "#!/bin/sh\n")
    done = world.cli("run", name)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr


def test_failed_import_is_explained(world):
    done = world.add_ort().cli("run", PROGRAMS / "app.py", FAKE_ORT="old-glibc")
    assert "[library-missing]" in done.stderr and "\nImportError: " in done.stderr
    assert done.returncode == 1


def test_environment_keeps_its_own_sitecustomize(apps):
    script = apps.script(lambda: sys.modules["sitecustomize"].MARK)
    assert told(apps.cli("run", script, PYTHONPATH=apps.home / "own_site")) == 5


@pytest.mark.parametrize("words", ["python -I app.py", "./own-path.sh"])
def test_python_without_pythonpath_is_reached_only_through_the_pth_file(apps, words):
    words = words.split()
    done = apps.cli(*RUN, *words)
    assert told(done) is None and f"ortboot: {words[0]!r} may not be patched" in done.stderr

    shutil.copy(machine.REPO / "ortboot/_run/ortboot.pth", apps.site)
    done = apps.cli(*RUN, *words)
    assert told(done)["device_id"] == "0" and done.stderr == ""


def test_python_without_ortboot_says_so_once_if_it_imports_ort(apps, tmp_path_factory):
    other = World(tmp_path_factory.mktemp("other")).add_cpu_ort().without_ortboot()
    assert apps.cli("run", other.python, "-c", "pass").stderr == ""
    done = apps.cli(*RUN, other.python, "app.py")
    assert told(done) is None and done.stderr.count(f"{other.python!r} is not patched") == 1


@pytest.mark.parametrize("form", ["checkout", "zipapp"])
def test_ortboot_need_not_be_installed(apps, form):
    home = str(apps.without_ortboot().home)
    source = apps.home / "source"
    shutil.copytree(machine.REPO / "ortboot", source / "ortboot")
    apps.write(source / "beside.py")
    if form == "zipapp":
        shutil.copy(PROGRAMS / "zipapp_main.py", source / "__main__.py")
        zipapp.create_archive(
            source, apps.home / "ortboot.pyz", filter=lambda path: path.suffix != ".pyc"
        )
        shutil.rmtree(source)
        command = [apps.python, "ortboot.pyz"]
    else:
        command = ["sh", "-c", 'cd source && exec "$0" -m ortboot "$@"', apps.python]

    def program():
        import importlib.util

        os.chdir(home)
        assert not importlib.util.find_spec("beside"), "the folder above ortboot is on the path"
        return runpy.run_path("app.py")["session"].get_provider_options()

    done = apps.command(*command, *RUN, apps.home / apps.script(program))
    assert told(done)["CUDAExecutionProvider"]["device_id"] == "0" and done.stderr == ""


def test_unreadable_variable_gives_one_line_and_no_patch(working):
    site = machine.REPO / "ortboot/_run/site"
    script = working.script(lambda: [type(finder).__name__ for finder in sys.meta_path])
    unknown_settings = json.dumps({"prefix": "", "settings": {"new": 1}})
    for value in ("1,1", "", "[]", "{}", unknown_settings):
        done = working.command(working.python, script, PYTHONPATH=site, ORTBOOT_RUN=value)
        [line] = done.stderr.splitlines()
        assert f"{working.python!r} is not patched: ORTBOOT_RUN cannot be read" in line
        assert "_PatchOnImport" not in told(done)


def test_run_imports_no_other_commands_code(working):
    done = working.command(working.python, "-X", "importtime", "-m", "ortboot", "run", "true")
    assert done.returncode == 0 and "ortboot._run.program" in done.stderr
    assert not [name for name in ("_doctor", "_fix", "_tune") if f"ortboot.{name}" in done.stderr]
