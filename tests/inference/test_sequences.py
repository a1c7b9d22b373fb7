"""Generated sequences of calls give the same on ortboot's sessions as on plain ONNX Runtime's."""

import pytest
from onnx import helper
from support import models
from support.running import calls_of, compare_sequences

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def drawing_model():
    """Return a model whose second output shows each run that the caller has not asked for."""
    nodes = [
        helper.make_node("Flatten", ["x"], ["y"]),
        helper.make_node("RandomUniform", [], ["drawn"], shape=[2], seed=1.0),
    ]
    return models.build(nodes, {"x": ("rows", "columns")}, {"y": None, "drawn": None})


@pytest.mark.provider
@pytest.mark.parametrize("release", ["1.23.2", "1.32.0"], indirect=True)
def test_on_the_real_provider(copying, monkeypatch):
    compare_sequences(copying, CUDA, ["default", "graphs", "patch", "patch with graphs"])
    monkeypatch.chdir(copying.home)
    assert len(calls_of("launch")) > 10


def test_on_the_cpu(world):
    models.save(drawing_model(), world)
    compare_sequences(world.add_cpu_ort(), CPU, ["default", "patch"])
