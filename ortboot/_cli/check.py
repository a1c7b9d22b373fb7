"""`ortboot check`."""

from __future__ import annotations

import argparse
import json

from ortboot._cli import common, target
from ortboot._explain import ExplainFailures

HELP = "judge the installed files, for this machine or another; needs no GPU"


def set_up(parser: argparse.ArgumentParser) -> None:
    target.add_flags(parser)
    parser.set_defaults(command=main)


def main(arguments: argparse.Namespace) -> int:
    from ortboot._fix import data, text, verdict  # slow, and `ortboot run` should be quick

    with ExplainFailures():
        found = verdict.from_files(target.question(arguments))
    ok = not found.problems
    if arguments.json:
        print(json.dumps(data.of_verdict(found, ok), indent=2), flush=True)
    else:
        conclusion = "passes" if ok else "would not run on the GPU"
        print(text.findings(found, with_commands=True))
        print(f"\nThe installation {conclusion}.", flush=True)
    return common.SUCCESS if ok else common.PROBLEM
