"""Why nodes are on the CPU, as released CUDA providers show it.

Loading a provider takes far longer than examining a model. So one process for each release
examines all the models, and the tests read its reports.
"""

import functools
import os
import sys
from pathlib import Path

import numpy
import pytest
from onnx import TensorProto, helper
from support import models, stub_cuda
from support.running import save_as_ort

import ortboot
from ortboot._data.releases import PLANS_KEPT

pytestmark = pytest.mark.provider
NEWEST = "1.32.0"
newest = pytest.mark.parametrize("release", [NEWEST], indirect=True)
node = helper.make_node


def after_an_abs(*nodes, weights=None, shape=(4, 4), **versions):
    """Return a model of nodes that take `a` and give `y`. The Abs puts something on the GPU."""
    nodes = [node("Abs", ["x"], ["a"]), *nodes]
    return models.build(nodes, {"x": shape}, {"y": None}, weights, **versions)


def in_type(data_type, operator, **versions):
    """Return a model that computes an operator in another type than float32."""
    return after_an_abs(
        node("Cast", ["a"], ["b"], to=data_type),
        node(operator, ["b"], ["c"]),
        node("Cast", ["c"], ["y"], to=TensorProto.FLOAT),
        **versions,
    )


def relu_in_two_types():
    return after_an_abs(
        node("Relu", ["a"], ["r"]),
        node("Cast", ["r"], ["b"], to=TensorProto.INT8),
        node("Relu", ["b"], ["c"]),
        node("Cast", ["c"], ["d"], to=TensorProto.FLOAT),
        node("AveragePool", ["d"], ["y"], kernel_shape=[2, 2]),
        shape=(1, 1, 4, 4),
        opset=14,
    )


def where_in_uint32():
    return after_an_abs(
        node("Cast", ["a"], ["mask"], to=TensorProto.BOOL),
        node("Cast", ["a"], ["values"], to=TensorProto.UINT32),
        node("Where", ["mask", "values", "values"], ["w"]),
        node("Cast", ["w"], ["y"], to=TensorProto.FLOAT),
        ir_version=10,
        opset=21,
    )


def lstm_with_clip():
    weights = {"w": numpy.ones((1, 8, 4), "float32"), "r": numpy.ones((1, 8, 2), "float32")}
    lstm = node("LSTM", ["a", "w", "r"], ["y"], hidden_size=2, clip=1.0)
    return after_an_abs(lstm, weights=weights, shape=(3, 1, 4))


def unique_of(operator, **attributes):
    return after_an_abs(
        node(operator, ["a"], ["s"], **attributes),
        node("Unique", ["s"], ["u"]),
        node("Cast", ["u"], ["y"], to=TensorProto.FLOAT),
        shape=("rows", 4),
    )


def det_in_a_branch():
    def branch(operator):
        output = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
        return helper.make_graph([node(operator, ["a"], [operator])], operator, [], [output])

    return after_an_abs(
        node("ReduceMax", ["a"], ["m"], keepdims=0),
        node("Cast", ["m"], ["c"], to=TensorProto.BOOL),
        node("If", ["c"], ["y"], then_branch=branch("Det"), else_branch=branch("Neg")),
    )


def models_for(release):
    """Return the models that are examined with a release, by name."""
    by_name = {
        "quantised": models.half_on_the_cpu(),
        "det": after_an_abs(node("Det", ["a"], ["y"])),
        "only det": models.build([node("Det", ["x"], ["y"])], {"x": (4, 4)}, {"y": ()}),
        "relu in two types": relu_in_two_types(),
        "lstm with clip": lstm_with_clip(),
        "shape arithmetic": models.with_shape_arithmetic(),
        "fixed width": models.pooling(opset=17),
        "free width": models.pooling(opset=17, width="width"),
    }
    if release == "1.23.2":
        transpose = node("Transpose", ["a"], ["y"])
        by_name["transpose at 22"] = after_an_abs(transpose, ir_version=9, opset=22)
    if release == NEWEST:
        float8 = TensorProto.FLOAT8E4M3FNUZ
        by_name["pooling at 22"] = models.pooling(opset=22)
        by_name["pooling at 21"] = models.pooling(opset=21)
        by_name["where in uint32"] = where_in_uint32()
        by_name["cast to float8"] = in_type(float8, "Transpose", ir_version=10, opset=21)
        by_name["unique of a shape"] = unique_of("Shape")
        by_name["unique of data"] = unique_of("Cast", to=TensorProto.INT64)
        by_name["det in float16"] = in_type(TensorProto.FLOAT16, "Det")
        by_name["det in a branch"] = det_in_a_branch()
    return by_name


