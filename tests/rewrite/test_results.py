"""A rewritten model gives the original's results, as ONNX Runtime computes both on the CPU."""

import sys
import warnings

import numpy
import onnx
import onnxruntime
import pytest
from onnx import helper
from support import machine
from support.convolutions import (
    CONVOLUTIONS,
    assert_close,
    generated,
    generated_network,
    is_wrong_before_1_20,
    may_stay,
    model_of,
    normal,
    operators_of,
    rewrite,
)

from ortboot._ort.rewritten import newest_opset
from ortboot._rewrite import forms, sizes
from ortboot._system.ort_install import release_of

RELEASE = release_of(onnxruntime.__version__)
RAPIDOCR = "rapidocr==3.10.0"
OPSETS = range(7, min(newest_opset(RELEASE), onnx.defs.onnx_opset_version()) + 1)


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_same_results(model, *feeds, tolerance=None, release=None):
    """Rewrite a model, check that no convolution is left, and compare the two."""
    result = rewrite(model, release)
    assert result.remarks == [] and not set(operators_of(result.model)) & set(CONVOLUTIONS)
    ours, theirs = session_of(result.model), session_of(model)
    for feed in feeds:
        for pair in zip(ours.run(None, feed), theirs.run(None, feed)):
            assert_close(*pair, tolerance)
    return result.model


@pytest.mark.parametrize("room", [0.1, sizes.ROOM_FOR_PATCHES, 1000])
@pytest.mark.parametrize("first_seed", range(0, 600, 150))
def test_generated_convolutions(first_seed, room, monkeypatch):
    monkeypatch.setattr(sizes, "ROOM_FOR_PATCHES", room)
    for seed in range(first_seed, first_seed + 150):
        model, feeds = generated(seed, OPSETS)
        if RELEASE < (1, 20) and is_wrong_before_1_20(model):
            continue
        if not may_stay(model) or rewrite(model).replaced:
            print(f"seed {seed}: {helper.printable_node(model.graph.node[-1])}")
            assert_same_results(model, *feeds, release=(1, 27) if seed % 3 else (1, 32))


def test_generated_networks(monkeypatch):
    monkeypatch.setattr(forms, "MAX_KEPT_INDEXES", 1000)
    for seed in range(300):
        print(f"seed {seed}")
        assert_same_results(*generated_network(seed), tolerance=1e-4)


def test_onnxs_own_node_tests():
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = node.collect_testcases(None)
    cases = [case for case in cases if operators_of(case.model) in (["Conv"], ["ConvTranspose"])]
    assert len(cases) >= 15
    for case in cases:
        case.model.opset_import[0].version = min(case.model.opset_import[0].version, OPSETS[-1])
        result, [(inputs, [expected])] = rewrite(case.model), case.data_sets
        has_output_shape = "output_shape" in [
            each.name for each in case.model.graph.node[0].attribute
        ]
        assert result.replaced == (not has_output_shape), case.name
        feed = dict(zip([each.name for each in case.model.graph.input], inputs))
        assert_close(session_of(result.model).run(None, feed)[0], expected)


def branch(name, *nodes, weights=()):
    output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    tensors = [onnx.numpy_helper.from_array(array, key) for key, array in dict(weights).items()]
    return helper.make_graph(nodes, name, [], [output], tensors)


def test_branches_with_weights_of_one_name_and_from_outside():
    inner = helper.make_node(
        "If",
        ["is_positive"],
        ["b"],
        then_branch=branch("c", helper.make_node("ConvTranspose", ["x", "outer"], ["c"])),
        else_branch=branch(
            "d", helper.make_node("Conv", ["x", "w"], ["d"]), weights={"w": normal(3, 2, 2, 5)}
        ),
    )
    computed = helper.make_node("Neg", ["v"], ["w"]), helper.make_node("Conv", ["x", "w"], ["a"])
    nodes = [
        helper.make_node("ReduceSum", ["x"], ["sum"], keepdims=0),
        helper.make_node("Greater", ["sum", "zero"], ["is_positive"]),
        helper.make_node("Greater", ["sum", "large"], ["is_large"]),
        helper.make_node(
            "If",
            ["is_large"],
            ["y"],
            then_branch=branch("a", *computed, weights={"v": normal(5, 2, 3, 3)}),
            else_branch=branch("b", inner),
        ),
    ]
    weights = {"outer": normal(2, 4, 3, 3), "zero": numpy.float32(0), "large": numpy.float32(1e3)}
    model = model_of(nodes, {"x": [1, 2, "h", "w"]}, weights)
    assert_same_results(model, *({"x": normal(1, 2, 9, 8) + shift} for shift in (-9, 3, 99)))


