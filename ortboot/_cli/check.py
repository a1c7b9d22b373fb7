"""`ortboot check` judges the installed files, and loads nothing."""

from __future__ import annotations

import argparse

from ortboot._advice.explain import ExplainFailures
from ortboot._cli import common

HELP = "judge the installed files, for this machine or another; needs no GPU"
WILL_NOT_LAST = "A later install could undo this. `ortboot fix` shows what would make it last."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to its parser."""
    common.add_target_flags(parser)
    common.add_json_flag(parser)
    parser.set_defaults(command=main)


def main(arguments: argparse.Namespace) -> int:
    """Print the problems of the installation, and fail if there are any."""
    from ortboot._fix import command, report
    from ortboot._fix.plan import Options
    from ortboot._fix.verdict import from_files

    with ExplainFailures():
        verdict = from_files(Options(common.read_machines(arguments), arguments.tensorrt))
        passes = not verdict.problems
        job = verdict.job._replace(options=Options())  # Only `fix` records the flags.
        if passes and job.stacks and not command.is_settled(job):
            verdict = verdict._replace(notes=(*verdict.notes, WILL_NOT_LAST))

    if arguments.json:
        common.print_json(report.verdict_json(verdict, passes))
    else:
        conclusion = "passes" if passes else "would not run on the GPU"
        print(report.findings(verdict))
        print(f"\nThe installation {conclusion}.", flush=True)
    return common.SUCCESS if passes else common.FAILURE
