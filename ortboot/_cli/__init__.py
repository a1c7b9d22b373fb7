"""The `ortboot` command. Each subcommand has a module, which reads its arguments and prints.

Every call imports all of these modules, and `ortboot run` has to start quickly. So the doctor,
`_fix` and `_tune`, which are slow to import, are imported only in the functions that use them.
"""

from __future__ import annotations

import argparse
import os
import sys
from typing import Sequence

from ortboot._cli import check, common, doctor, env, fix, run, tune
from ortboot._errors import OrtbootError
from ortboot._version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return its exit status."""
    # A path may hold characters that the console cannot show.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")

    arguments = _build_parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except OrtbootError as error:
        print(error, file=sys.stderr)
        return common.USAGE_ERROR if error.code == "bad-option" else common.FAILURE
    except KeyboardInterrupt:
        return common.INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout at exit, which would raise again:
        # https://docs.python.org/3/library/signal.html#note-on-sigpipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return common.FAILURE


def _build_parser() -> argparse.ArgumentParser:
    """Return the parser. It puts the chosen subcommand's `main` in the attribute `command`."""
    parser = argparse.ArgumentParser(prog="ortboot", description="Get ONNX Runtime onto the GPU.")
    parser.add_argument("--version", action="version", version=f"ortboot {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    fix.add_arguments(commands.add_parser("fix", help=fix.HELP))
    check.add_arguments(commands.add_parser("check", help=check.HELP))
    doctor.add_arguments(commands.add_parser("doctor", help=doctor.HELP))
    tune.add_arguments(commands.add_parser("tune", help=tune.HELP))
    run.add_arguments(commands.add_parser("run", help=run.HELP))
    env.add_arguments(commands.add_parser("env", help=env.HELP))
    return parser
