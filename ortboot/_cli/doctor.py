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
    parser.add_argument("model", nargs="?", help="also show where this model's nodes run")
    parser.add_argument(
        "--device", type=common.device, default=0, metavar="N", help="the GPU to check"
    )
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--fallback", choices=["cpu"], help="succeed if at least the CPU works")
    parser.add_argument("-v", "--verbose", action="store_true", help="show where it looked")
    parser.set_defaults(command=main)


def main(arguments: argparse.Namespace) -> int:
    from ortboot._api.diagnose import find, report_of  # slow, and `ortboot run` should be quick

    try_cpu = arguments.fallback == "cpu"
    findings = find(arguments.model, arguments.device, try_cpu=try_cpu, tick=_SignsOfLife().tick)
    report = report_of(findings)
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2), flush=True)
    else:
        print(text.render(report, arguments.verbose, _takes_colour(sys.stdout)), flush=True)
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
