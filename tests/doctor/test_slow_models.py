"""Why nodes are on the CPU, as released CUDA providers show it."""

import numpy
import pytest
from onnx import TensorProto, helper
from support import models

from ortboot._data.releases import PLANS_KEPT

pytestmark = pytest.mark.provider
newest = pytest.mark.parametrize("release", ["1.32.0"], indirect=True)
node = helper.make_node


def causes(provider, model):
    report = provider.doctor(models.save(model, provider))
    assert report["ok"], report["problems"]
    rows = report["cpu_operators"]
    return {(row["operator"], row["count"], row["cause"], row["costly"]) for row in rows}


def after_an_abs(*nodes, weights=None, shape=(4, 4), **versions):
    """So that something is on the GPU. The nodes take `a` and give `y`."""
    nodes = [node("Abs", ["x"], ["a"]), *nodes]
    return models.build(nodes, {"x": shape}, {"y": None}, weights, **versions)


def in_type(kind, operator, **attributes):
    return (
        node("Cast", ["a"], ["b"], to=kind),
        node(operator, ["b"], ["c"], **attributes),
        node("Cast", ["c"], ["y"], to=TensorProto.FLOAT),
    )


@newest
def test_opset_and_that_the_remedy_works(provider):
    model = models.save(models.pooling(opset=22), provider)
    done = provider.cli("doctor", model, "--strict")
    assert (
        done.returncode == 1 and "MaxPool 1: CUDA has no kernel for it at opset 22." in done.stdout
    )
    assert "The newest with one is opset 21." in done.stdout
    assert provider.cli("doctor", model).returncode == 0

    [costly] = [row for row in provider.doctor(model)["cpu_operators"] if row["costly"]]
    model = models.save(models.pooling(opset=costly["newest_opset"]), provider)
    assert provider.cli("doctor", model, "--strict").returncode == 0


@pytest.mark.parametrize("release", ["1.23.2"], indirect=True)
def test_opset_is_that_of_the_installed_release(provider):
    model = after_an_abs(node("Transpose", ["a"], ["y"]), ir_version=9, opset=22)
    [row] = provider.doctor(models.save(model, provider))["cpu_operators"]
    assert (row["operator"], row["cause"], row["newest_opset"]) == ("Transpose", "opset", 20)


def test_quantisation(provider):
    expected = {("DynamicQuantizeLinear", 1, "quantisation", True)}
    assert causes(provider, models.half_on_the_cpu()) == expected


def test_no_kernel_at_all(provider):
    model = after_an_abs(node("Det", ["a"], ["y"]))
    assert causes(provider, model) == {("Det", 1, "no-kernel", True)}


def test_model_that_is_all_on_the_cpu(provider):
    model = models.build([node("Det", ["x"], ["y"])], {"x": (4, 4)}, {"y": ()})
    assert causes(provider, model) == {("Det", 1, "no-kernel", True)}


def test_data_type_among_nodes_with_no_names(provider):
    pool = {"kernel_shape": [2, 2]}
    model = after_an_abs(
        node("Relu", ["a"], ["r"]),
        node("Cast", ["r"], ["b"], to=TensorProto.INT8),
        node("Relu", ["b"], ["c"]),
        node("Cast", ["c"], ["d"], to=TensorProto.FLOAT),
        node("AveragePool", ["d"], ["y"], **pool),
        shape=(1, 1, 4, 4),
        opset=14,
    )
    [row] = provider.doctor(models.save(model, provider))["cpu_operators"]
    assert (row["operator"], row["count"], row["cause"]) == ("Relu", 1, "data-type")
    assert "in int8" in row["message"] and row["remedy"] == "Compute it in float32."


@newest
@pytest.mark.parametrize(
    "nodes, cause, words",
    [
        (
            [
                node("Cast", ["a"], ["mask"], to=TensorProto.BOOL),
                node("Cast", ["a"], ["text"], to=TensorProto.UINT32),
                node("Where", ["mask", "text", "text"], ["w"]),
                node("Cast", ["w"], ["y"], to=TensorProto.FLOAT),
            ],
            "data-type",
            "in uint32",
        ),
        (in_type(TensorProto.FLOAT8E4M3FNUZ, "Transpose"), "unknown", "this opset and data type"),
    ],
    ids=["not the first input's", "the output's"],
)
def test_type_is_not_taken_for_an_operator_without_any_kernel(provider, nodes, cause, words):
    report = provider.doctor(models.save(after_an_abs(*nodes, ir_version=10, opset=21), provider))
    said = {row["cause"]: row["message"] for row in report["cpu_operators"]}
    assert words in said[cause] and "no-kernel" not in said


def test_attributes(provider):
    weights = {"w": numpy.ones((1, 8, 4), "float32"), "r": numpy.ones((1, 8, 2), "float32")}
    lstm = node("LSTM", ["a", "w", "r"], ["y"], hidden_size=2, clip=1.0)
    model = after_an_abs(lstm, weights=weights, shape=(3, 1, 4))
    assert causes(provider, model) == {("LSTM", 1, "attributes", True)}


