"""`ortboot doctor`."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
from typing import TextIO

from ortboot._cli import common
from ortboot._doctor import text

HELP = "check the GPU, and print what to do if it fails"
FIRST_SIGNS_OF_LIFE, THEN_EVERY = (3, 10), 30  # seconds


def set_up(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="also show where its nodes run, and why")
    parser.add_argument(
        "--device", type=common.device, default=0, help=f"the GPU: N, {common.OTHER_NAMES}"
    )
    parser.add_argument("--json", action="store_true", help="print only JSON")
    demands = parser.add_mutually_exclusive_group()
    demands.add_argument("--fallback", choices=["cpu"], help="succeed if at least the CPU works")
    demands.add_argument(
        "--strict", action="store_true", help="fail if a costly node of the model is on the CPU"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show where it looked")
    parser.set_defaults(command=main, fail=parser.error)


def main(arguments: argparse.Namespace) -> int:
    from ortboot._doctor import diagnosis  # slow, and `ortboot run` should be quick

    if arguments.strict and arguments.model is None:
        arguments.fail("--strict needs a model")
    asked = diagnosis.parse_question(arguments.model, arguments.device)
    try_cpu = arguments.fallback == "cpu"
    findings = diagnosis.investigate(asked, try_cpu=try_cpu, on_wait=_SignsOfLife().tick)
    report = diagnosis.report_of(asked, findings)
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2), flush=True)
    else:
        print(text.render(report, arguments.verbose, _takes_colour(sys.stdout)), flush=True)
    if arguments.strict and report.costly_operators:
        return common.PROBLEM
    return common.SUCCESS if report.ok or findings.works_on_the_cpu else common.PROBLEM


class _SignsOfLife:
    def __init__(self) -> None:
        self._times = itertools.chain(FIRST_SIGNS_OF_LIFE, itertools.count(THEN_EVERY, THEN_EVERY))
        self._due = next(self._times)

    def tick(self, waited: float) -> None:
        if waited >= self._due:
            print(f"ortboot: still checking, after {waited:.0f} s", file=sys.stderr, flush=True)
            self._due = next(self._times)


def _takes_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    names_a_terminal = any(name in os.environ for name in ("WT_SESSION", "TERM", "TERM_PROGRAM"))
    if os.name == "nt" and not names_a_terminal:
        return False  # the old console, which shows the escapes
    return stream.isatty()
