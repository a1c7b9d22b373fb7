"""`ortboot env`."""

from __future__ import annotations

import argparse
import io
import os
import sys

from ortboot._cli import common
from ortboot._errors import SetVariable, printable
from ortboot._explain import ExplainFailures, errors_for
from ortboot._libraries import load
from ortboot._libraries.plan import LibraryRequest
from ortboot._libraries.search import Search
from ortboot._system import shell
from ortboot._system.host import path_entries

HELP = "print the library path, for programs that are not Python"


def set_up(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--export", action="store_true", help="print a command that sets it")
    parser.add_argument("--tensorrt", action="store_true", help="include TensorRT")
    parser.set_defaults(command=main)


def main(arguments: argparse.Namespace) -> int:
    with ExplainFailures():
        resolution = load.resolve(LibraryRequest(tensorrt=arguments.tensorrt))
    if resolution.problems:
        raise errors_for(resolution.problems, resolution.request)[0]
    host = resolution.host
    variable = "PATH" if host.system == "windows" else "LD_LIBRARY_PATH"

    # In search order, so that the loader makes the same choices.
    used = [os.path.dirname(file.path) for file in resolution.files]
    searched = [folder.path for folder in Search(host, resolution.ort, ()).folders()]
    entries = [path for path in searched if path in used] + used + path_entries(host.env, variable)
    value = os.pathsep.join(dict.fromkeys(entry for entry in entries if entry))

    if os.name != "nt" and isinstance(sys.stdout, io.TextIOWrapper):  # the names' own bytes
        sys.stdout.reconfigure(encoding=sys.getfilesystemencoding(), errors="surrogateescape")
    if arguments.export:
        print(
            shell.format_command(SetVariable(variable, value), shell.detect_shell(host)), flush=True
        )
    else:
        print(printable(value) if sys.stdout.isatty() else value, flush=True)
    return common.SUCCESS
