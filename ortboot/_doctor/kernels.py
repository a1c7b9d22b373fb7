"""Finding the CUDA kernel that comes nearest to a node. This needs the extra `onnx`.

ONNX Runtime is offered models of that node alone, at other opsets and with other types. Its own
list of kernels, `get_all_opkernel_def`, crashes a GPU build unless TensorRT is installed.
"""

from __future__ import annotations

import itertools
from typing import Iterator, NamedTuple

import onnx
from onnx import TensorProto, helper

from ortboot._data.providers import CPU, CUDA
from ortboot._doctor import placement
from ortboot._doctor.graph import TypedNode, domain_of
from ortboot._ort import construct, failures, runtime

OLDEST_OPSET = 7  # ONNX Runtime runs none that is older.
# These are the types that are tried, each with the name that an operator's schema has for it.
USUAL_TYPES = {
    TensorProto.FLOAT: "tensor(float)",
    TensorProto.INT64: "tensor(int64)",
    TensorProto.INT32: "tensor(int32)",
}


class Kernel(NamedTuple):
    """A kernel that CUDA has for a node's operator.

    Attributes:
        opset: The opset at which it was found.
        unsupported_types: Those of the node's input types that it does not take.
        replacement_types: The types that it takes in their place.
    """

    opset: int
    unsupported_types: tuple[str, ...] = ()
    replacement_types: tuple[str, ...] = ()


class KernelFinder:
    """Asks ONNX Runtime which nodes it would put on a GPU, and remembers the answers."""

    def __init__(self, device_id: int) -> None:
        self._device_id = device_id
        self._answers: dict[bytes, bool | None] = {}

    def has_kernel(self, node: TypedNode) -> bool | None:
        """Return whether CUDA has a kernel for a node, or None if it cannot be tried on its own."""
        model = _single_node_model(node)
        if model is None:
            return None
        if model not in self._answers:
            self._answers[model] = self._is_placed_on_gpu(model)
        return self._answers[model]

    def nearest_kernel(self, node: TypedNode) -> Kernel | None:
        """Return a kernel for the node's own types at another opset, or else for other types."""
        for opset in _opsets_to_try(node):
            if self.has_kernel(node._replace(opset=opset)):
                return Kernel(opset)
        for opset in (node.opset, *_opsets_to_try(node)):
            for variant in _with_usual_types(node._replace(opset=opset)):
                if self.has_kernel(variant):
                    return _kernel_of_variant(node, variant)
        return None

    def _is_placed_on_gpu(self, model: bytes) -> bool | None:
        """Return whether a model is put wholly on the GPU, or None if it is refused before that."""
        ort, providers = runtime.imported(), {CUDA: {"device_id": str(self._device_id)}}
        options = construct.plain_options(like=None)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with placement.capture_log(options) as log:
            try:
                construct.session(model, options, providers)
            except Exception as error:
                # A kernel may refuse weights that are not constants, but is in the log by then.
                if not failures.is_from_ort(error):
                    raise
        placed = log.placed_nodes()
        if not placed:
            return False if log.nodes_without_kernel() else None
        return all(provider != CPU for provider, _ in placed)


def _kernel_of_variant(node: TypedNode, variant: TypedNode) -> Kernel:
    """Describe the kernel that takes a variant of a node, by the types in which the two differ."""
    changes = {
        _type_name(before): _type_name(after)
        for before, after in zip(node.input_types, variant.input_types)
        if before != after
    }
    return Kernel(variant.opset, tuple(changes), tuple(dict.fromkeys(changes.values())))


def _type_name(value_type: onnx.TypeProto) -> str:
    """Return the name that a user knows a type by, such as "float32" or "sequence type"."""
    if not value_type.HasField("tensor_type"):
        return str(value_type.WhichOneof("value")).replace("_", " ")
    name = str(TensorProto.DataType.Name(value_type.tensor_type.elem_type)).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def _opsets_to_try(node: TypedNode) -> range:
    """Return the opsets from the newest down. Exporters offer a choice only for ONNX's own."""
    if domain_of(node.proto):
        return range(0)
    return range(onnx.defs.onnx_opset_version(), OLDEST_OPSET - 1, -1)


def _with_usual_types(node: TypedNode) -> Iterator[TypedNode]:
    """Yield the node with each mix of types that its operator allows, the least changed first."""
    variables, choices = _type_variables(node)
    mixes = [dict(zip(choices, mix)) for mix in itertools.product(*choices.values())]
    mixes.sort(key=lambda mix: sum(choice is not None for choice in mix.values()))
    for mix in mixes[1:]:  # The first changes nothing.
        input_types = [
            helper.make_tensor_type_proto(mix[variable], None) if own and mix[variable] else own
            for own, variable in zip(node.input_types, variables)
        ]
        yield node._replace(input_types=tuple(input_types))


def _type_variables(node: TypedNode) -> tuple[list[str], dict[str, list[int | None]]]:
    """Return the type variable of each input, such as "T", and the types to try for each variable.

    Among those types, None stands for the one that the node already has.
    """
    schema = _schema(node)
    if schema is None or not schema.inputs:
        # With no schema to go by, inputs that have the same type are changed together.
        variables = [_type_name(own) if own else "" for own in node.input_types]
        return variables, {variable: [None, *USUAL_TYPES] for variable in variables}

    last = len(schema.inputs) - 1  # The last parameter may stand for any number of inputs.
    parameters = [schema.inputs[min(index, last)] for index in range(len(node.input_types))]
    choices: dict[str, list[int | None]] = {}
    for parameter in parameters:
        allowed = [usual for usual, name in USUAL_TYPES.items() if name in parameter.types]
        choices[parameter.type_str] = [None, *allowed]
    return [parameter.type_str for parameter in parameters], choices


def _schema(node: TypedNode) -> onnx.defs.OpSchema | None:
    """Return an operator's schema. There is none for ONNX Runtime's own, or at too old an opset."""
    try:
        return onnx.defs.get_schema(node.proto.op_type, node.opset, node.proto.domain)
    except onnx.defs.SchemaError:
        return None


def _single_node_model(node: TypedNode) -> bytes | None:
    """Return a model that has only this node, or None if the type of an input is not known.

    The original names are left out, so that nodes which are alike give the same model.
    """
    proto = _copy_for_opset(node)
    inputs = []
    for index, input_type in enumerate(node.input_types[: len(proto.input)]):
        if not proto.input[index]:
            continue  # An optional input that is left out has an empty name.
        if input_type is None:
            return None
        proto.input[index] = f"input{index}"
        inputs.append(helper.make_value_info(proto.input[index], input_type))
    proto.output[:] = [f"output{index}" if name else "" for index, name in enumerate(proto.output)]
    outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output if name]

    graph = helper.make_graph([proto], "probe", inputs, outputs)
    opsets = [helper.make_opsetid(proto.domain, node.opset)]
    model = helper.make_model(graph, ir_version=node.ir_version, opset_imports=opsets)
    return bytes(model.SerializeToString())


def _copy_for_opset(node: TypedNode) -> onnx.NodeProto:
    """Copy a node without the inputs, outputs and attributes that its opset does not have."""
    original = node.proto
    inputs, outputs, attributes = original.input, original.output, list(original.attribute)
    schema = _schema(node)
    if schema:
        inputs, outputs = inputs[: schema.max_input], outputs[: schema.max_output]
        attributes = [each for each in attributes if each.name in schema.attributes]
    copy = helper.make_node(original.op_type, inputs, outputs, domain=original.domain)
    copy.attribute.extend(attributes)
    return copy
