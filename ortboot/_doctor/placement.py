"""Which of a model's nodes run on the GPU, which on the CPU, and the copies between them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Iterable, Mapping, NamedTuple

from ortboot._data.providers import CONVOLUTIONS, CPU
from ortboot._doctor import session_log, signature
from ortboot._doctor.session_log import UNNAMED, Log, Node
from ortboot._session import construct, slow_model

if TYPE_CHECKING:
    from ortboot._session.protocols import Ort
    from ortboot._session.request import SessionRequest

COPY_TO_CPU, COPY_TO_GPU = "MemcpyToHost", "MemcpyFromHost"
INSERTED = "Inserted"  # starts the name of a Cast around a node that the CPU lacks in float16


@dataclass(frozen=True)
class Copies:
    to_cpu: int
    to_gpu: int


@dataclass(frozen=True)
class Placement:
    gpu: Mapping[str, int]  # the number of nodes by operator, most first
    cpu: Mapping[str, int]
    copies: Copies


class Loaded(NamedTuple):
    placed: list[tuple[str, Node]]  # each node with its provider
    log: Log
    inputs: tuple[signature.Input, ...]


class CpuNodes(NamedTuple):
    """By ONNX Runtime's reason for putting them there."""

    without_a_kernel: list[Node]
    refused_by_their_kernel: list[Node]
    shape_arithmetic: list[Node]
    added: list[Node]
    unexplained: list[Node]


def load(ort: Ort, request: SessionRequest, *, fuse: bool = True) -> Loaded:
    """Without `fuse`, the nodes stay those that were shared out among the providers."""
    options = slow_model.enable_record(ort, None) or ort.SessionOptions()
    if not fuse:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with session_log.captured(ort, options) as log:
        session = construct.session(ort, request.model, options, request.providers)

    # When one provider takes everything, the log does not list the operators.
    placed = log.placed()
    if all(node.operator == UNNAMED for _, node in placed) and slow_model.has_record(session):
        parts = session.get_provider_graph_assignment_info()
        placed = [
            (part.ep_name, Node(node.op_type, node.name))
            for part in parts
            for node in part.get_nodes()
        ]
    return Loaded(placed, log, signature.inputs_of(session))


def summarise(placed: Iterable[tuple[str, Node]]) -> Placement:
    gpu: Counter[str] = Counter()
    cpu: Counter[str] = Counter()
    for provider, node in placed:
        side = cpu if provider == CPU else gpu
        side[node.operator] += 1
    copies = Copies(to_cpu=gpu.pop(COPY_TO_CPU, 0), to_gpu=gpu.pop(COPY_TO_GPU, 0))
    return Placement(dict(gpu.most_common()), dict(cpu.most_common()), copies)


def convolves_on_the_gpu(nodes: Placement) -> bool | None:
    """None where ONNX Runtime has not named the operators."""
    if UNNAMED in nodes.gpu:
        return None
    return not CONVOLUTIONS.isdisjoint(nodes.gpu)


def cpu_nodes(final: Loaded, unfused: Loaded) -> CpuNodes:
    """The model's own nodes, which its author would know, and apart from them the new ones."""
    lacking, refused = unfused.log.without_a_kernel(), unfused.log.refused_by_their_kernel()
    own = _on_the_cpu(unfused)
    if any(node.operator == UNNAMED for node in own):
        return CpuNodes(lacking, refused, [], [], [])

    nodes, small = CpuNodes([], [], [], [], []), set(unfused.log.names_of_shape_arithmetic())
    # Counted off, as nodes without names can differ in nothing but their reason.
    lacking_left, refused_left = Counter(lacking), Counter(refused)
    for node in own:
        if lacking_left[node] > 0:
            lacking_left[node] -= 1
            nodes.without_a_kernel.append(node)
        elif refused_left[node] > 0:
            refused_left[node] -= 1
            nodes.refused_by_their_kernel.append(node)
        elif node.name in small:
            nodes.shape_arithmetic.append(node)
        elif node.operator == "Cast" and node.name.startswith(INSERTED):
            nodes.added.append(node)
        else:
            nodes.unexplained.append(node)
    own_operators = {node.operator for node in own}
    nodes.added.extend(node for node in _on_the_cpu(final) if node.operator not in own_operators)
    return nodes


def _on_the_cpu(loaded: Loaded) -> list[Node]:
    return [node for provider, node in loaded.placed if provider == CPU]