def diagnose_all(names):
    """Return the JSON and the text for each model with onnx, and then for some without it."""
    sys.modules["uwsgi"] = sys  # Under uWSGI, the doctor starts no child.
    reports = {name: ortboot.diagnose(f"{name}.onnx") for name in names}
    for name in ("only det", "det", "shape arithmetic", "fixed width"):
        reports[f"{name}.ort"] = ortboot.diagnose(save_as_ort(f"{name}.onnx"))
    reports["bytes of .ort"] = ortboot.diagnose(Path("only det.ort").read_bytes())
    sys.modules["onnx"] = None
    for name in {"pooling at 22", "free width"} & set(names):
        reports[f"{name}, without onnx"] = ortboot.diagnose(f"{name}.onnx")
    return {name: {**report.to_dict(), "text": str(report)} for name, report in reports.items()}


@pytest.fixture(scope="module")
def reports_of_release(installed_release, tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def examine(release):
        provider = stub_cuda.use(installed_release(release), tmp_path_factory.mktemp("models"))
        by_name = models_for(release)
        for name, model in by_name.items():
            models.save(model, provider, f"{name}.onnx")
        names = list(by_name)
        return provider.run(lambda: diagnose_all(names))

    return examine


@pytest.fixture
def reports(reports_of_release, release):
    return reports_of_release(release)


def causes(report):
    assert report["ok"], report["problems"]
    rows = report["cpu_operators"]
    return {(row["operator"], row["count"], row["cause"], row["costly"]) for row in rows}


def costly(report):
    assert report["ok"], report["problems"]
    return [row for row in report["cpu_operators"] if row["costly"]]


@newest
def test_opset_and_that_the_remedy_works(reports):
    [row] = costly(reports["pooling at 22"])
    assert (row["operator"], row["cause"], row["newest_opset"]) == ("MaxPool", "opset", 21)
    assert costly(reports["pooling at 21"]) == []


@newest
def test_only_strict_fails_and_only_for_a_costly_node(provider):
    slow = models.save(models.pooling(opset=22), provider)
    done = provider.cli("doctor", slow, "--strict")
    assert done.returncode == 1
    assert "MaxPool 1: CUDA has no kernel for it at opset 22." in done.stdout
    assert "The newest with one is opset 21." in done.stdout
    assert provider.cli("doctor", slow).returncode == 0

    # This one has nodes on the CPU too, and free dimensions.
    harmless = models.save(models.with_shape_arithmetic(), provider)
    assert provider.cli("doctor", harmless, "--strict").returncode == 0


@pytest.mark.parametrize("release", ["1.23.2"], indirect=True)
def test_opset_is_that_of_the_installed_release(reports):
    [row] = reports["transpose at 22"]["cpu_operators"]
    assert (row["operator"], row["cause"], row["newest_opset"]) == ("Transpose", "opset", 20)


def test_quantisation(reports):
    assert causes(reports["quantised"]) == {("DynamicQuantizeLinear", 1, "quantisation", True)}


def test_no_kernel_at_all(reports):
    assert causes(reports["det"]) == {("Det", 1, "no-kernel", True)}


def test_model_that_is_all_on_the_cpu(reports):
    assert causes(reports["only det"]) == {("Det", 1, "no-kernel", True)}


def test_nodes_of_an_ort_file_are_counted(reports):
    for name in ("only det.ort", "bytes of .ort"):
        assert reports[name]["placement"]["cpu"] == {"(all)": 1}
        assert causes(reports[name]) == {("Det", 1, "unknown", True)}
    assert sum(reports["fixed width.ort"]["placement"]["gpu"].values()) == 3
    assert causes(reports["shape arithmetic.ort"]) == causes(reports["shape arithmetic"])


def test_ort_file_that_lacks_copies_is_pointed_out(reports):
    assert [name for name in reports if "would crash" in reports[name]["text"]] == ["det.ort"]


def test_data_type_among_nodes_with_no_names(reports):
    [row] = reports["relu in two types"]["cpu_operators"]
    assert (row["operator"], row["count"], row["cause"]) == ("Relu", 1, "data-type")
    assert "in int8" in row["message"] and row["remedy"] == "Compute it in float32."


@newest
@pytest.mark.parametrize(
    "model, cause, words",
    [
        ("where in uint32", "data-type", "in uint32"),  # It is not the type of the first input.
        ("cast to float8", "unknown", "this opset and data type"),  # It is that of the output.
    ],
)
def test_type_is_not_taken_for_an_operator_without_any_kernel(reports, model, cause, words):
    messages = {row["cause"]: row["message"] for row in reports[model]["cpu_operators"]}
    assert words in messages[cause] and "no-kernel" not in messages


def test_attributes(reports):
    assert causes(reports["lstm with clip"]) == {("LSTM", 1, "attributes", True)}


def test_shape_arithmetic_is_harmless(reports):
    expected = {(operator, 1, "shape", False) for operator in ("Gather", "Mul", "Concat")}
    assert causes(reports["shape arithmetic"]) == expected


@newest
def test_operator_without_a_kernel_is_harmless_only_on_a_shape(reports):
    assert ("Unique", 1, "shape", False) in causes(reports["unique of a shape"])
    assert ("Unique", 1, "no-kernel", True) in causes(reports["unique of data"])


@newest
def test_nodes_that_onnx_runtime_added(reports):
    """The CPU has no float16 kernel for Det, so ONNX Runtime adds a Cast."""
    expected = {("Det", 1, "no-kernel", True), ("Cast", 1, "added", False)}
    assert causes(reports["det in float16"]) == expected


@newest
def test_node_in_a_branch(reports):
    assert causes(reports["det in a branch"]) == {("Det", 1, "no-kernel", True)}


@newest
def test_without_onnx_the_node_is_still_costly_and_the_extra_is_named(reports):
    [row] = costly(reports["pooling at 22, without onnx"])
    assert (row["operator"], row["cause"]) == ("MaxPool", "unknown")
    assert "extra `onnx`" in row["remedy"]


@pytest.mark.parametrize(
    ("release", "opening"),
    [("1.23.2", "If the model has convolutions"), (NEWEST, "The model's convolutions")],
    indirect=["release"],
)
def test_note_on_changing_shapes_without_onnx(reports, opening):
    """Before 1.24, ONNX Runtime does not name the operators of a model that is all on the GPU."""
    text = reports["free width, without onnx"]["text"]
    assert opening in text and "from x [1, 32, 64, width]" in text
    assert "shapes='changing'" in text and "That needs onnx (`" in text


def keeps_plans_of(count):
    """Return whether a session runs that many shapes again without asking cuDNN for a plan."""
    session = ortboot.create_session("model.onnx", shapes="fixed")
    feeds = [{"x": numpy.ones((1, 32, 64, 2 * n + 2), "float32")} for n in range(count)]
    for feed in feeds:
        session.run(None, feed)

    is_old = sys.modules["onnxruntime"].__version__ < "1.20"
    planner = "GetConvolutionForwardAlgorithm_v7" if is_old else "BackendGetAttribute"
    os.environ["STUB_FAIL"] = f"cudnn{planner} 5000"
    try:
        for feed in feeds:
            session.run(None, feed)
    except Exception:
        return False
    finally:
        del os.environ["STUB_FAIL"]
    return True


def test_note_on_changing_shapes_is_what_the_release_does(reports, provider):
    assert "free dimensions" not in reports["fixed width"]["text"]
    text = reports["free width"]["text"]
    assert "from x [1, 32, 64, width]" in text and costly(reports["free width"]) == []

    # These counts lie on both sides of each limit that a note can claim.
    counts = (1, 2, PLANS_KEPT, PLANS_KEPT + 1, 12)
    models.save(models.pooling(opset=17, width="width"), provider)
    kept = provider.run(lambda: max(filter(keeps_plans_of, counts)))
    words = {1: "differs from the last", PLANS_KEPT: "keeps only 8 shapes", 12: "keeps them all"}
    assert words[kept] in text


@newest
def test_diagnose_takes_the_programs_options(provider):
    def program():
        # An address means nothing in the child, where calling this one would be a crash.
        addresses = {"gpu_external_alloc": 8, "gpu_external_free": 8, "user_compute_stream": 8}
        plain = ortboot.diagnose("model.onnx", provider_options=addresses)
        graph = ortboot.diagnose("model.onnx", provider_options={"enable_cuda_graph": True})
        operators = [each.operator for each in plain.costly_operators]
        return plain.ok, operators, [problem.code for problem in graph.problems]

    models.save(models.pooling(opset=22), provider)
    assert provider.run(program) == [True, ["MaxPool"], []]
