"""The user's graph, with the types and shapes that flow through it. Needs the extra `onnx`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Iterator, NamedTuple

from ortboot._data.providers import CONVOLUTIONS, EXPANDING_OPERATORS, SHAPE_OPERATORS
from ortboot._errors import log
from ortboot._system.host import version_numbers

if TYPE_CHECKING:
    import onnx

OLDEST_ONNX = (1, 14)  # as in the extra


class Use(NamedTuple):
    """One node, with all that decides whether there is a kernel for it."""

    node: onnx.NodeProto
    opset: int
    types: tuple[onnx.TypeProto | None, ...]  # of its inputs, less shapes; None if not known
    ir_version: int


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        from onnx import helper

        self._model = model
        self._opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self._nodes: list[onnx.NodeProto] = []
        self._types: dict[str, onnx.TypeProto] = {}
        self._constants: set[str] = set()
        for graph in _with_subgraphs(model.graph):
            self._nodes += graph.node
            for value in (*graph.input, *graph.value_info, *graph.output):
                self._types[value.name] = value.type
            for weight in graph.initializer:
                self._types[weight.name] = helper.make_tensor_type_proto(weight.data_type, None)
                self._constants.add(weight.name)
        self._sizes = self._values_made_of_sizes()

    def uses(self, operator: str, names: set[str]) -> list[Use]:
        return [
            Use(
                node,
                self._opsets.get(_domain(node.domain), 1),
                tuple(_shapeless(self._types.get(name)) for name in node.input),
                self._model.ir_version,
            )
            for node in self._nodes
            if node.op_type == operator and node.name in names
        ]

    def is_shape_arithmetic(self, node: onnx.NodeProto) -> bool:
        # A Shape on the CPU is not, since its whole input has to be copied there.
        return node.op_type not in SHAPE_OPERATORS and self._sizes.issuperset(node.output)

    def has_a_convolution_of_free_shape(self) -> bool:
        images = [node.input[0] for node in self._nodes if node.op_type in CONVOLUTIONS]
        return not all(map(self._has_a_fixed_shape, images))

    def _has_a_fixed_shape(self, name: str) -> bool:
        dimensions = self._types[name].tensor_type.shape.dim if name in self._types else ()
        return len(dimensions) > 0 and all(size.dim_value > 0 for size in dimensions)

    def _values_made_of_sizes(self) -> set[str]:
        sizes: set[str] = set()
        constants = {"", *self._constants}  # "" is an input that is left out
        for node in self._nodes:  # each comes after those that feed it
            variables = set(node.input) - constants
            if node.op_type == "Constant" or (node.input and not variables):
                constants.update(node.output)
            elif node.op_type in SHAPE_OPERATORS or _stays_small(node, variables, sizes):
                sizes.update(node.output)
        return sizes


def has_onnx() -> bool:
    try:
        import onnx
    except Exception as cause:  # with a protobuf of the wrong age, it need not be an ImportError
        log(f"onnx cannot be imported: {cause!r}")
        return False
    return version_numbers(onnx.__version__) >= OLDEST_ONNX


def read(model: str | bytes) -> Graph | None:
    """None without onnx, and for a file that only ONNX Runtime can read."""
    if not has_onnx():
        return None
    import onnx

    try:
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        return Graph(onnx.shape_inference.infer_shapes(content))
    except Exception as cause:  # onnx and protobuf have many types, and the report can do without
        log(f"the model's graph cannot be read: {cause!r}")
        return None


def _stays_small(node: onnx.NodeProto, variables: set[str], sizes: set[str]) -> bool:
    may_expand = node.op_type in EXPANDING_OPERATORS or _subgraphs(node)
    return bool(variables) and variables <= sizes and not may_expand


def _shapeless(kind: onnx.TypeProto | None) -> onnx.TypeProto | None:
    from onnx import helper

    if kind is None or not kind.WhichOneof("value"):
        return None
    if not kind.HasField("tensor_type"):
        return kind
    return helper.make_tensor_type_proto(kind.tensor_type.elem_type, None)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _with_subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in _subgraphs(node):
            yield from _with_subgraphs(subgraph)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]
