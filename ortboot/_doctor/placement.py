"""Loading a model to see what inputs it takes, and which of its nodes run on the GPU.

The answer comes from ONNX Runtime's verbose log. Nothing else shows the final graph with its
copies in every release, and without running the model.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Iterable, Iterator, NamedTuple

from ortboot._data.providers import CONVOLUTIONS, COPY_TO_CPU, COPY_TO_GPU, CPU
from ortboot._data.releases import FIRST_TO_LOG_PLACEMENT_BY_SESSION
from ortboot._doctor.report import Copies, Placement
from ortboot._ort import construct, runtime
from ortboot._ort.placement import enable_record, recorded_nodes
from ortboot._system import child

if TYPE_CHECKING:
    from ortboot._ort.protocols import Session, SessionOptions
    from ortboot._ort.request import SessionRequest

VERBOSE, WARNING = 0, 2  # These are severities of ONNX Runtime's log.
STDERR = 2
# This stands for the operator where ONNX Runtime gives only the number of nodes.
UNNAMED_OPERATOR = "(all)"
UNNAMED_DIMENSION = "?"

# VerifyEachNodeIsAssignedToAnEp writes these lines, in ONNX Runtime's session_state.cc.
PLACEMENT_LINE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\] (.*)")
ALL_NODES = re.compile(r"All nodes (?:have been )?placed on \[(\w+)\](?:.*nodes: (\d+))?")
HEADING = re.compile(r"(?:placed on|Provider:) \[(\w+)\](.*)")
NODE_IN_HEADING = re.compile(r"[\[ ](\w+) \((.*?)\),(?= )")  # This is the form before 1.13.
NODE_ON_ITS_LINE = re.compile(r"^\s+(\S+) \((.*)\)")
# The CUDA provider's GetCapability writes these.
NO_KERNEL = re.compile(r"CUDA kernel not found in registries for Op type: (\S+) node name: (.*)")
REFUSED = re.compile(r"CUDA kernel not supported\..* Op type: (\S+) node name: (.*)")
BETTER_ON_THE_CPU = re.compile(
    r"Force fallback to CPU execution for node: (.*?)(?: because|$)", re.M
)


class Input(NamedTuple):
    """An input of a model.

    Attributes:
        type: Its type in ONNX's notation, such as "tensor(float)".
        shape: The size of each dimension, or its name if it is free. ONNX Runtime gives an empty
            shape both for a scalar and for an unknown rank.
        has_rank: Whether the model states its rank, or None if that is not known.
    """

    name: str
    type: str
    shape: tuple[int | str, ...]
    has_rank: bool | None = None

    @property
    def is_free(self) -> bool:
        """Whether the model leaves the size of a dimension to its caller."""
        return any(isinstance(size, str) for size in self.shape)

    def __str__(self) -> str:
        return f"{self.name} [{', '.join(map(str, self.shape))}]"


class Node(NamedTuple):
    """A node as the log shows it. Its name may be empty, and then is not unique."""

    operator: str
    name: str


class SessionLog:
    """What ONNX Runtime logged while it created a session."""

    def __init__(self, text: str = "") -> None:
        self.text = text

    def placed_nodes(self) -> list[tuple[str, Node]]:
        """Return (provider, node) pairs. There are none if the model was refused before that."""
        nodes, provider = [], ""
        for line in PLACEMENT_LINE.findall(self.text):
            all_nodes, heading = ALL_NODES.search(line), HEADING.search(line)
            if all_nodes:
                only_provider, count = all_nodes.groups(default="1")
                nodes += [(only_provider, Node(UNNAMED_OPERATOR, ""))] * int(count)
            elif heading:
                provider, rest = heading.groups()
                nodes += [(provider, Node(*found)) for found in NODE_IN_HEADING.findall(rest)]
            elif provider:
                nodes += [(provider, Node(*found)) for found in NODE_ON_ITS_LINE.findall(line)]
        return nodes

    def nodes_without_kernel(self) -> list[Node]:
        """Return the nodes for which CUDA has no kernel."""
        return [Node(*found) for found in NO_KERNEL.findall(self.text)]

    def refused_nodes(self) -> list[Node]:
        """Return the nodes for which CUDA has a kernel, but one that does not take them."""
        return [Node(*found) for found in REFUSED.findall(self.text)]

    def shape_arithmetic_names(self) -> set[str]:
        """Return the names of the nodes that are kept on the CPU because they compute shapes."""
        return set(BETTER_ON_THE_CPU.findall(self.text))


class LoadedModel(NamedTuple):
    """What a session showed of its model. `placed_nodes` holds (provider, node) pairs."""

    placed_nodes: list[tuple[str, Node]]
    log: SessionLog
    inputs: tuple[Input, ...]

    def nodes_on_cpu(self) -> list[Node]:
        return [node for provider, node in self.placed_nodes if provider == CPU]


def load(request: SessionRequest, *, fuse: bool = True) -> LoadedModel:
    """Create a session for the request's model, and return what it shows.

    With `fuse=False`, ONNX Runtime does not merge or add nodes after it has shared them out among
    the providers, so they still match the reasons in the log.
    """
    ort = runtime.imported()
    options = enable_record(None) or ort.SessionOptions()
    if not fuse:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with capture_log(options) as log:
        session = construct.session(request.model, options, request.providers)

    # When one provider takes every node, the log does not list the operators.
    placed = log.placed_nodes()
    are_unnamed = all(node.operator == UNNAMED_OPERATOR for _, node in placed)
    if are_unnamed:
        recorded = [(its, Node(operator, name)) for its, operator, name in recorded_nodes(session)]
        placed = recorded or placed  # The record of an .ort model is empty.
    return LoadedModel(placed, log, inputs_of(session))


def summarise(placed_nodes: Iterable[tuple[str, Node]]) -> Placement:
    """Count the nodes on the GPU and on the CPU by operator, and the copies apart from them."""
    gpu: Counter[str] = Counter()
    cpu: Counter[str] = Counter()
    for provider, node in placed_nodes:
        side = cpu if provider == CPU else gpu
        side[node.operator] += 1
    copies = Copies(to_cpu=gpu.pop(COPY_TO_CPU, 0), to_gpu=gpu.pop(COPY_TO_GPU, 0))
    return Placement(dict(gpu.most_common()), dict(cpu.most_common()), copies)


def has_gpu_convolutions(placement: Placement) -> bool | None:
    """Return whether a convolution runs on the GPU, or None if the operators are not known."""
    if UNNAMED_OPERATOR in placement.gpu:
        return None
    return not CONVOLUTIONS.isdisjoint(placement.gpu)


def inputs_of(session: Session) -> tuple[Input, ...]:
    """Return the inputs of a session's model."""
    return tuple(
        Input(each.name, each.type, tuple(map(_size_or_name, each.shape)))
        for each in session.get_inputs()
    )


