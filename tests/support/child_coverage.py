"""Under `coverage run`, measure the tests' child processes too. See coverage_recorder.py."""

import collections
import marshal
import os
import sys
from pathlib import Path

from . import machine

RECORDER = Path(__file__).with_name("coverage_recorder.py").read_text()
# The tracer is an extension module, so it loads only into the Python that it was built for.
HOOK = (
    'import os, sys; "COVERAGE_RECORDER" in os.environ'
    f" and sys.version_info[:2] == {sys.version_info[:2]}"
    ' and __import__("coverage_recorder")\n'
)
# The tracer packs an arc into one integer: two line numbers, and then the sign of each.
LINE_BITS = 28


def install_in(site):
    """Have each process of an environment record its coverage while a measurement is running."""
    (site / "coverage_recorder.py").write_text(RECORDER)
    (site / "coverage.pth").write_text(HOOK)


def start(data_folder):
    """Tell the environments that are made from now on to record into a folder."""
    folders = (machine.installed("coverage"), machine.REPO / "ortboot", data_folder)
    os.environ["COVERAGE_RECORDER"] = os.pathsep.join(map(str, folders))


def recorded_arcs(data_folder):
    """Return the arcs that the children took in each file, as pairs of line numbers."""
    packed = collections.defaultdict(set)
    for path in data_folder.glob("*.arcs"):
        for filename, arcs in marshal.loads(path.read_bytes()).items():
            packed[filename] |= arcs
    return {filename: [*map(_unpack, arcs)] for filename, arcs in packed.items()}


def _unpack(arc):
    mask = (1 << LINE_BITS) - 1
    first, second, signs = arc & mask, (arc >> LINE_BITS) & mask, arc >> (2 * LINE_BITS)
    return (-first if signs & 1 else first, -second if signs & 2 else second)
