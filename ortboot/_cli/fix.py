"""`ortboot fix`."""

from __future__ import annotations

import argparse
import json
import sys

from ortboot._cli import common, target
from ortboot._explain import ExplainFailures

HELP = "install the ONNX Runtime and the libraries that suit this machine or another"
STATUSES = {
    "works": common.SUCCESS,
    "planned": common.SUCCESS,
    "failed": common.PROBLEM,
    "declined": common.PROBLEM,
    "unasked": common.WRONG_CALL,
    "interrupted": common.INTERRUPTED,
}


def set_up(parser: argparse.ArgumentParser) -> None:
    target.add_flags(parser)
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and change nothing")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.set_defaults(command=main)


def main(arguments: argparse.Namespace) -> int:
    from ortboot._fix import command as course  # slow, and `ortboot run` should be quick

    # With --json, what is meant for a person goes beside it.
    screen = sys.stderr if arguments.json else sys.stdout
    consent = (lambda: True) if arguments.yes else _ask
    with ExplainFailures():
        question = target.question(arguments)
        result = course.run(question, None if arguments.dry_run else consent, screen)
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=2), flush=True)
    return STATUSES[result.ending]


def _ask() -> bool | None:
    """None if there is no one to ask."""
    if sys.stdin is None or not sys.stdin.isatty():
        return None
    print("\nApply this plan? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
