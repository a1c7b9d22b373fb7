"""`ortboot fix` shows a plan for the installation, asks, and applies it."""

from __future__ import annotations

import argparse
import sys

from ortboot._cli import common
from ortboot._explain import ExplainFailures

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
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and change nothing")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.set_defaults(command=main)


def main(arguments: argparse.Namespace) -> int:
    """Fix the installation, or only show the plan in a dry run."""
    from ortboot._fix import command

    # With --json, stdout must hold nothing else, so the plan and the progress go to stderr.
    screen = sys.stderr if arguments.json else sys.stdout
    confirm = (lambda: True) if arguments.yes else _ask_to_apply
    with ExplainFailures():
        question = common.read_target_flags(arguments)
        result = command.run(question, None if arguments.dry_run else confirm, screen)

    if arguments.json:
        common.print_json(result.to_dict())
    return EXIT_STATUSES[result.ending]


def _ask_to_apply() -> bool | None:
    """Return whether the user accepts the plan, or None if there is no terminal to ask on."""
    if sys.stdin is None or not sys.stdin.isatty():
        return None
    print("\nApply this plan? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
