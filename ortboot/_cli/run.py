"""`ortboot run`. The program gets a fresh interpreter, so that all about it is Python's own."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys

from ortboot._cli import common
from ortboot._hooks import run as hook

HELP = "run a Python program with its sessions on the GPU"


def set_up(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--device N] [--override-cpu] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "--device", type=common.device, metavar="N", help="put every session on this GPU"
    )
    parser.add_argument("--override-cpu", action="store_true", help="also move CPU sessions")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")
    parser.set_defaults(command=main, fail=parser.error)


def main(arguments: argparse.Namespace) -> int:
    if not arguments.module and not arguments.script:
        arguments.fail("give a script, or -m and a module")
    command = [sys.executable]
    if arguments.module:
        command += ["-m", *arguments.module]
    command += arguments.script  # argparse ends the first list at a "--", which the program gets
    env = hook.environment(os.environ, arguments.device, arguments.override_cpu)

    if sys.platform != "win32":
        os.execve(sys.executable, command, env)
    # Windows has no exec. Ctrl-C reaches both processes, and is the program's to handle.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command, env=env)
