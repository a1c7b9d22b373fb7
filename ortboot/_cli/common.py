"""What the subcommands share: exit statuses and kinds of argument."""

from __future__ import annotations

import argparse
import signal

from ortboot._errors import Failure
from ortboot._gpu.devices import DeviceChoice
from ortboot._session.options import parse_device

SUCCESS = 0
PROBLEM = 1
WRONG_CALL = 2  # as argparse has it
INTERRUPTED = 128 + signal.SIGINT  # as shells have it

OTHER_NAMES = "cuda:N, its UUID or auto"


def device(text: str) -> DeviceChoice:
    try:
        return parse_device(text)
    except Failure:
        raise argparse.ArgumentTypeError(f"{text!r} is not a GPU's number, {OTHER_NAMES}") from None
