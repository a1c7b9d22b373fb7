"""What several subcommands share: exit statuses, flags and ways to print."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from typing import TYPE_CHECKING

from ortboot._errors import Failure
from ortboot._gpu import names
from ortboot._gpu.devices import DeviceChoice
from ortboot._gpu.target import DriverInfo, Gpu, this_python
from ortboot._libraries.plan import LibraryRequest
from ortboot._session.options import parse_device
from ortboot._system import loader

if TYPE_CHECKING:
    from ortboot._fix.verdict import Question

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
        "--driver", type=driver, metavar="VERSION", help="a driver to judge for, such as 535"
    )
    parser.add_argument("--tensorrt", action="store_true", help="require TensorRT too")


def read_target_flags(arguments: argparse.Namespace) -> Question:
    """Return the machine and the libraries that the flags of `add_target_flags` ask about."""
    from ortboot._fix.verdict import Question

    libraries = LibraryRequest(tensorrt=arguments.tensorrt)
    if not arguments.gpu and not arguments.driver:
        return Question(target=None, request=libraries)  # No target means this machine.
    gpus = [each._replace(id=number) for number, each in enumerate(arguments.gpu)]
    target = this_python(loader.this_host()).with_gpus(gpus)
    return Question(target._replace(driver=arguments.driver, is_described=True), libraries)


def device(text: str) -> DeviceChoice:
    """Parse the value of `--device`."""
    try:
        return parse_device(text)
    except Failure:
        message = f"{text!r} is not a GPU's number, {DEVICE_FORMS}"
        raise argparse.ArgumentTypeError(message) from None


def gpu(text: str) -> Gpu:
    """Parse the value of `--gpu`, which is a GPU's name or its compute capability."""
    arch = names.parse_arch(text)
    if arch:
        return Gpu(0, text.strip(), arch)
    similar = names.similar_names(text)
    hint = f" The nearest are {', '.join(similar)}." if similar else ""
    raise argparse.ArgumentTypeError(
        f"{text[: names.MAX_NAME_LENGTH]!r} is not a GPU that ortboot knows.{hint} "
        "Give one name, or a compute capability such as 8.6, to each --gpu."
    )


def driver(text: str) -> DriverInfo:
    """Parse the value of `--driver`, which is a version."""
    info = names.parse_driver(text)
    if info:
        return info
    raise argparse.ArgumentTypeError(
        f"{text[: names.MAX_NAME_LENGTH]!r} is not a driver's version, such as 535 or 535.104.05. "
        "nvidia-smi shows it as Driver Version."
    )
