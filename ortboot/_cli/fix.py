"""`ortboot fix` shows a plan for the installation, asks, and applies it."""

from __future__ import annotations

import argparse
import os
import re
import sys

from ortboot._advice.explain import ExplainFailures
from ortboot._cli import common

HELP = "install the ONNX Runtime and the libraries that suit this machine or another"

# The keys are the ways in which a fix can end.
EXIT_STATUSES = {
    "works": common.SUCCESS,
    "planned": common.SUCCESS,
    "failed": common.FAILURE,
    "declined": common.FAILURE,
    "unasked": common.USAGE_ERROR,
    "interrupted": common.INTERRUPTED,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to its parser."""
    common.add_target_flags(parser)
    common.add_json_flag(parser)
    where = parser.add_mutually_exclusive_group()
    for flag, what in (("--extra", "an extra"), ("--group", "a dependency group")):
        text = f"{what} of the project, into which the GPU build goes"
        where.add_argument(flag, type=_name, metavar="NAME", help=text)
    parser.add_argument(
        "-r",
        "--requirement",
        type=_existing_file,
        action="append",
        default=[],
        metavar="FILE",
        help="with pip, a requirement file to edit in place of requirements.txt; may be repeated",
    )
    parser.add_argument(
        "--upgrade", action="store_true", help="move to the newest stack that resolves"
    )
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and change nothing")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.set_defaults(command=main)


def main(arguments: argparse.Namespace) -> int:
    """Fix the installation, or only show the plan in a dry run."""
    from ortboot._fix import command, report
    from ortboot._fix.plan import Options

    # With --json, stdout must hold nothing else, so the plan and the progress go to stderr.
    screen = sys.stderr if arguments.json else sys.stdout
    confirm = (lambda: True) if arguments.yes else _ask_to_apply
    with ExplainFailures():
        options = Options(
            machines=common.read_machines(arguments),
            tensorrt=arguments.tensorrt,
            upgrade=arguments.upgrade,
            extra=arguments.extra or "",
            group=arguments.group or "",
            requirement_files=tuple(dict.fromkeys(arguments.requirement)),
        )
        result = command.run(options, None if arguments.dry_run else confirm, screen)

    print(f"\n{result.message}", file=screen, flush=True)
    if arguments.json:
        found = report.verdict_json(result.verdict, ok=result.ending == "works")
        planned = report.plan_json(result.plan, result.done)
        common.print_json({**found, "message": result.message, **planned})
    return EXIT_STATUSES[result.ending]


def _name(text: str) -> str:
    """Parse the name of an extra or a group."""
    if not re.fullmatch(r"[a-z0-9]([\w.-]*[a-z0-9])?", text, re.ASCII | re.IGNORECASE):
        raise argparse.ArgumentTypeError(f"{text[:100]!r} is not a name, such as gpu.")
    return text


def _existing_file(text: str) -> str:
    """Parse the value of `-r`, and return an absolute path."""
    if not os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file.")
    return os.path.abspath(text)


def _ask_to_apply() -> bool | None:
    """Return whether the user accepts the plan, or None if there is no terminal to ask on."""
    if sys.stdin is None or not sys.stdin.isatty():
        return None
    print("\nApply this plan? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
