"""`ortboot env` prints the library path that a program needs if it cannot call `preload`."""

from __future__ import annotations

import argparse
import io
import os
import sys

from ortboot._advice.explain import ExplainFailures, errors_for
from ortboot._cli import common
from ortboot._errors import SetVariable, printable
from ortboot._libraries import load
from ortboot._libraries.plan import LibraryRequest, Resolution
from ortboot._libraries.search import Search
from ortboot._system import shell
from ortboot._system.host import path_entries

HELP = "print the library path, for programs that are not Python"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to its parser."""
    parser.add_argument("--export", action="store_true", help="print a command that sets it")
    parser.add_argument("--tensorrt", action="store_true", help="include TensorRT")
    parser.set_defaults(command=main)


def main(arguments: argparse.Namespace) -> int:
    """Print the libraries' folders, followed by what the variable already holds."""
    with ExplainFailures():
        resolution = load.resolve(LibraryRequest(tensorrt=arguments.tensorrt))
    if resolution.problems:
        raise errors_for(resolution.problems, resolution.request)[0]

    host = resolution.host
    variable = "PATH" if host.system == "windows" else "LD_LIBRARY_PATH"
    folders = [*_folders_in_search_order(resolution), *path_entries(host.env, variable)]
    value = os.pathsep.join(dict.fromkeys(folder for folder in folders if folder))

    # A shell has to get the very bytes of each name, whatever encoding stdout was given.
    if os.name != "nt" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=sys.getfilesystemencoding(), errors="surrogateescape")
    if arguments.export:
        command = shell.format_command(SetVariable(variable, value), shell.detect_shell(host))
        print(command, flush=True)
    else:
        print(printable(value) if sys.stdout.isatty() else value, flush=True)
    return common.SUCCESS


def _folders_in_search_order(resolution: Resolution) -> list[str]:
    """Return the folders of the chosen libraries, in the order in which ortboot searches them.

    Where two of them hold a library of the same name, the system's loader then takes the copy that
    ortboot chose. A folder that the search does not list comes last.
    """
    used = [os.path.dirname(file.path) for file in resolution.files]
    search = Search(resolution.host, resolution.ort, search_paths=())
    in_order = [folder.path for folder in search.folders() if folder.path in used]
    return list(dict.fromkeys([*in_order, *used]))
