"""`ortboot run`, and the hook that it leaves in the program."""

import shutil
import signal
import subprocess
import zipapp

import pytest
from support import machine
from support.process import told
from support.world import World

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


SEEN = f"""
import onnxruntime
session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
print("TOLD", __import__("json").dumps(session.get_provider_options().get("{CUDA}")))
"""
RUN = ("run", "--override-cpu")


def executable(world, path, text):
    path = world.write(world.home / path, text)
    path.chmod(0o755)
    return path


@pytest.fixture
def programs(working):
    """The same program, in each form in which it may come."""
    home = working.home
    for name in ("app.py", "plain", "folder/__main__.py", "-dash.py"):
        working.write(home / name, SEEN)
    zipapp.create_archive(home / "folder", home / "app.pyz")
    executable(working, "marked", f"#!/usr/bin/env python2\n{SEEN}")
    executable(working, "venv/bin/console-script", f"#!{working.python}\n{SEEN}")
    (home / "console-script").mkdir()
    executable(working, "start.sh", "#!/bin/sh\nexec python app.py\n")
    executable(working, "unmarked.sh", "console-script\n")
    return working


@pytest.mark.parametrize(
    "words",
    [
        *["app.py", "plain", "folder", "app.pyz", "marked", "-- app.py", "-- -dash.py"],
        *["console-script", "./start.sh", "start.sh", "./unmarked.sh", "python app.py"],
        "env A=1 python -u -W ignore app.py -I",
    ],
)
def test_any_script_or_command(programs, words):
    done = programs.cli(*RUN, *words.split())
    assert told(done)["device_id"] == "0" and done.stderr == ""


def test_option_and_fallback(programs):
    options = ["--option", "cudnn_conv_algo_search=default", "--option=gpu_mem_limit = 1KiB"]
    seen = told(programs.cli("run", "--o", *options, "app.py"))
    assert (seen["cudnn_conv_algo_search"], seen["gpu_mem_limit"]) == ("DEFAULT", "1024")
    assert programs.cli(*RUN, "app.py", FAKE_GPUS=0).returncode == 1
    done = programs.cli(*RUN, "--fallback", "cpu", "app.py", FAKE_GPUS=0)
    assert told(done) is None and "FallbackWarning" in done.stderr


@pytest.mark.parametrize(
    "words, status, said",
    [
        ("--option use_tf32 app.py", 2, "not NAME=VALUE"),
        ("--option use_tf33=1 app.py", 2, "Did you mean 'use_tf32'"),
        ("--option use_tf32=1 --option use_tf32=0 app.py", 2, "given twice"),
        ("--device 1 --option device_id=0 app.py", 2, "both 0 and 1"),
        ("--", 2, "give a script"),
        ("absent.py", 2, "can't open file"),
        ("no-such-command\x1b", 127, "'no-such-command\\x1b' is no script and no command"),
        ("./absent", 127, "is no script"),
        ("./orphan", 127, "no such interpreter"),
        ("./closed.sh", 126, "Permission denied"),
        ("./venv", 126, "Permission denied"),
    ],
)
def test_what_cannot_be_run(programs, words, status, said):
    executable(programs, "orphan", "#!/no/such/shell\n")
    programs.write(programs.home / "closed.sh", "#!/bin/sh\n")
    done = programs.cli("run", *words.split())
    assert (done.returncode, done.stdout) == (status, "") and said in done.stderr


def test_command_is_this_process_with_its_own_signals_status_and_arguments(working):
    report = 'echo $$; grep SigIgn /proc/$$/status; printf "[%s]" "$@"; exit 7'
    words = ["sh", "-c", report, "sh", "a b", "$HOME;", "--option", ""]
    plain = working.command(*words)
    command = [working.python, "-m", "ortboot", "run", *words]
    with subprocess.Popen(command, env=working.env, stdout=subprocess.PIPE, text=True) as process:
        pid, *rest = process.stdout.read().splitlines()
    assert (int(pid), process.returncode) == (process.pid, 7)
    assert rest == plain.stdout.splitlines()[1:]
    assert working.cli("run", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    "words", ["python -I app.py", "python -uE app.py", "isolated", "./own-path.sh"]
)
def test_python_without_our_pythonpath_is_reached_if_installed_and_else_named(programs, words):
    executable(programs, "venv/bin/isolated", f"#!{programs.python} -sE\n{SEEN}")
    executable(programs, "own-path.sh", "#!/bin/sh\nexport PYTHONPATH=/app\npython app.py\n")
    words = words.split()
    done = programs.cli(*RUN, *words)
    assert told(done) is None and f"ortboot: {words[0]!r} may not be patched" in done.stderr

    shutil.copy(machine.REPO / "ortboot/_run/ortboot.pth", programs.site)
    done = programs.cli(*RUN, *words)
    assert told(done)["device_id"] == "0" and done.stderr == ""
    assert told(programs.command(programs.python, "app.py")) is None


def test_what_no_hook_can_reach_is_named(programs):
    assert "-S turns off" in programs.cli("run", "python", "-Sc", "pass").stderr
    assert "clears the environment" in programs.cli("run", "env", "-i", "/bin/true").stderr


def test_python_of_another_environment_is_left_alone_and_named(programs, tmp_path_factory):
    other = World(tmp_path_factory.mktemp("other")).add_cpu_ort().without_ortboot()
    assert programs.cli("run", other.python, "-c", "pass").stderr == ""
    done = programs.cli(*RUN, other.python, "app.py")
    assert told(done) is None and done.stderr.count(f"{other.python!r} is not patched") == 1


@pytest.mark.parametrize("form", ["checkout", "zipapp"])
def test_run_without_being_installed(programs, form):
    source = programs.without_ortboot().home / "source"
    shutil.copytree(machine.REPO / "ortboot", source / "ortboot", ignore=lambda *_: ["__pycache__"])
    programs.write(source / "beside.py")
    if form == "zipapp":
        programs.write(source / "__main__.py", "import ortboot._cli; exit(ortboot._cli.main())")
        zipapp.create_archive(source, programs.home / "ortboot.pyz")
        shutil.rmtree(source)
        command = [programs.python, "ortboot.pyz"]
    else:
        start = 'cd source && exec "$0" -m ortboot "$@"'
        command = ["sh", "-c", start, programs.python]
    program = f"import importlib.util, os; os.chdir({str(programs.home)!r})\n{SEEN}"
    program += "assert not importlib.util.find_spec('beside')"
    done = programs.command(*command, *RUN, programs.write(programs.home / "app.py", program))
    assert told(done)["device_id"] == "0" and done.stderr == ""


def test_variable_as_0_1_0_set_it(programs):
    site = machine.REPO / "ortboot/_run/site"
    done = programs.command(programs.python, "app.py", PYTHONPATH=site, ORTBOOT_RUN="1,1")
    assert told(done)["device_id"] == "1"
