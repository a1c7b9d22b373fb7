"""The generator of the smoke models. Run it to print them, for ortboot/_session/smoke.py."""

from onnx import TensorProto, helper

from ortboot._session import smoke


def build(conv):
    def value(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    nodes = [helper.make_node("Conv", ["x", "w"], ["c"], pads=[1, 1, 1, 1])] if conv else []
    nodes += [
        helper.make_node("MatMul", ["c" if conv else "x", "m"], ["p"]),
        helper.make_node("Abs", ["p"], ["y"]),
    ]
    inputs = [value(name, shape) for name, shape in smoke.SHAPES.items() if conv or name != "w"]
    graph = helper.make_graph(nodes, "ortboot-smoke", inputs, [value("y", smoke.SHAPES["x"])])
    return helper.make_model(graph, ir_version=6, opset_imports=[helper.make_opsetid("", 11)])


def assignment(name, data):
    rows = [f'    "{data[at : at + 44].hex()}"\n' for at in range(0, len(data), 44)]
    return f"{name} = bytes.fromhex(\n{''.join(rows)})\n"


if __name__ == "__main__":
    names = {"WITH_CONV": True, "WITHOUT_CONV": False}
    parts = [assignment(name, build(conv).SerializeToString()) for name, conv in names.items()]
    print("".join(parts), end="")
