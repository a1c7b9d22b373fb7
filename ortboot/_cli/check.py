"""`ortboot check` judges the installed files, and loads nothing."""

from __future__ import annotations

import argparse

from ortboot._cli import common
from ortboot._explain import ExplainFailures

HELP = "judge the installed files, for this machine or another; needs no GPU"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to its parser."""
    common.add_target_flags(parser)
    common.add_json_flag(parser)
    parser.set_defaults(command=main)


def main(arguments: argparse.Namespace) -> int:
    """Print the problems of the installation, and fail if there are any."""
    from ortboot._fix import data, text
    from ortboot._fix.verdict import from_files

    with ExplainFailures():
        verdict = from_files(common.read_target_flags(arguments))
    passes = not verdict.problems

    if arguments.json:
        common.print_json(data.of_verdict(verdict, passes))
    else:
        conclusion = "passes" if passes else "would not run on the GPU"
        print(text.findings(verdict, with_commands=True))
        print(f"\nThe installation {conclusion}.", flush=True)
    return common.SUCCESS if passes else common.FAILURE
