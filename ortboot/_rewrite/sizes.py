"""Choosing in how many parts each convolution is done, from a guess at the sizes of its tensors.

The input's size is not known, but it scales every tensor alike. So sizes are taken as areas: the
number of positions in a tensor, over that in the model's input. A wrong guess costs time or memory,
and never a result.
"""

from __future__ import annotations

import math
from typing import Iterable, Mapping

from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from ortboot._rewrite.convolution import Convolution
from ortboot._rewrite.graphs import all_graphs, constants_of

# The patches of a convolution may take this many times the memory of the model's largest tensor,
# and whatever its own largest takes less than that one.
ROOM_FOR_PATCHES = 1
MAX_PARTS = 32  # Each takes two or three kernel launches.
UNKNOWN = 0.0
WITHOUT_POSITIONS = ("Global", "Reduce", "Shape", "Size")  # The names of operators start so.


def areas_of(graph: GraphProto) -> dict[str, float]:
    """Return the area of each value that is computed from the inputs of the highest rank."""
    constants = {name: each for g in all_graphs(graph) for name, each in constants_of(g).items()}
    inputs = [each for each in graph.input if each.name not in constants]
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in inputs}
    areas = {name: 1.0 for name, rank in ranks.items() if rank == max(ranks.values())}
    for each in all_graphs(graph):
        for node in each.node:
            area = max([areas.get(name, UNKNOWN) for name in node.input], default=UNKNOWN)
            if area:
                areas.update(dict.fromkeys(node.output, area * _growth(node, constants)))
    return areas


def parts_for(convolutions: Iterable[tuple[Convolution, float]]) -> list[int]:
    """Return the number of parts for each convolution, given with the area of its input."""
    convolutions = list(convolutions)
    largest = max((area * _largest_tensor(conv) for conv, area in convolutions), default=0)
    parts = []
    for conv, area in convolutions:
        patches = conv.groups * conv.inputs * conv.taps / _stride(conv)
        # For all that is known, a convolution without an area has the model's largest tensor.
        own = _largest_tensor(conv)
        most = largest / area if area else own
        room = ROOM_FOR_PATCHES * most + (most - own)
        parts.append(min(math.ceil(patches / room), MAX_PARTS))
    return parts


def _growth(node: NodeProto, constants: Mapping[str, TensorProto]) -> float:
    """Return the area of a node's outputs over that of its input."""
    if node.op_type.startswith(WITHOUT_POSITIONS):
        return UNKNOWN
    if node.op_type in ("Resize", "Upsample"):
        # With sizes in place of scales, the node that joins it to another branch gives the area.
        scales = constants.get(node.input[-1])
        if scales and scales.data_type == TensorProto.FLOAT and not scales.external_data:
            return float(numpy_helper.to_array(scales).prod())
    for attribute in node.attribute:
        if attribute.name == "strides":
            stride = max(math.prod(attribute.ints), 1)
            return stride if node.op_type == "ConvTranspose" else 1 / stride
        if attribute.name == "blocksize":
            return float(attribute.i or 1) ** (2 if node.op_type == "DepthToSpace" else -2)
    return 1.0


def _stride(conv: Convolution) -> float:
    """Return the area of a convolution's input over that of its output."""
    stride = math.prod(axis.stride for axis in conv.axes)
    return 1 / stride if conv.is_transposed else stride


def _largest_tensor(conv: Convolution) -> float:
    """Return the size of a convolution's input or output, for an input whose area is 1."""
    return conv.groups * max(conv.inputs, conv.outputs / _stride(conv))
