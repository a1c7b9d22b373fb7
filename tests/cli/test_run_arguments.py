"""How `ortboot run` reads its command line. These tests start no program."""

import os
import site
import sys
import zipapp

import pytest

from ortboot import _cli
from ortboot._run.program import is_of_another_environment

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs #! lines and executable files")

FILES = {
    "app.py": "",
    "no-shebang": "",
    "folder/__main__.py": "",
    "stale.py": "#!/usr/bin/python2\n",
    "any-python": "#!/usr/bin/env python3\n",
    "other/pyvenv.cfg": "",
    "other/bin/python": "\x7fELF\0",
    "other/bin/long-shebang": "#!/bin/sh\n",
    "served.py": "#!{folder}/other/bin/python\n",
    "console-script/__main__.py": "",  # Such a folder must not hide the command of its name.
    "isolated": "",  # Nor must a file.
    "start.sh": "#!/bin/sh\n",
    "bin/python": "\x7fELF\0",
    "bin/env": "\x7fELF\0",
    "bin/sudo": "\x7fELF\0",
    "bin/console-script": f"#!{sys.executable}\n",
    "bin/isolated": f"#!{sys.executable} -sE\n",
}


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Return a list that gets each program which would have been started, among FILES."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(folder=tmp_path))
        (tmp_path / name).chmod(0o755)
    zipapp.create_archive(tmp_path / "folder", tmp_path / "app.pyz")
    (tmp_path / "not-executable").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(site, "getsitepackages", list)  # So no ortboot.pth is installed.

    programs = []
    monkeypatch.setattr(_cli.run, "_require_gpu", lambda program, flags: None)
    monkeypatch.setattr(_cli.run, "start", lambda program: programs.append(program) or 0)
    return programs


def run(words):
    """Return the exit status of `ortboot run` with these words."""
    try:
        return _cli.main(["run", *words.split()])
    except SystemExit as exit:
        return exit.code


@pytest.mark.parametrize(
    "words", ["app.py", "not-executable", "folder", "app.pyz", "./stale.py", "-- app.py"]
)
def test_script_is_run_by_this_python(started, capsys, words):
    assert run(words) == 0 and capsys.readouterr().err == ""
    [program] = started
    assert program.path == sys.executable
    assert program.argv == [sys.executable, "--", words.split()[-1]]


@pytest.mark.parametrize(
    "name, path",
    [
        ("console-script", "bin/console-script"),
        ("./start.sh", "start.sh"),
        ("./no-shebang", "no-shebang"),
        ("./any-python", "any-python"),
        ("served.py", "served.py"),
    ],
)
def test_command_is_run_by_the_system(started, capsys, name, path):
    assert run(f"{name} argument") == 0 and capsys.readouterr().err == ""
    [program] = started
    assert os.path.samefile(program.path, path) and program.argv == [name, "argument"]


def test_commands_of_other_environments_are_known(started):
    own = ["app.py", "-m app", "console-script", "./start.sh", "./any-python", sys.executable]
    others = ["other/bin/python", "other/bin/long-shebang", "served.py", "bin/python"]
    for words in (*own, *others):
        assert run(words) == 0
    verdicts = [is_of_another_environment(program) for program in started]
    assert verdicts == [False] * len(own) + [True] * len(others)


@pytest.mark.parametrize("program", ["app.py", "-m app"])
def test_programs_own_flags_are_passed_on(started, program):
    flags = ["--o", "--o=1", "--dev", "--fallback", "--help"]
    assert run(f"{program} {' '.join(flags)}") == 0
    assert started[0].argv[-len(flags) :] == flags


@pytest.mark.parametrize(
    "words, status, message",
    [
        ("--option use_tf32 app.py", 2, "not NAME=VALUE"),
        ("--option use_tf33=1 app.py", 2, "Did you mean 'use_tf32'"),
        ("--option use_tf32=1 --option use_tf32=0 app.py", 2, "given twice"),
        ("--device 1 --option device_id=0 app.py", 2, "both 0 and 1"),
        ("--o app.py", 2, "unrecognized arguments: --o"),
        ("--", 2, "give a script"),
        ("no-such-command\x1b", 127, "'no-such-command\\x1b' is no script and no command"),
        ("./absent", 127, "is no script"),
    ],
)
def test_wrong_call_starts_nothing(started, capsys, words, status, message):
    assert run(words) == status and not started
    output = capsys.readouterr()
    assert output.out == "" and message in output.err


@pytest.mark.parametrize(
    "words, reason",
    [
        ("python -Sc pass", "-S turns off"),
        ("python -S -mpytest --lf -k name", "-S turns off"),
        ("python -W ignore -Xdev --check-hash-based-pycs never -S app.py", "-S turns off"),
        ("python -uE app.py", "-I and -E ignore"),
        ("env A=1 python -I app.py", "-I and -E ignore"),
        ("isolated --its-own-flag", "-I and -E ignore"),
        ("env PYTHONPATH=/app python app.py", "replaces PYTHONPATH"),
        ("env -i python app.py", "clears the environment"),
        ("sudo python app.py", "clears the environment"),
    ],
)
def test_command_that_the_hook_cannot_reach_is_named_and_started(started, capsys, words, reason):
    assert run(words) == 0 and started
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"ortboot: {words.split()[0]!r} may not be patched") and reason in line


@pytest.mark.parametrize(
    "words",
    [
        "env A=1 python -u -W ignore app.py -I",
        "python -m app -S",
        "python -mSIE -S",
        "python -c pass -E",
        "python -WIgnore -- -S",
        "python --version",
    ],
)
def test_letters_that_are_not_pythons_own_flags_give_no_warning(started, capsys, words):
    assert run(words) == 0 and started and capsys.readouterr().err == ""
