"""Reading a model: its subgraphs, the types of its weights, and what ties it to one session."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, shape_inference

from ortboot._rewrite.convolution import Weights

ONNX_DOMAINS = ("", "ai.onnx")
# ONNX Runtime's own operators keep nothing from one run for the next, but for random numbers.
OWN_DOMAINS = (*ONNX_DOMAINS, "ai.onnx.ml", "com.microsoft")
# These draw their numbers on the CPU, where a second session would start the same ones again.
RANDOM_ON_THE_CPU = ("Multinomial", "Sampling")
# Shape inference reads the values of small tensors only, such as the shape for a Reshape.
MAX_ELEMENTS_READ = 64


class Facts(NamedTuple):
    """What decides whether a model can be loaded in another form, or a second time.

    Attributes:
        opset: The version of ONNX's own operators that it uses.
        state: Why a second session would not carry on where the first one is, or "".
        initializers: The names of the initializers, which a session's options may replace.
        data_files: The files of its external data, as the model names them.
    """

    opset: int
    state: str
    initializers: set[str]
    data_files: set[str]


def facts_of(model: ModelProto) -> Facts:
    """Return the facts of a model, its functions and subgraphs included."""
    graphs = list(all_graphs(model.graph))
    in_functions = [node for function in model.functions for node in function.node]
    graphs += [
        graph for node in in_functions for top in subgraphs(node) for graph in all_graphs(top)
    ]
    nodes = [*in_functions, *(node for graph in graphs for node in graph.node)]
    initializers = [tensor for graph in graphs for tensor in graph.initializer]
    functions = {(function.domain, function.name) for function in model.functions}

    state, tensors = "", list(initializers)
    for node in nodes:
        if node.domain not in OWN_DOMAINS and (node.domain, node.op_type) not in functions:
            state = f"its custom operator {node.op_type} may keep a state"
        elif node.op_type in RANDOM_ON_THE_CPU:
            state = f"its {node.op_type} would repeat its random numbers"
        for attribute in node.attribute:
            if attribute.name == "seed":
                state = f"its {node.op_type} has a seed"
            elif attribute.name == "value":
                tensors.append(attribute.t)
    entries = [entry for tensor in tensors for entry in tensor.external_data]
    files = {entry.value for entry in entries if entry.key == "location"}
    opsets = [each.version for each in model.opset_import if each.domain in ONNX_DOMAINS]
    return Facts(max(opsets, default=0), state, {tensor.name for tensor in initializers}, files)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """Return the branches or the body of a node."""
    return [each.g for each in node.attribute if each.HasField("g")]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield a graph and all the graphs inside it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def constants_of(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the initializers of a graph, and the tensors of its Constant nodes."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    return tensors


def types_of(graph: GraphProto) -> dict[str, Weights]:
    """Return the types that a graph gives for its values.

    An initializer that is also an input may be overridden, so there the input's type counts.
    """
    tensors = constants_of(graph).items()
    types = {name: Weights(tensor.data_type, tuple(tensor.dims)) for name, tensor in tensors}
    computed = [each for each in (*graph.value_info, *graph.output) if each.name not in types]
    for value in (*computed, *graph.input):
        tensor = value.type.tensor_type
        types[value.name] = Weights(tensor.elem_type, [each.dim_value for each in tensor.shape.dim])
    return types


def with_inferred_types(model: ModelProto) -> GraphProto:
    """Return a copy of a model's graph that has the types of computed values, but no weights."""
    graph = model.graph
    light = GraphProto(node=graph.node, input=graph.input, value_info=graph.value_info)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > MAX_ELEMENTS_READ:
            tensor = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        light.initializer.append(tensor)
    copy = helper.make_model(light, opset_imports=model.opset_import, functions=model.functions)
    return shape_inference.infer_shapes(copy, data_prop=True).graph
