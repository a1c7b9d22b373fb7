"""A model's graph, with the types and shapes that flow through it. This needs the extra `onnx`."""

from __future__ import annotations

from typing import NamedTuple

import onnx
from onnx import helper

from ortboot._data.providers import CONVOLUTIONS, EXPANDING_OPERATORS, SHAPE_OPERATORS
from ortboot._errors import log
from ortboot._ort.model import content_of
from ortboot._rewrite.graphs import all_graphs, subgraphs

TYPE_ATTRIBUTES = ("to", "dtype")  # These name the type of a node's output.


class TypedNode(NamedTuple):
    """A node, with everything else that decides whether there is a kernel for it.

    `input_types` has the type of each input without its shape, or None where that is not known.
    """

    proto: onnx.NodeProto
    opset: int
    input_types: tuple[onnx.TypeProto | None, ...]
    ir_version: int

    @property
    def sets_output_types(self) -> bool:
        """Whether an attribute or a subgraph decides the output types, whatever the inputs are."""
        attributes = self.proto.attribute
        return any(each.name in TYPE_ATTRIBUTES or each.HasField("g") for each in attributes)


class Graph:
    """The nodes of a model and of its subgraphs. The model must have had its shapes inferred."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._ir_version = model.ir_version
        self._opsets = {domain_of(entry): entry.version for entry in model.opset_import}
        self._nodes: list[onnx.NodeProto] = []
        self._types: dict[str, onnx.TypeProto] = {}
        weights: set[str] = set()
        for graph in all_graphs(model.graph):
            self._nodes += graph.node
            for value in (*graph.input, *graph.value_info, *graph.output):
                self._types[value.name] = value.type
            for weight in graph.initializer:
                self._types[weight.name] = helper.make_tensor_type_proto(weight.data_type, None)
                weights.add(weight.name)
        self._shape_values = _values_computed_from_shapes(self._nodes, weights)

    def find_nodes(self, operator: str, names: set[str]) -> list[TypedNode]:
        """Return the nodes of an operator that have one of these names."""
        return [
            TypedNode(
                node,
                self._opsets.get(domain_of(node), 1),
                tuple(_without_shape(self._types.get(name)) for name in node.input),
                self._ir_version,
            )
            for node in self._nodes
            if node.op_type == operator and node.name in names
        ]

    def is_shape_arithmetic(self, node: TypedNode) -> bool:
        """Return whether a node computes only with shapes, and so costs little on the CPU."""
        if node.proto.op_type in SHAPE_OPERATORS:
            return False  # Its whole input would have to be copied to the CPU.
        return self._shape_values.issuperset(node.proto.output)

    def has_convolution_of_free_shape(self) -> bool:
        """Return whether the shape of a convolution's input can change, or is not known."""
        images = [node.input[0] for node in self._nodes if node.op_type in CONVOLUTIONS]
        return not all(map(self._has_fixed_shape, images))

    def has_rank(self, input_name: str) -> bool:
        """Return whether the model states the rank of one of its inputs."""
        return bool(self._types[input_name].tensor_type.HasField("shape"))

    def _has_fixed_shape(self, name: str) -> bool:
        dimensions = self._types[name].tensor_type.shape.dim if name in self._types else ()
        return len(dimensions) > 0 and all(size.dim_value > 0 for size in dimensions)


def read(model: str | bytes) -> Graph | None:
    """Return the graph of a model, or None for a file that only ONNX Runtime can read."""
    try:
        with_shapes = onnx.shape_inference.infer_shapes(content_of(model))
    except Exception as error:  # The errors of onnx and protobuf have no common base class.
        log(f"the model's graph cannot be read: {error!r}")
        return None
    # Where newer releases of onnx raise, older ones return an empty model.
    return Graph(with_shapes) if with_shapes.graph.node else None


def domain_of(proto: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    """Return the domain of a node or an opset, with "" for both spellings of the standard one."""
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def _values_computed_from_shapes(nodes: list[onnx.NodeProto], weights: set[str]) -> set[str]:
    """Return the names of the small values that depend only on shapes and constants."""
    shapes: set[str] = set()
    constants = {"", *weights}  # An input that is left out has an empty name.
    for node in nodes:  # ONNX lists each node after those that feed it.
        variables = set(node.input) - constants
        takes_only_shapes = bool(variables) and variables <= shapes
        may_expand = node.op_type in EXPANDING_OPERATORS or bool(subgraphs(node))
        if node.op_type == "Constant" or (node.input and not variables):
            constants.update(node.output)
        elif node.op_type in SHAPE_OPERATORS or (takes_only_shapes and not may_expand):
            shapes.update(node.output)
    return shapes


def _without_shape(value_type: onnx.TypeProto | None) -> onnx.TypeProto | None:
    """Return a type without its shape, or None if the type is not known."""
    if value_type is None or not value_type.WhichOneof("value"):
        return None
    if not value_type.HasField("tensor_type"):
        return value_type
    return helper.make_tensor_type_proto(value_type.tensor_type.elem_type, None)
