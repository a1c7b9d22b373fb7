"""Write edges/sobel.onnx. This needs the package onnx."""

from pathlib import Path

import numpy
import onnx
from onnx import TensorProto, helper, numpy_helper

across = numpy.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], "float32")
kernels = numpy_helper.from_array(numpy.stack([across, across.T])[:, None], "kernels")
graph = helper.make_graph(
    [
        helper.make_node("Conv", ["image", "kernels"], ["gradient"]),
        helper.make_node("ReduceL2", ["gradient"], ["strength"], axes=[1]),
    ],
    "sobel",
    [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 1, "height", "width"])],
    [helper.make_tensor_value_info("strength", TensorProto.FLOAT, [1, 1, None, None])],
    [kernels],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
onnx.save(model, Path(__file__).parent / "edges" / "sobel.onnx")