def test_shape_arithmetic_is_harmless(provider):
    expected = {(operator, 1, "shape", False) for operator in ("Gather", "Mul", "Concat")}
    assert causes(provider, models.with_shape_arithmetic()) == expected
    assert provider.cli("doctor", "model.onnx", "--strict").returncode == 0


@newest
@pytest.mark.parametrize(
    "source, cause, costly", [("Shape", "shape", False), ("Cast", "no-kernel", True)]
)
def test_operator_without_a_kernel_is_harmless_on_a_shape(provider, source, cause, costly):
    model = after_an_abs(
        node(source, ["a"], ["s"], **({"to": TensorProto.INT64} if source == "Cast" else {})),
        node("Unique", ["s"], ["u"]),
        node("Cast", ["u"], ["y"], to=TensorProto.FLOAT),
        shape=("rows", 4),
    )
    assert ("Unique", 1, cause, costly) in causes(provider, model)


@newest
def test_nodes_that_onnx_runtime_added(provider):
    """The CPU has no float16 kernel for it, so it gets a Cast."""
    model = after_an_abs(*in_type(TensorProto.FLOAT16, "Det"))
    assert causes(provider, model) == {("Det", 1, "no-kernel", True), ("Cast", 1, "added", False)}


@newest
def test_node_in_a_branch(provider):
    def branch(operator):
        output = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
        return helper.make_graph([node(operator, ["a"], [operator])], operator, [], [output])

    model = after_an_abs(
        node("ReduceMax", ["a"], ["m"], keepdims=0),
        node("Cast", ["m"], ["c"], to=TensorProto.BOOL),
        node("If", ["c"], ["y"], then_branch=branch("Det"), else_branch=branch("Neg")),
    )
    assert causes(provider, model) == {("Det", 1, "no-kernel", True)}


@newest
def test_without_onnx_it_still_fails_and_names_the_extra(provider):
    models.save(models.pooling(opset=22), provider)
    [(operator, cause, remedy)] = provider.run("""
        sys.frozen, sys.modules["onnx"] = True, None  # so that this process is the one to look
        report = ortboot.diagnose("model.onnx")
        tell([[each.operator, each.cause, each.remedy] for each in report.costly_operators])
    """)
    assert (operator, cause) == ("MaxPool", "unknown") and "extra `onnx`" in remedy


@pytest.mark.parametrize(
    ("release", "opening"),
    [("1.23.2", "If the model has convolutions"), ("1.32.0", "The model's convolutions")],
    indirect=["release"],
)
def test_note_on_changing_shapes_without_onnx(provider, opening):
    """Before 1.24, ONNX Runtime does not name the operators of a model that is all on the GPU."""
    models.save(models.pooling(opset=17, width="width"), provider)
    text = provider.run("""
        sys.frozen, sys.modules["onnx"] = True, None
        tell(str(ortboot.diagnose("model.onnx")))
    """)
    assert opening in text and "from x [1, 32, 64, width]" in text


def test_note_on_changing_shapes_is_what_the_release_does(provider, release):
    fixed = models.save(models.pooling(opset=17), provider, "fixed.onnx")
    free = models.save(models.pooling(opset=17, width="width"), provider)
    assert "free dimensions" not in provider.cli("doctor", fixed).stdout
    screen = provider.cli("doctor", free, "--strict")
    assert screen.returncode == 0 and "from x [1, 32, 64, width]" in screen.stdout

    kept = provider.run("""
        import numpy
        def keeps(count):
            options = {"cudnn_conv_algo_search": "heuristic"}
            session = ortboot.create_session("model.onnx", provider_options=options)
            feeds = [{"x": numpy.ones((1, 32, 64, 2 * n + 2), "float32")} for n in range(count)]
            for feed in feeds: session.run(None, feed)
            old = sys.modules["onnxruntime"].__version__ < "1.20"
            asking = "GetConvolutionForwardAlgorithm_v7" if old else "BackendGetAttribute"
            os.environ["STUB_FAIL"] = f"cudnn{asking} 5000"
            try:
                for feed in feeds: session.run(None, feed)
                return True
            except Exception: return False
            finally: del os.environ["STUB_FAIL"]
        tell(max(filter(keeps, range(1, 13))))
    """)
    words = {1: "differs from the last", PLANS_KEPT: "keeps only 8 shapes", 12: "keeps them all"}
    assert words[kept] in screen.stdout


@newest
def test_diagnose_takes_the_programs_options(provider):
    models.save(models.pooling(opset=22), provider)
    plain, graph, device = provider.run("""
        def ask(**options): return ortboot.diagnose("model.onnx", provider_options=options)
        # An address means nothing in the child, where calling this one would be a crash.
        plain = ask(gpu_external_alloc=8, gpu_external_free=8, user_compute_stream=8)
        tell([[plain.ok, [each.operator for each in plain.costly_operators]],
              [problem.code for problem in ask(enable_cuda_graph=True).problems],
              ask(device_id=1).device_id])
    """)
    assert (plain, graph, device) == ([True, ["MaxPool"]], ["bad-option"], 1)
