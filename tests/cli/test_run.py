"""`ortboot run` with real processes, and the hook that it leaves in them."""

import importlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipapp
from pathlib import Path

import pytest
from support import machine
from support.inside import mapped
from support.process import told
from support.world import World

import ortboot

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
PROGRAMS = Path(__file__).with_name("programs")
RUN = ("run", "--override-cpu")


def write_executable(world, name, text):
    world.write(world.home / name, text).chmod(0o755)


def install_startup_files(world):
    for name in ("ortboot.pth", "ortboot.start", "_ortboot_startup.py"):
        shutil.copy(machine.REPO / "ortboot/_run" / name, world.site)


@pytest.fixture
def apps(working):
    """Return a working machine that has the programs, and app.py in several other forms."""
    shutil.copytree(PROGRAMS, working.home, dirs_exist_ok=True)
    app = (PROGRAMS / "app.py").read_text()
    working.write(working.home / "-dash.py", app)
    write_executable(working, "venv/bin/console-script", f"#!{working.python}\n{app}")
    write_executable(working, "no-shebang", "console-script\n")
    return working


@pytest.mark.parametrize("program", [["app_with_worker.py"], ["-m", "app_with_worker"]])
def test_program_and_its_workers_are_patched(apps, program):
    arguments = ["--device", "x y", "-m", "--", "-h"]
    assert told(apps.cli("run", "--device", "1", *program, *arguments)) == [arguments, "1", "1"]


def test_installed_pth_file_does_nothing_outside_ortboot_run(apps):
    install_startup_files(apps)
    assert told(apps.command(apps.python, "app_with_worker.py")) == [[], None, None]


@pytest.mark.parametrize("words", ["-- -dash.py", "start.sh", "./no-shebang"])
def test_script_or_command_is_patched(apps, words):
    done = apps.cli(*RUN, *words.split())
    assert told(done)["device_id"] == "0" and done.stderr == ""


def test_options_reach_the_session(apps):
    options = ["--option", "cudnn_conv_algo_search=default", "--option=gpu_mem_limit = 1KiB"]
    seen = told(apps.cli(*RUN, *options, "app.py"))
    assert (seen["cudnn_conv_algo_search"], seen["gpu_mem_limit"]) == ("DEFAULT", "1024")


def test_session_is_on_the_cpu_only_with_fallback(apps):
    assert apps.cli(*RUN, "app.py", FAKE_ORT="wrong").returncode == 1
    done = apps.cli(*RUN, "--fallback", "cpu", "app.py", FAKE_GPUS=0)
    assert told(done) is None and "FallbackWarning" in done.stderr


def serve_with_whatever_there_is():
    import onnxruntime

    providers = onnxruntime.get_available_providers()
    return onnxruntime.InferenceSession("model.onnx", providers=providers).get_providers()


def test_program_is_not_started_with_the_cpu_wheel(world):
    done = world.add_cpu_ort().add_driver().cli("run", world.script(serve_with_whatever_there_is))
    assert (done.returncode, done.stdout) == (1, "")
    assert "[ort-cpu-only]" in done.stderr and "`--fallback cpu`" in done.stderr


@pytest.mark.parametrize(
    "flags, variables, code",
    [
        ([], {"CUDA_VISIBLE_DEVICES": ""}, "no-device"),
        ([], {"FAKE_VERSION": 11080}, "driver-too-old"),
        ([], {"FAKE_DELAY_MS": 60000, "ORTBOOT_TIMEOUT": 0.5}, "crashed"),
        (["--device=2"], {}, "bad-device-id"),
    ],
)
def test_program_is_not_started_without_a_driver_and_a_gpu(working, flags, variables, code):
    done = working.cli("run", *flags, "echo", "started", **variables)
    assert (done.returncode, done.stdout) == (1, "") and f"[{code}]" in done.stderr


def test_check_leaves_no_driver_in_the_program_and_makes_no_context(working):
    program = told(working.cli("run", working.script(lambda: os.getpid())))
    callers = {pid for pid, _, _ in working.driver_calls()}
    assert callers and program not in callers and working.contexts() == []


def test_one_gpu_that_suits_is_enough_unless_another_is_named(working):
    old_and_new = {"FAKE_ARCH_0": 50}
    assert working.cli("run", "true", **old_and_new).returncode == 0
    assert "[gpu-unsupported]" in working.cli("run", "--device=0", "true", **old_and_new).stderr