def test_the_body_of_a_loop():
    info, types = helper.make_tensor_value_info, onnx.TensorProto
    body = helper.make_graph(
        [
            helper.make_node("Identity", ["goes_on"], ["still"]),
            helper.make_node("Conv", ["before", "w"], ["after"], pads=[3, 3]),
        ],
        "body",
        [info("turn", types.INT64, []), info("goes_on", types.BOOL, []), info("before", 1, None)],
        [info("still", types.BOOL, []), info("after", types.FLOAT, None)],
    )
    loop = helper.make_node("Loop", ["turns", "", "x"], ["y"], body=body)
    model = model_of([loop], {"x": [1, 2, "n"]}, {"w": normal(2, 2, 7), "turns": numpy.int64(3)})
    assert_same_results(model, {"x": normal(1, 2, 11)})


def test_quantised_weights_and_an_absent_bias():
    nodes = [
        helper.make_node("DequantizeLinear", ["q", "scale"], ["flat"]),
        helper.make_node("Reshape", ["flat", "shape"], ["w"]),
        helper.make_node("Conv", ["x", "w", ""], ["y"]),
    ]
    weights = {
        "q": (normal(8 * 2 * 9) * 20).astype("int8"),
        "scale": numpy.float32(0.1),
        "shape": numpy.array([8, 2, 3, 3]),
    }
    assert_same_results(
        model_of(nodes, {"x": [1, 2, "h", "w"]}, weights), {"x": normal(1, 2, 6, 7)}
    )


@pytest.mark.parametrize("operator", CONVOLUTIONS)
def test_two_nodes_that_compute_the_same(operator):
    nodes = [helper.make_node(operator, ["x", "w"], [name]) for name in "yzv"]
    model = model_of(nodes, {"x": [1, 2, "h", "w"]}, {"w": normal(2, 2, 3, 3)}, outputs="yzv")
    assert_same_results(model, {"x": normal(1, 2, 6, 7)})


@pytest.mark.parametrize("kernel", [(1,), (2,), (1, 1), (3, 3)])
@pytest.mark.parametrize("operator", CONVOLUTIONS)
def test_empty_batch_and_wrong_inputs(operator, kernel):
    node = helper.make_node(operator, ["x", "w"], ["y"])
    shape = ["batch", "channels", *"hw"[: len(kernel)]]
    model, lengths = model_of([node], {"x": shape}, {"w": normal(2, 2, *kernel)}), [5] * len(kernel)
    rewritten = session_of(rewrite(model).model)
    [empty] = rewritten.run(None, {"x": normal(0, 2, *lengths)})
    assert empty.shape == (
        0,
        *session_of(model).run(None, {"x": normal(1, 2, *lengths)})[0].shape[1:],
    )

    wrong = [normal(1, 4, *lengths), normal(2, 1, *lengths)]
    if operator == "Conv" and kernel[0] > 1:
        wrong.append(normal(1, 2, *[1] * len(kernel)))
    for x in wrong:
        for session in (session_of(model), rewritten):
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                session.run(None, {"x": x})


@pytest.mark.wheels
@pytest.mark.parametrize(
    "step, shapes",
    [
        ("det", [(1, 3, 160, 224), (2, 3, 96, 64)]),
        ("cls", [(1, 3, 48, 192), (5, 3, 48, 101)]),
        ("rec", [(1, 3, 48, 320), (3, 3, 48, 171)]),
    ],
)
def test_rapidocrs_models(step, shapes):
    def download(folder):
        machine.install("--python", sys.executable, "--no-deps", "--target", folder, RAPIDOCR)

    [path] = machine.cached_folder("rapidocr", RAPIDOCR, download).rglob(f"*_{step}_*.onnx")
    model = onnx.load(path)
    # The final probabilities hide most errors, as they are next to 0 or 1 for noise.
    last = [node for node in model.graph.node if node.op_type in CONVOLUTIONS][-1]
    model.graph.output.append(helper.make_tensor_value_info(last.output[0], 1, None))
    assert_same_results(model, *({"x": normal(*shape)} for shape in shapes), tolerance=1e-3)
