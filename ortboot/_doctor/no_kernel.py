"""The cause and the remedy for nodes that CUDA has no kernel for. Imports onnx."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ortboot._doctor import advice
from ortboot._doctor.advice import Reason
from ortboot._doctor.graph import Graph, Use
from ortboot._doctor.kernels import Prober
from ortboot._doctor.one_node import has_types_of_its_own
from ortboot._doctor.session_log import Node

if TYPE_CHECKING:
    from ortboot._session.protocols import Ort


def reasons(ort: Ort, device_id: int, graph: Graph, nodes: Sequence[Node]) -> list[Reason]:
    """One for each of the nodes, which are all of one operator."""
    prober = Prober(ort, device_id)
    uses = graph.uses(nodes[0].operator, {node.name for node in nodes})
    verdicts = [_reason(graph, prober, use) for use in uses]
    found = [reason for reason in verdicts if reason is not None]
    # The numbers may differ, as ONNX Runtime merges some nodes and makes others from functions.
    not_found = len(nodes) - len(found)
    return found[: len(nodes)] + [advice.UNKNOWN] * not_found


def _reason(graph: Graph, prober: Prober, use: Use) -> Reason | None:
    """None if it is not one of those that lack a kernel, but only shares their empty name."""
    has_a_kernel = prober.has_a_kernel(use)
    if has_a_kernel:
        return None
    if graph.is_shape_arithmetic(use.node):
        return advice.SHAPE_ARITHMETIC
    if has_a_kernel is None:
        return advice.UNKNOWN
    nearest = prober.nearest_kernel(use)
    if nearest is None:
        return advice.UNKNOWN if has_types_of_its_own(use) else advice.NO_KERNEL
    if not nearest.lacks:
        return advice.opset(use.opset, nearest.opset)
    other_opset = None if nearest.opset == use.opset else nearest.opset
    return advice.data_type(nearest.lacks, nearest.takes, other_opset)
