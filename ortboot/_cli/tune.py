"""`ortboot tune`."""

from __future__ import annotations

import argparse
import json
import re
import sys

from ortboot._cli import common

HELP = "time a model on the CPU and the GPU, and print the fastest call"
SEPARATOR = re.compile(r"\s*[,x\N{MULTIPLICATION SIGN}]\s*|\s+", re.IGNORECASE)
SIZE = re.compile(r"0*[1-9][0-9]{0,17}")


def set_up(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model's file")
    parser.add_argument(
        "--shape",
        type=shape,
        action="append",
        default=[],
        metavar="[NAME=]1,3,48,160",
        help="the shape of an input that has free dimensions; repeat it if the shape changes",
    )
    parser.add_argument(
        "--inputs",
        action="append",
        default=[],
        metavar="FILE.npz",
        help="real inputs, from numpy.savez; may be repeated",
    )
    parser.add_argument(
        "--device", type=common.device, default=0, help=f"the GPU: N, {common.OTHER_NAMES}"
    )
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.set_defaults(command=main)


def shape(text: str) -> tuple[str, tuple[int, ...]]:
    """Also as Python prints it, or with x between the sizes."""
    name, _, rest = text.rpartition("=")
    sizes = SEPARATOR.split(rest.strip().strip("[]()").strip().rstrip(","))
    if not all(map(SIZE.fullmatch, sizes)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape, such as 1,3,48,160 or x=1,128")
    return name.strip(), tuple(map(int, sizes))


def main(arguments: argparse.Namespace) -> int:
    from ortboot._tune import course, data, text  # slow, and `ortboot run` should be quick
    from ortboot._tune.inputs import GivenShape

    shapes = [GivenShape(*each) for each in arguments.shape]
    task = course.Task(arguments.model, arguments.device, shapes, arguments.inputs)
    tuning = course.tune(task, _tell)
    if arguments.json:
        print(json.dumps(data.of_tuning(tuning), indent=2), flush=True)
    else:
        print(text.render(tuning), flush=True)
    return common.PROBLEM if tuning.problems else common.SUCCESS


def _tell(progress: str) -> None:
    print(f"ortboot: {progress}", file=sys.stderr, flush=True)
