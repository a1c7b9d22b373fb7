"""Small models for tests."""

import numpy
from onnx import TensorProto, helper, numpy_helper


def build(nodes, inputs, outputs, weights=None, ir_version=7, opset=13):
    """Return a model. `inputs` and `outputs` map the names of float tensors to their shapes."""

    def values(shapes):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    tensors = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", values(inputs), values(outputs), tensors)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, ir_version=ir_version, opset_imports=opsets)


def absolute(rows=1):
    return build([helper.make_node("Abs", ["x"], ["y"])], {"x": (rows, 64)}, {"y": (rows, 64)})


def matmul(**versions):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    weights = {"w": numpy.ones((64, 64), "float32")}
    return build(nodes, {"x": (1, 64)}, {"y": (1, 64)}, weights, **versions)


def embedding():
    """Return a text model with three tokens, which looks up the vector of each."""
    node = helper.make_node("Gather", ["table", "input_ids"], ["y"])
    weights = {"table": numpy.ones((3, 384), "float32")}
    model = build(
        [node], {"input_ids": ("texts", "tokens")}, {"y": ("texts", "tokens", 384)}, weights
    )
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    return model


def half_on_the_cpu():
    """Return a model with DynamicQuantizeLinear, for which CUDA has no kernel."""
    nodes = [
        helper.make_node("Abs", ["x"], ["a"]),
        helper.make_node("DynamicQuantizeLinear", ["a"], ["q", "scale", "zero"]),
        helper.make_node("Cast", ["q"], ["c"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["c", "scale"], ["y"]),
    ]
    return build(nodes, {"x": (4, 64)}, {"y": (4, 64)})


def in_training_mode():
    """Return a BatchNormalization that the CPU takes, and CUDA refuses as the session is made."""
    weights = {name: numpy.ones(2, "float32") for name in ("scale", "bias", "mean", "variance")}
    outputs = {"y": (4, 2, 3, 3), "new_mean": (2,), "new_variance": (2,)}
    node = helper.make_node("BatchNormalization", ["x", *weights], [*outputs], training_mode=1)
    return build([node], {"x": (4, 2, 3, 3)}, outputs, weights, ir_version=8, opset=15)


def pooling(opset, width=64):
    """Return two convolutions with a MaxPool between them. CUDA has no MaxPool at opset 22."""
    random = numpy.random.default_rng(0)
    weights = {"w": random.random((32, 32, 3, 3), "float32") / 100}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        helper.make_node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Conv", ["b", "w"], ["y"], pads=[1] * 4),
    ]
    return build(nodes, {"x": (1, 32, 64, width)}, {"y": None}, weights, ir_version=9, opset=opset)


def with_shape_arithmetic():
    """Return a model that doubles its number of rows, which ONNX Runtime works out on the CPU."""
    numbers = {"first": [0], "two": [2], "rest": [-1]}
    nodes = [
        helper.make_node("Abs", ["x"], ["a"]),
        helper.make_node("Shape", ["a"], ["shape"]),
        helper.make_node("Gather", ["shape", "first"], ["rows"]),
        helper.make_node("Mul", ["rows", "two"], ["doubled"]),
        helper.make_node("Concat", ["doubled", "rest"], ["new_shape"], axis=0),
        helper.make_node("Reshape", ["a", "new_shape"], ["y"]),
    ]
    weights = {name: numpy.array(values, "int64") for name, values in numbers.items()}
    return build(nodes, {"x": ("rows", 64)}, {"y": None}, weights)


def one_node(operator, inputs, outputs=("y",), weights=None, opset=17, **attributes):
    """Return a model of one node. `inputs` maps names to an ONNX type's name and a shape."""
    values = [
        helper.make_tensor_value_info(name, getattr(TensorProto, kind), shape)
        for name, (kind, shape) in inputs.items()
    ]
    tensors = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    node = helper.make_node(operator, [*inputs, *(weights or {})], outputs, **attributes)
    untyped = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph([node], "test", values, untyped, tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def difference(kind="FLOAT"):
    """Return y = a - b, for any number of rows and columns."""
    return one_node("Sub", dict.fromkeys("ab", (kind, ("rows", "columns"))))


def wide_inside(width=4096):
    """Return y = sum(|x * w|) + 1, which takes far more memory than its inputs and outputs."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["wide"]),
        helper.make_node("Abs", ["wide"], ["positive"]),
        helper.make_node("Gemm", ["positive", "v", "one"], ["y"]),
    ]
    shapes = {"w": (1, width), "v": (width, 1), "one": (1,)}
    weights = {name: numpy.ones(shape, "float32") for name, shape in shapes.items()}
    return build(nodes, {"x": ("rows", 1)}, {"y": ("rows", 1)}, weights)


def text_model():
    """Return a model of token ids and their mask, which is wide inside as `wide_inside` is."""
    nodes = [
        helper.make_node("Mul", ["ids", "mask"], ["kept"]),
        helper.make_node("Gather", ["table", "kept"], ["wide"]),
        helper.make_node("MatMul", ["wide", "v"], ["y"]),
    ]
    weights = {"table": numpy.ones((2, 4096), "float32"), "v": numpy.ones((4096, 1), "float32")}
    model = build(nodes, dict.fromkeys(("ids", "mask"), ("batch", "tokens")), {"y": None}, weights)
    for each in model.graph.input:
        each.type.tensor_type.elem_type = TensorProto.INT64
    return model


def save(model, machine, name="model.onnx"):
    """Write a model into a machine's working directory, and return the file's name."""
    (machine.home / name).write_bytes(model.SerializeToString())
    return name