@contextmanager
def capture_log(options: SessionOptions) -> Iterator[SessionLog]:
    """Capture the log of a session that the block creates with these options.

    The log gets its text when the block ends, even if that is by an exception.
    """
    options.log_severity_level = VERBOSE
    log = SessionLog()
    with child.scratch_file() as file:
        try:
            with _redirect_stderr(file), _verbose_global_logger():
                yield log
        finally:
            log.text = child.read_log(file)


def _size_or_name(size: int | str | None) -> int | str:
    """Return a dimension as it is, or "?" for any of the ways to leave it free without a name."""
    if size is None or size == "" or (isinstance(size, int) and size < 0):
        return UNNAMED_DIMENSION
    return size


@contextmanager
def _redirect_stderr(file: IO[bytes]) -> Iterator[None]:
    """Redirect the descriptor of stderr, because it is native code that writes the log."""
    original = os.dup(STDERR)
    os.dup2(file.fileno(), STDERR)
    try:
        yield
    finally:
        os.dup2(original, STDERR)
        os.close(original)


@contextmanager
def _verbose_global_logger() -> Iterator[None]:
    """Make the global logger verbose in those releases that give their reasons only to it.

    It is left alone in the others, because its level cannot be read, and so cannot be restored.
    """
    if runtime.release() >= FIRST_TO_LOG_PLACEMENT_BY_SESSION:
        yield
        return
    runtime.imported().set_default_logger_severity(VERBOSE)
    try:
        yield
    finally:
        runtime.imported().set_default_logger_severity(WARNING)
