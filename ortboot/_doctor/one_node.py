"""Models of a single node: as the user has it, at other opsets, and with other types."""

from __future__ import annotations

import itertools
from typing import Iterator

import onnx
from onnx import TensorProto, helper

from ortboot._doctor.graph import Use

OLDEST_OPSET = 7  # that ONNX Runtime runs
USUAL_TYPES = {
    TensorProto.FLOAT: "tensor(float)",
    TensorProto.INT64: "tensor(int64)",
    TensorProto.INT32: "tensor(int32)",
}
NAME_A_TYPE = ("to", "dtype")  # attributes


def has_types_of_its_own(use: Use) -> bool:
    """Those of its outputs, which other inputs would not change. So it is not tried in full."""
    return any(each.name in NAME_A_TYPE or each.HasField("g") for each in use.node.attribute)


def type_name(kind: onnx.TypeProto) -> str:
    if not kind.HasField("tensor_type"):
        return str(kind.WhichOneof("value")).replace("_", " ")  # such as "sequence type"
    name = str(TensorProto.DataType.Name(kind.tensor_type.elem_type)).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def opsets_of(use: Use) -> range:
    """Newest first. The operators of other domains are not exported by opset."""
    if use.node.domain not in ("", "ai.onnx"):
        return range(0)
    return range(onnx.defs.onnx_opset_version(), OLDEST_OPSET - 1, -1)


def with_usual_types(use: Use) -> Iterator[Use]:
    """Each mix that the operator allows, those with the fewest changes first."""
    variables, choices = _type_variables(use)
    mixes = [dict(zip(choices, mix)) for mix in itertools.product(*choices.values())]
    for mix in sorted(mixes, key=lambda mix: sum(map(bool, mix.values())))[1:]:
        types = [
            helper.make_tensor_type_proto(mix[variable], None) if kind and mix[variable] else kind
            for kind, variable in zip(use.types, variables)
        ]
        yield use._replace(types=tuple(types))


def _type_variables(use: Use) -> tuple[list[str], dict[str, list[int | None]]]:
    """The variable of each input, and the types to try for each variable. None keeps its own."""
    schema = _schema(use)
    if schema is None or not schema.inputs:  # then inputs of one type are changed together
        variables = [type_name(kind) if kind else "" for kind in use.types]
        return variables, {variable: [None, *USUAL_TYPES] for variable in variables}
    last = len(schema.inputs) - 1  # which may stand for any number
    formal = [schema.inputs[min(index, last)] for index in range(len(use.types))]
    choices = {
        each.type_str: [None, *(kind for kind, name in USUAL_TYPES.items() if name in each.types)]
        for each in formal
    }
    return [each.type_str for each in formal], choices


def _schema(use: Use) -> onnx.defs.OpSchema | None:
    """None for one of ONNX Runtime's own operators, and at an opset that is too old."""
    try:
        return onnx.defs.get_schema(use.node.op_type, use.opset, use.node.domain)
    except onnx.defs.SchemaError:
        return None


def model_of(use: Use) -> bytes | None:
    """Without names, so that nodes which are alike give the same model."""
    node = _in_the_form_of_its_opset(use)
    inputs = []
    for index, kind in enumerate(use.types[: len(node.input)]):
        if node.input[index]:
            if kind is None:
                return None
            node.input[index] = f"input{index}"
            inputs.append(helper.make_value_info(node.input[index], kind))
    node.output[:] = [name and f"output{index}" for index, name in enumerate(node.output)]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]

    graph = helper.make_graph([node], "probe", inputs, outputs)
    opsets = [helper.make_opsetid(node.domain, use.opset)]
    model = helper.make_model(graph, ir_version=use.ir_version, opset_imports=opsets)
    return bytes(model.SerializeToString())


def _in_the_form_of_its_opset(use: Use) -> onnx.NodeProto:
    """A copy, less the inputs and attributes that the operator did not have then."""
    own = use.node
    inputs, outputs, attributes = own.input, own.output, list(own.attribute)
    schema = _schema(use)
    if schema:
        inputs, outputs = inputs[: schema.max_input], outputs[: schema.max_output]
        attributes = [each for each in attributes if each.name in schema.attributes]
    node = helper.make_node(own.op_type, inputs, outputs, domain=own.domain)
    node.attribute.extend(attributes)
    return node
