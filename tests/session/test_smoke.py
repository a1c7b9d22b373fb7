"""The smoke model, on the CPU wheel dressed up as a GPU wheel."""

import onnx
import pytest
from support import smoke_models
from support.cases import errors_under

import ortboot
from ortboot._session import smoke


def create():
    return ortboot.create_session("model.onnx")


@pytest.mark.parametrize(
    "conv, operators", [(True, ["Conv", "MatMul", "Abs"]), (False, ["MatMul", "Abs"])]
)
def test_smoke_model_is_what_its_generator_makes(conv, operators):
    shipped = onnx.load_from_string(smoke.WITH_CONV if conv else smoke.WITHOUT_CONV)
    onnx.checker.check_model(shipped, full_check=True)
    assert shipped == smoke_models.build(conv)
    assert (shipped.ir_version, shipped.opset_import[0].version) == (6, 11)
    assert [node.op_type for node in shipped.graph.node] == operators


def test_result_is_compared(working):
    for problem in errors_under(working, create, [{"FAKE_ORT": "wrong"}, {"FAKE_ORT": "nan"}]):
        assert problem["code"] == "smoke-failed" and "result is wrong" in problem["text"]


def test_right_result_from_the_cpu_is_no_proof(working):
    problem = working.error(create, FAKE_ORT="nodes-on-cpu")
    assert problem["code"] == "cpu-fallback" and "assigned to the default CPU" in problem["text"]


def test_right_result_from_the_cpu_is_no_proof_where_only_a_profile_tells(world):
    problem = world.add_ort(version="1.15.1").add_wheels().add_driver().error(create)
    assert problem["text"] == "[cpu-fallback] ONNX Runtime ran the smoke model on the CPU."
