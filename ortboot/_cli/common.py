"""What the subcommands share: exit statuses and kinds of argument."""

from __future__ import annotations

import argparse
import signal

SUCCESS = 0
PROBLEM = 1
WRONG_CALL = 2  # as argparse has it
INTERRUPTED = 128 + signal.SIGINT  # as shells have it


def device(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a GPU's number")
    return int(text)
