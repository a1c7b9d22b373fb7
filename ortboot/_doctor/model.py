"""Why a model may be slow: the cause of each node on the CPU, and shapes that can change."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Iterable, Iterator, NamedTuple

from ortboot._data.providers import DYNAMIC_QUANTISATION_OPERATORS
from ortboot._doctor import advice, placement
from ortboot._doctor import graph as graphs
from ortboot._doctor.advice import Reason
from ortboot._doctor.findings import CpuOperator
from ortboot._system.ort_install import release_of

if TYPE_CHECKING:
    from ortboot._doctor.graph import Graph
    from ortboot._doctor.placement import Loaded, Placement
    from ortboot._doctor.session_log import Node
    from ortboot._session.protocols import Ort
    from ortboot._session.request import SessionRequest


class ModelFindings(NamedTuple):
    cpu_operators: tuple[CpuOperator, ...]
    notes: tuple[str, ...]


def explain(ort: Ort, request: SessionRequest, loaded: Loaded) -> ModelFindings:
    nodes = placement.summarise(loaded.placed)
    free = [str(each) for each in loaded.inputs if each.is_free]
    graph = graphs.read(request.model) if nodes.cpu or free else None

    notes = _notes_on_shapes(free, nodes, graph, release_of(ort.__version__))
    if not nodes.cpu:
        return ModelFindings((), notes)

    on_the_cpu = placement.cpu_nodes(loaded, placement.load(ort, request, fuse=False))
    reasons = [
        *_reasons_for_no_kernel(ort, int(request.device), graph, on_the_cpu.without_a_kernel),
        *_each(on_the_cpu.refused_by_their_kernel, advice.ATTRIBUTES),
        *_each(on_the_cpu.unexplained, advice.UNEXPLAINED),
        *_each(on_the_cpu.shape_arithmetic, advice.SHAPE_ARITHMETIC),
        *_each(on_the_cpu.added, advice.ADDED),
    ]
    operators = [
        CpuOperator(operator, count, **reason._asdict())
        for (operator, reason), count in Counter(reasons).most_common()
    ]
    operators.sort(key=lambda operator: not operator.costly)
    return ModelFindings(tuple(operators), notes)


def _notes_on_shapes(
    free_inputs: list[str], nodes: Placement, graph: Graph | None, release: tuple[int, ...]
) -> tuple[str, ...]:
    if not free_inputs or not nodes.gpu:
        return ()
    is_affected: bool | None
    if graph:
        is_affected = graph.has_a_convolution_of_free_shape()
    else:
        is_affected = placement.convolves_on_the_gpu(nodes)
    if is_affected is False:
        return ()
    return advice.on_changing_shapes(free_inputs, release, is_certain=is_affected is not None)


def _each(nodes: Iterable[Node], reason: Reason) -> list[tuple[str, Reason]]:
    return [(node.operator, reason) for node in nodes]


def _reasons_for_no_kernel(
    ort: Ort, device_id: int, graph: Graph | None, nodes: list[Node]
) -> Iterator[tuple[str, Reason]]:
    for operator in dict.fromkeys(node.operator for node in nodes):
        alike = [node for node in nodes if node.operator == operator]
        if operator in DYNAMIC_QUANTISATION_OPERATORS:
            yield from _each(alike, advice.QUANTISATION)
        elif graph is None:
            yield from _each(alike, advice.UNKNOWN if graphs.has_onnx() else advice.NEEDS_ONNX)
        else:
            from ortboot._doctor import no_kernel

            for reason in no_kernel.reasons(ort, device_id, graph, alike):
                yield operator, reason
