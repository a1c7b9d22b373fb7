"""`ortboot run`. The program takes this process's place, so that all about it is its own."""

from __future__ import annotations

import argparse
import errno
import os
import signal
import subprocess
import sys

from ortboot._cli import common
from ortboot._errors import bad_option
from ortboot._explain import ExplainFailures
from ortboot._patch import parse_settings
from ortboot._run import hook as hook
from ortboot._run import program as programs
from ortboot._run.program import Program

HELP = "run a script, a module or any command with its sessions on the GPU"
CANNOT_BE_RUN, NOT_FOUND = 126, 127  # as shells have them


def set_up(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--device DEVICE] [--override-cpu] [--option NAME=VALUE]... [--fallback cpu]\n"
        "                   (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    )
    parser.add_argument(
        "--device", type=common.device, help=f"every session's GPU: N, {common.OTHER_NAMES}"
    )
    parser.add_argument("--override-cpu", action="store_true", help="also move CPU sessions")
    parser.add_argument(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a provider option that overrides the program's own; may be repeated",
    )
    # argparse takes the start of a flag for the whole, and programs may rely on this one.
    parser.add_argument("--o", dest="override_cpu", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--fallback", choices=["cpu"], help="use the CPU if the GPU fails")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT | COMMAND", help="with its arguments"
    )
    parser.set_defaults(command=main, fail=parser.error)


def main(arguments: argparse.Namespace) -> int:
    env = hook.environment(os.environ, _settings(arguments))
    words = arguments.words
    if arguments.module:  # argparse ends that list at a "--", which the program gets
        program = programs.of_this_python(["-m", *arguments.module, *words], env)
    else:
        words = words[1:] if words[:1] == ["--"] else words
        if not words:
            arguments.fail("give a script, a command, or -m and a module")
        program = programs.named_by(words, env)

    name = program.words[0]
    if not program.path:
        _say(f"{name!r} is no script and no command on PATH")
        return NOT_FOUND
    obstacle = programs.why_it_is_out_of_reach(program)
    if obstacle:
        _say(f"{name!r} may not be patched: {obstacle}")
    try:
        return _become(program)
    except OSError as cause:
        is_missing = cause.errno == errno.ENOENT
        _say(f"{name!r} cannot be run: {'no such interpreter' if is_missing else cause.strerror}")
        return NOT_FOUND if is_missing else CANNOT_BE_RUN


def _option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name.strip() or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _settings(arguments: argparse.Namespace) -> hook.Settings:
    """Checked here, so that a mistake does not wait for the program's first session."""
    options: dict[str, str] = {}
    with ExplainFailures():
        for name, value in arguments.option:
            if options.setdefault(name, value) != value:
                raise bad_option(f"{name} is given twice, as {options[name]} and as {value}.")
        parse_settings(arguments.device, provider_options=options)
    return hook.Settings(arguments.device, arguments.override_cpu, options, arguments.fallback)


def _become(program: Program) -> int:
    if sys.platform == "win32":
        # Windows has no exec. Ctrl-C reaches both processes, and is the program's to handle.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call([program.path, *program.words[1:]], env=program.env)

    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program.path, list(program.words), program.env)
    except OSError as cause:
        if cause.errno != errno.ENOEXEC or not programs.is_text(program.path):
            raise
    os.execve("/bin/sh", ["sh", program.path, *program.words[1:]], program.env)  # it has no #!


def _say(message: str) -> None:
    print(f"ortboot: {message}", file=sys.stderr, flush=True)
