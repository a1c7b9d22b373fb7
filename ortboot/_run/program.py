"""Finding the program that `ortboot run` is given, and starting it."""

from __future__ import annotations

import errno
import getopt
import itertools
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
from typing import Mapping, NamedTuple, Sequence

from ortboot._system.host import read_text

PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz")
COMMAND_SUFFIXES = (".sh", ".bat", ".cmd", ".com", ".exe")
ELF_MAGIC = b"\x7fELF"
SHEBANG = b"#!"
MAX_SHEBANG_BYTES = 512

PYTHON_NAME = re.compile(r"(python|pypy)[0-9.]*[a-z]?(\.exe)?", re.IGNORECASE)
# A file whose #! line names one of these tools is a Python script too.
SCRIPT_RUNNERS = ("uv", "pipx", "pdm", "poetry", "hatch")
# These are Python's own flags, as getopt takes them: https://docs.python.org/3/using/cmdline.html
PYTHON_SHORT_FLAGS = "bBc:dEhiIm:OPqRsStuvVW:xX:"
PYTHON_LONG_FLAGS = ["check-hash-based-pycs="]

# This matches a line of shell that unsets PYTHONPATH, or sets it without keeping its old value.
LOSES_PYTHONPATH = re.compile(r"^[^#\n]*(PYTHONPATH=(?!.*\$\{?PYTHONPATH)|unset PYTHONPATH)", re.M)
CLEARS_ENVIRONMENT = re.compile(r"env (-i?|--ignore-environment) |sudo ")


class Program(NamedTuple):
    """A program to start.

    Attributes:
        path: The file to execute, or "" if none was found.
        argv: Its name, followed by its arguments.
        env: Its environment variables.
    """

    path: str
    argv: Sequence[str]
    env: Mapping[str, str]


def this_python(arguments: Sequence[str], env: Mapping[str, str]) -> Program:
    """Return the program that is this Python with these arguments."""
    return Program(sys.executable, [sys.executable, *arguments], env)


def find_program(words: Sequence[str], env: Mapping[str, str]) -> Program:
    """Return the program that a command line names: a script for this Python, or a command."""
    name = words[0]
    if _is_python_script(name):
        return this_python(["--", *words], env)

    command_env = {**env, "PATH": _path_with_own_scripts(env)}
    path = shutil.which(name, path=command_env["PATH"])
    if path:
        return Program(path, words, command_env)
    if os.path.lexists(name):  # If this file cannot be executed, the system will say why.
        return Program(os.path.abspath(name), words, command_env)
    if name.lower().endswith(PYTHON_SUFFIXES):  # Python will say that the script is missing.
        return this_python(words, env)
    return Program("", words, command_env)


def start(program: Program) -> int:
    """Replace this process with a program, so that its signals and its exit status are its own.

    Windows cannot do that. There the program is a child, and this returns its exit status.

    Raises:
        OSError: The system cannot execute the program.
    """
    if sys.platform == "win32":
        # Ctrl-C reaches both processes, and it is for the program to handle.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call([program.path, *program.argv[1:]], env=program.env)

    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program.path, list(program.argv), program.env)
    except OSError as error:
        if error.errno != errno.ENOEXEC or not _is_text_file(program.path):
            raise
    # As in a shell, an executable text file with no #! line is taken for a shell script.
    os.execve("/bin/sh", ["sh", program.path, *program.argv[1:]], program.env)


def why_not_patched(program: Program) -> str | None:
    """Return what will keep the hook from reaching a program's Python, if the command shows that.

    What the program does later to the variables of its children cannot be seen from here.
    """
    name = os.path.basename(program.path)
    flags = _python_flags(program)
    if "-S" in flags:
        return "Python's -S turns off start-up hooks"
    if CLEARS_ENVIRONMENT.match(" ".join([name, *program.argv[1:]])):
        return "it clears the environment; put `ortboot run` after it"

    # The other obstacles concern only PYTHONPATH, which ortboot.pth does not need.
    if _is_pth_file_installed():
        return None
    remedy = "install ortboot in this environment to reach it"
    if "-I" in flags or "-E" in flags:
        return f"Python's -I and -E ignore PYTHONPATH; {remedy}"
    if PYTHON_NAME.fullmatch(name) or _is_python_script(program.path):
        return None
    script = read_text(program.path) if _is_text_file(program.path) else ""
    if LOSES_PYTHONPATH.search(f"{' '.join(program.argv)}\n{script}"):
        return f"it replaces PYTHONPATH; {remedy}"
    return None


def _is_python_script(name: str) -> bool:
    """Return whether Python can run a file or a folder, and nothing marks it as something else."""
    if name == "-":  # Python then reads the script from stdin.
        return True
    if os.path.isdir(name):
        return any(os.path.isfile(os.path.join(name, f"__main__{end}")) for end in PYTHON_SUFFIXES)
    if not os.path.exists(name) or name.lower().endswith(COMMAND_SUFFIXES):
        return False
    if name.lower().endswith(PYTHON_SUFFIXES):
        return True
    interpreter = [os.path.basename(word) for word in _shebang_words(name)]
    if interpreter:
        return any(PYTHON_NAME.fullmatch(word) or word in SCRIPT_RUNNERS for word in interpreter)
    return not _first_line(name).startswith(ELF_MAGIC)


def _path_with_own_scripts(env: Mapping[str, str]) -> str:
    """Return a PATH that has this environment's commands, even if it has not been activated."""
    entries = os.get_exec_path(env)
    own = dict.fromkeys([sysconfig.get_path("scripts"), os.path.dirname(sys.executable)])
    missing = [folder for folder in own if folder not in entries]
    return os.pathsep.join([*missing, *entries])


def _python_flags(program: Program) -> set[str]:
    """Return Python's own flags, if the program is a Python or its #! line names one."""
    words = [*_shebang_words(program.path), program.path, *program.argv[1:]]
    if os.path.basename(words[0]) == "env":  # Its command comes after its flags and variables.
        words = list(itertools.dropwhile(lambda word: word[:1] == "-" or "=" in word, words[1:]))
    if not words or not PYTHON_NAME.fullmatch(os.path.basename(words[0])):
        return set()

    # Python stops reading flags at -c or -m, whereas getopt goes on and may refuse those of the
    # module. So it is given one more word at a time.
    flags: list[str] = []
    for end in range(2, len(words) + 1):
        try:
            options, rest = getopt.getopt(words[1:end], PYTHON_SHORT_FLAGS, PYTHON_LONG_FLAGS)
        except getopt.GetoptError:  # The last flag still lacks its value, or is unknown.
            continue
        flags = [flag for flag, _ in options]
        if rest or "-c" in flags or "-m" in flags:
            break
    return set(flags)


def _is_pth_file_installed() -> bool:
    folders = site.getsitepackages()
    return any(os.path.isfile(os.path.join(folder, "ortboot.pth")) for folder in folders)


def _is_text_file(path: str) -> bool:
    return os.path.isfile(path) and b"\0" not in _first_line(path)


def _shebang_words(path: str) -> list[str]:
    """Return the interpreter and its arguments from a file's #! line, if it has one."""
    line = _first_line(path)
    if not line.startswith(SHEBANG):
        return []
    return [os.fsdecode(word) for word in line[len(SHEBANG) :].split()]


def _first_line(path: str) -> bytes:
    """Return the start of a file's first line, or nothing if it cannot be read."""
    if not os.path.isfile(path):  # Reading from a pipe would take the data away from the program.
        return b""
    try:
        with open(path, "rb") as file:
            return file.readline(MAX_SHEBANG_BYTES)
    except OSError:
        return b""
