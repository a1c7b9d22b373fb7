"""ONNX Runtime's verbose log of a session's creation: where each node went, and why.

Only the log has the final graph with its copies, in every release and without running the model.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import IO, TYPE_CHECKING, Iterator, NamedTuple

from ortboot._data.releases import FIRST_TO_LOG_PLACEMENT_BY_SESSION
from ortboot._system import stderr
from ortboot._system.ort_install import release_of

if TYPE_CHECKING:
    from ortboot._session.protocols import Ort, SessionOptions

VERBOSE, WARNING = 0, 2  # severities
STDERR = 2
UNNAMED = "(all)"  # in place of the operator, where ONNX Runtime gives only the number of nodes

# From VerifyEachNodeIsAssignedToAnEp, in ONNX Runtime's session_state.cc.
PLACEMENT_LINE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\] (.*)")
ALL_NODES = re.compile(r"All nodes (?:have been )?placed on \[(\w+)\](?:.*nodes: (\d+))?")
HEADING = re.compile(r"(?:placed on|Provider:) \[(\w+)\](.*)")
NODE_IN_HEADING = re.compile(r"[\[ ](\w+) \((.*?)\),(?= )")  # before 1.13
NODE_ON_ITS_LINE = re.compile(r"^\s+(\S+) \((.*)\)")
# From the CUDA provider's GetCapability.
NO_KERNEL = re.compile(r"CUDA kernel not found in registries for Op type: (\S+) node name: (.*)")
REFUSED = re.compile(r"CUDA kernel not supported\..* Op type: (\S+) node name: (.*)")
BETTER_ON_THE_CPU = re.compile(
    r"Force fallback to CPU execution for node: (.*?)(?: because|$)", re.M
)


class Node(NamedTuple):
    operator: str
    name: str  # may be empty, and then is not unique


class Log:
    def __init__(self, text: str = "") -> None:
        self.text = text

    def placed(self) -> list[tuple[str, Node]]:
        """Each node with its provider. Empty if ONNX Runtime refused the model before that."""
        nodes, provider = [], ""
        for line in PLACEMENT_LINE.findall(self.text):
            all_nodes, heading = ALL_NODES.search(line), HEADING.search(line)
            if all_nodes:
                only_provider, count = all_nodes.groups(default="1")
                nodes += [(only_provider, Node(UNNAMED, ""))] * int(count)
            elif heading:
                provider, rest = heading.groups()
                nodes += [(provider, Node(*found)) for found in NODE_IN_HEADING.findall(rest)]
            elif provider:
                nodes += [(provider, Node(*found)) for found in NODE_ON_ITS_LINE.findall(line)]
        return nodes

    def without_a_kernel(self) -> list[Node]:
        return [Node(*found) for found in NO_KERNEL.findall(self.text)]

    def refused_by_their_kernel(self) -> list[Node]:
        return [Node(*found) for found in REFUSED.findall(self.text)]

    def names_of_shape_arithmetic(self) -> list[str]:
        return BETTER_ON_THE_CPU.findall(self.text)


@contextlib.contextmanager
def captured(ort: Ort, options: SessionOptions) -> Iterator[Log]:
    """Create a session with those options inside. The log is filled on the way out."""
    log, options.log_severity_level = Log(), VERBOSE
    with stderr.scratch_file() as file:
        try:
            with _stderr_into(file), _verbose_global_logger(ort):
                yield log
        finally:
            log.text = stderr.read_log(file)


@contextlib.contextmanager
def _stderr_into(file: IO[bytes]) -> Iterator[None]:
    """The log is written by native code, so the descriptor itself is redirected."""
    original = os.dup(STDERR)
    os.dup2(file.fileno(), STDERR)
    try:
        yield
    finally:
        os.dup2(original, STDERR)
        os.close(original)


@contextlib.contextmanager
def _verbose_global_logger(ort: Ort) -> Iterator[None]:
    """Only where it has the reasons, because the level that it had cannot be read."""
    if release_of(ort.__version__) >= FIRST_TO_LOG_PLACEMENT_BY_SESSION:
        yield
        return
    ort.set_default_logger_severity(VERBOSE)
    try:
        yield
    finally:
        ort.set_default_logger_severity(WARNING)
