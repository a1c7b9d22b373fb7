"""What the words after `ortboot run` mean: a script for this Python, or a command."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import site
import sys
import sysconfig
from typing import Mapping, NamedTuple, Sequence

from ortboot._system.host import read_text

PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz")
COMMAND_SUFFIXES = (".sh", ".bat", ".cmd", ".com", ".exe")
ELF, SHEBANG, LONGEST_SHEBANG = b"\x7fELF", b"#!", 512
PYTHON = re.compile(r"(python|pypy)[0-9.]*[a-z]?(\.exe)?", re.IGNORECASE)
SCRIPT_RUNNERS = ("uv", "pipx", "pdm", "poetry", "hatch")  # after #!, these too mean Python
LOSES_PYTHONPATH = re.compile(r"^[^#\n]*(PYTHONPATH=(?!.*\$\{?PYTHONPATH)|unset PYTHONPATH)", re.M)
CLEARS_VARIABLES = re.compile(r"env (-i?|--ignore-environment) |sudo ")
# https://docs.python.org/3/using/cmdline.html
FLAGS_WITH_A_VALUE, LAST_FLAGS = "WX", "cm"


class Program(NamedTuple):
    path: str  # "" if it was not found
    words: Sequence[str]
    env: Mapping[str, str]


def of_this_python(arguments: Sequence[str], env: Mapping[str, str]) -> Program:
    return Program(sys.executable, [sys.executable, *arguments], env)


def named_by(words: Sequence[str], env: Mapping[str, str]) -> Program:
    name = words[0]
    if _is_a_script(name):
        return of_this_python(["--", *words], env)
    with_ours = _with_this_environment_on_the_path(env)
    path = shutil.which(name, path=with_ours["PATH"])
    if not path and os.path.lexists(name):
        path = os.path.abspath(name)  # so that the system says why it cannot be run
    if not path and name.lower().endswith(PYTHON_SUFFIXES):
        return of_this_python(words, env)  # which says that it is not there
    return Program(path or "", words, with_ours)


def why_it_is_out_of_reach(program: Program) -> str:
    """What would keep its Python from importing our sitecustomize, as far as that shows; or ""."""
    flags = _pythons_flags(program)
    if "S" in flags:
        return "Python's -S turns off start-up hooks"
    if CLEARS_VARIABLES.match(" ".join([os.path.basename(program.path), *program.words[1:]])):
        return "it clears the environment; put `ortboot run` after it"
    if _has_our_pth_file():
        return ""
    remedy = "; install ortboot in this environment to reach it"
    if "I" in flags or "E" in flags:
        return f"Python's -I and -E ignore PYTHONPATH{remedy}"
    if PYTHON.fullmatch(os.path.basename(program.path)) or _is_a_script(program.path):
        return ""
    script = read_text(program.path) if is_text(program.path) else ""
    if LOSES_PYTHONPATH.search(f"{' '.join(program.words)}\n{script}"):
        return f"it replaces PYTHONPATH{remedy}"
    return ""


def is_text(path: str) -> bool:
    return os.path.isfile(path) and b"\0" not in _start_of(path)


def _is_a_script(name: str) -> bool:
    """Whatever Python can run is one, unless it is marked as something else."""
    if name == "-":  # standard input
        return True
    if os.path.isdir(name):
        return any(os.path.isfile(os.path.join(name, f"__main__{end}")) for end in PYTHON_SUFFIXES)
    if not os.path.exists(name) or name.lower().endswith(COMMAND_SUFFIXES):
        return False
    if name.lower().endswith(PYTHON_SUFFIXES):
        return True
    programs = [os.path.basename(word) for word in _interpreter_of(name)]
    if programs:
        return any(PYTHON.fullmatch(each) or each in SCRIPT_RUNNERS for each in programs)
    return not _start_of(name).startswith(ELF)


def _with_this_environment_on_the_path(env: Mapping[str, str]) -> dict[str, str]:
    """So that its commands are found though it has not been activated."""
    entries = os.get_exec_path(env)
    own = dict.fromkeys([sysconfig.get_path("scripts"), os.path.dirname(sys.executable)])
    absent = [folder for folder in own if folder not in entries]
    return {**env, "PATH": os.pathsep.join([*absent, *entries])}


def _start_of(path: str) -> bytes:
    if not os.path.isfile(path):  # to read a pipe would use it up
        return b""
    try:
        with open(path, "rb") as file:
            return file.readline(LONGEST_SHEBANG)
    except OSError:
        return b""


def _interpreter_of(path: str) -> list[str]:
    start = _start_of(path)
    words = start[len(SHEBANG) :].split() if start.startswith(SHEBANG) else []
    return [os.fsdecode(word) for word in words]


def _pythons_flags(program: Program) -> str:
    """Their letters, if the program is a Python or names one after #!."""
    words = [*_interpreter_of(program.path), program.path, *program.words[1:]]
    if os.path.basename(words[0]) == "env":
        words = list(itertools.dropwhile(lambda word: word[:1] == "-" or "=" in word, words[1:]))
    is_python = words and PYTHON.fullmatch(os.path.basename(words[0]))
    return _flags_in(words[1:]) if is_python else ""


def _flags_in(arguments: Sequence[str]) -> str:
    """The letters of Python's own flags, which end at the script, or at -c or -m."""
    letters, rest = "", iter(arguments)
    for word in rest:
        if not word.startswith("-") or word in ("-", "--"):
            break
        for place, letter in enumerate(word[1:], start=2):
            if letter in LAST_FLAGS:
                return letters
            if letter in FLAGS_WITH_A_VALUE:
                if place == len(word):
                    next(rest, None)
                break
            letters += letter
    return letters


def _has_our_pth_file() -> bool:
    return any(os.path.isfile(os.path.join(each, "ortboot.pth")) for each in site.getsitepackages())