def test_other_environment_is_judged_by_its_own_files(world, tmp_path_factory):
    other = World(tmp_path_factory.mktemp("other")).add_cpu_ort()
    command = ["run", other.python, world.script(serve_with_whatever_there_is)]
    assert "[driver-missing]" in world.cli(*command).stderr
    done = world.add_driver().cli(*command)
    assert (done.returncode, done.stdout) == (1, "") and "[ort-cpu-only]" in done.stderr
    command[1] = World(tmp_path_factory.mktemp("sound")).add_ort().add_wheels().python
    assert told(world.cli(*command))[0] == CUDA


@pytest.mark.parametrize("flag", ["--fallback=auto", "--device=cpu"])
def test_machine_with_no_gpu_can_be_left_in_peace(world, flag):
    def program():
        return serve_with_whatever_there_is(), [path for path in mapped() if "/nvidia/" in path]

    done = world.add_ort().add_wheels().cli("run", flag, world.script(program))
    assert told(done) == [[CPU], []] and done.stderr == ""


def test_verbose_shows_where_each_session_runs(working):
    def program():
        import onnxruntime

        onnxruntime.InferenceSession("model.onnx", providers=[CUDA, CPU])
        onnxruntime.InferenceSession("model.onnx", providers=[CPU])
        ortboot.create_session(Path("model.onnx").read_bytes())

    assert working.cli("run", "-v", "--device=1", working.script(program)).stderr.splitlines() == [
        f"ortboot: The model 'model.onnx' asked for {CUDA}, {CPU}, and runs on {CUDA} on GPU 1.",
        f"ortboot: The model 'model.onnx' asked for {CPU}, and runs on {CPU}.",
        f"ortboot: The model asked for {CUDA}, and runs on {CUDA} on GPU 1.",
    ]


def test_nested_run_keeps_the_outer_flags_that_it_does_not_name(apps):
    outer = [*RUN, "-v", "--device=1", "--option=use_tf32=0", "--option=cuda_mem_limit=1K"]
    inner = [apps.python, "-m", "ortboot", "run", "--option=gpu_mem_limit=2K"]
    done = apps.cli(*outer, *inner, "app.py")
    seen = told(done)
    assert (seen["device_id"], seen["use_tf32"], seen["gpu_mem_limit"]) == ("1", "0", "2048")
    assert done.stderr.count("ortboot: The model") == 1
    assert told(apps.cli(*outer, *inner, "--option=device_id=0", "app.py"))["device_id"] == "0"


def test_flags_fill_in_what_the_programs_own_calls_leave_out(working):
    def program():
        import onnxruntime

        sessions = [ortboot.create_session("model.onnx"), ortboot.create_session("model.onnx", 0)]
        ortboot.patch(provider_options={"use_tf32": True})
        sessions.append(onnxruntime.InferenceSession("model.onnx"))
        seen = [session.get_provider_options()[CUDA] for session in sessions]
        return [[each["device_id"], each["use_tf32"]] for each in seen]

    done = working.cli("run", "--device=1", "--option=use_tf32=no", working.script(program))
    assert told(done) == [["1", "0"], ["0", "0"], ["1", "1"]]


def test_command_of_another_environment_runs_by_its_path(working):
    other = working.home / "other"
    venv.create(other, symlinks=True)
    working.write(next(other.glob("lib/*/site-packages")) / "tool.py", "print('ok')")
    write_executable(working, "other/bin/tool", f"#!{other}/bin/python\nimport tool as _\n")
    assert working.cli("run", other / "bin/tool").stdout == "ok\n"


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
def test_program_that_cannot_be_run(working, name, status, message):
    write_executable(working, "orphan", "#!/no/such/shell\n")
    working.write(working.home / "closed.sh", "#!/bin/sh\n")
    done = working.cli("run", name)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr


def test_failed_import_is_explained(world):
    done = world.add_ort().cli("run", "--fallback=cpu", PROGRAMS / "app.py", FAKE_ORT="old-glibc")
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

    install_startup_files(apps)
    done = apps.cli(*RUN, *words)
    assert told(done)["device_id"] == "0" and done.stderr == ""


def test_start_file_names_the_function_that_the_pth_file_calls(world):
    """Python 3.15 does this much with the file. tests/wheels has the real one do it."""

    def program():
        text = Path(sysconfig.get_path("purelib"), "ortboot.start").read_text("utf-8")
        [entry] = [line for line in text.splitlines() if not line.startswith("#")]
        module, function = entry.split(":")
        start, before = getattr(importlib.import_module(module), function), list(sys.path)
        start()
        assert sys.path == before
        os.environ["ORTBOOT_RUN"] = "{}"
        start()
        return sys.path[0]

    install_startup_files(world)
    assert world.run(program) == str(world.site / "ortboot/_run/site")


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
