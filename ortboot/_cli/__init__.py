"""The `ortboot` command, with one module for each subcommand."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Sequence

from ortboot._cli import check, common, doctor, env, fix, run, tune
from ortboot._errors import OrtbootError
from ortboot._version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a path may hold what the console cannot show
            stream.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except OrtbootError as error:
        print(error, file=sys.stderr)
        return common.WRONG_CALL if error.code == "bad-option" else common.PROBLEM
    except KeyboardInterrupt:
        return common.INTERRUPTED
    except BrokenPipeError:  # https://docs.python.org/3/library/signal.html#note-on-sigpipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return common.PROBLEM


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ortboot", description="Get ONNX Runtime onto the GPU.")
    parser.add_argument("--version", action="version", version=f"ortboot {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fix.set_up(commands.add_parser("fix", help=fix.HELP))
    check.set_up(commands.add_parser("check", help=check.HELP))
    doctor.set_up(commands.add_parser("doctor", help=doctor.HELP))
    tune.set_up(commands.add_parser("tune", help=tune.HELP))
    run.set_up(commands.add_parser("run", help=run.HELP))
    env.set_up(commands.add_parser("env", help=env.HELP))
    return parser
