"""What several subcommands share: exit statuses, flags and ways to print."""

from __future__ import annotations

import argparse
import json
import signal
import sys

from ortboot._errors import Failure, bad_option
from ortboot._gpu import names
from ortboot._gpu.devices import DeviceChoice
from ortboot._gpu.target import Driver, Gpu, Machine
from ortboot._ort.options import parse_device

SUCCESS = 0
FAILURE = 1
USAGE_ERROR = 2  # argparse exits with this too.
INTERRUPTED = 128 + signal.SIGINT  # A shell reports this for a command that Ctrl-C has ended.

# These are the ways to name a GPU, apart from its number.
DEVICE_FORMS = "cuda:N, its UUID or auto"


def print_json(data: object) -> None:
    """Print a command's result as JSON."""
    print(json.dumps(data, indent=2), flush=True)


def print_message(message: str) -> None:
    """Print a line for the user on stderr, where it stays apart from the command's result."""
    print(f"ortboot: {message}", file=sys.stderr, flush=True)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print only JSON")


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--device`, for a command that works on one GPU."""
    parser.add_argument("--device", type=device, default=0, help=f"the GPU: N, {DEVICE_FORMS}")


def add_target_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that tell `check` and `fix` what the installation has to suit."""
    parser.add_argument(
        "--gpu",
        type=gpu,
        action="append",
        default=[],
        help="a GPU to judge for, such as T4, 'RTX 4090' or 7.5; may be repeated",
    )
    parser.add_argument(
        "--driver",
        type=driver,
        action="append",
        default=[],
        metavar="VERSION",
        help="a driver to judge for, such as 535; give one for all GPUs, or one for each",
    )
    parser.add_argument("--tensorrt", action="store_true", help="require TensorRT too")


def read_machines(arguments: argparse.Namespace) -> tuple[Machine, ...]:
    """Pair each `--gpu` with its `--driver`, in order. A single one of either serves all."""
    if not arguments.gpu and not arguments.driver:
        return ()
    gpus, drivers = arguments.gpu or [None], arguments.driver or [None]
    if len(gpus) == 1 or len(drivers) == 1:
        return tuple((gpu, driver) for gpu in gpus for driver in drivers)
    if len(gpus) != len(drivers):
        summary = f"There are {len(gpus)} GPUs and {len(drivers)} drivers."
        raise bad_option(summary, "Give one --driver for all GPUs, or one for each --gpu.")
    return tuple(zip(gpus, drivers))


def device(text: str) -> DeviceChoice:
    """Parse the value of `--device`."""
    try:
        return parse_device(text)
    except Failure:
        message = f"{text!r} is not a GPU's number, {DEVICE_FORMS}"
        raise argparse.ArgumentTypeError(message) from None


def gpu(text: str) -> Gpu:
    """Parse the value of `--gpu`, which is a GPU's name or its compute capability."""
    try:
        return names.read_gpu(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def driver(text: str) -> Driver:
    """Parse the value of `--driver`, which is a version."""
    try:
        return names.read_driver(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
