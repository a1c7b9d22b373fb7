"""Finding the values that are sure to have the same batch and the same spatial lengths.

Their convolutions can share all arithmetic on shapes and indexes, which would otherwise be half of
the rewritten model. An operator that the tables lack costs that sharing and nothing else.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from onnx import GraphProto, NodeProto

from ortboot._rewrite.convolution import Convolution
from ortboot._rewrite.graphs import ONNX_DOMAINS, constants_of

# The first output of these has the shape of their first input.
KEEP_SHAPE = frozenset(
    """
    BatchNormalization Cast Clip Elu Erf Gelu GroupNormalization HardSigmoid HardSwish Identity
    InstanceNormalization LeakyRelu Mish PRelu Relu Sigmoid Sin Softplus Sqrt Tanh
    """.split()
)
BROADCAST = frozenset(("Add", "Div", "Mul", "Pow", "Sub"))
# Each axis of their output is 1 or else that of their input, unless they drop it.
REDUCE = frozenset(("GlobalAveragePool", "GlobalMaxPool", "ReduceMax", "ReduceMean"))


def first_alike(graph: GraphProto, convolutions: Mapping[str, Convolution]) -> dict[str, str]:
    """Return, for some values, an earlier one that differs at most in its channels.

    `convolutions` has each under the name of its output.
    """
    inputs = {each.name for each in graph.input}  # An initializer among them may be overridden.
    constants = {
        name: each.dims for name, each in constants_of(graph).items() if name not in inputs
    }
    first: dict[str, str] = {}
    ranks: dict[str, int] = {}  # This has the rank of each value that others are like.
    reduced_from: dict[str, str] = {}

    for node in graph.node:
        if node.domain not in ONNX_DOMAINS or not node.input or not node.output:
            continue
        output, like = node.output[0], first.get(node.input[0], node.input[0])
        if conv := convolutions.get(output):
            ranks[like] = ranks[output] = 2 + len(conv.axes)
            if conv.keeps_lengths:
                first[output] = like
        elif node.op_type == "Identity" and like in constants:
            constants[output] = constants[like]
        elif like in ranks and (node.op_type in KEEP_SHAPE or _joins_channels(node)):
            first[output] = like
        elif like in ranks and node.op_type in REDUCE and _attribute(node, "keepdims") != 0:
            ranks[output], reduced_from[output] = ranks[like], like
        elif node.op_type in BROADCAST:
            operands = [first.get(name, name) for name in node.input]
            for wide, other in (operands, operands[::-1]):
                is_narrow = other == wide or reduced_from.get(other) == wide
                if wide in ranks and (
                    is_narrow or _is_per_channel(constants.get(other), ranks[wide])
                ):
                    first[output] = wide
    return first


def _joins_channels(node: NodeProto) -> bool:
    return node.op_type == "Concat" and _attribute(node, "axis") == 1


def _is_per_channel(shape: Sequence[int] | None, rank: int) -> bool:
    """Return whether a constant's shape can widen a tensor of that rank only in its channels."""
    if shape is None or len(shape) > rank:
        return False
    return all(size == 1 or axis == 1 for axis, size in enumerate(shape, rank - len(shape)))


def _attribute(node: NodeProto, name: str) -> int | None:
    return next((each.i for each in node.attribute if each.name == name), None)
