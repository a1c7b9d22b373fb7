"""Small models for tests."""

import numpy
from onnx import TensorProto, helper, numpy_helper


def build(nodes, inputs, outputs, weights=None, ir_version=7, opset=13):
    def values(shapes):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    tensors = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", values(inputs), values(outputs), tensors)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, ir_version=ir_version, opset_imports=opsets)


def absolute():
    return build([helper.make_node("Abs", ["x"], ["y"])], {"x": (1, 64)}, {"y": (1, 64)})


def matmul(**versions):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    weights = {"w": numpy.ones((64, 64), "float32")}
    return build(nodes, {"x": (1, 64)}, {"y": (1, 64)}, weights, **versions)


def half_on_the_cpu():
    """CUDA has no kernel for DynamicQuantizeLinear, as in dynamically quantised models."""
    nodes = [
        helper.make_node("Abs", ["x"], ["a"]),
        helper.make_node("DynamicQuantizeLinear", ["a"], ["q", "scale", "zero"]),
        helper.make_node("Cast", ["q"], ["c"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["c", "scale"], ["y"]),
    ]
    return build(nodes, {"x": (4, 64)}, {"y": (4, 64)})


def in_training_mode():
    """The CPU's BatchNormalization takes it. CUDA's refuses it while the session is created."""
    weights = {name: numpy.ones(2, "float32") for name in ("scale", "bias", "mean", "variance")}
    outputs = {"y": (4, 2, 3, 3), "new_mean": (2,), "new_variance": (2,)}
    node = helper.make_node("BatchNormalization", ["x", *weights], [*outputs], training_mode=1)
    return build([node], {"x": (4, 2, 3, 3)}, outputs, weights, ir_version=8, opset=15)
