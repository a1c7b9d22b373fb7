"""Reading a model's graph, which the doctor can do without."""

import pytest
from support import models

from ortboot._doctor import graph


def test_model_that_onnx_cannot_read_has_no_graph(tmp_path):
    assert graph.read(b"\xff not a model") is None
    assert graph.read(str(tmp_path / "absent.onnx")) is None


def test_bug_of_ortboots_own_is_not_taken_for_such_a_model(monkeypatch):
    monkeypatch.setattr(graph, "all_graphs", lambda proto: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        graph.read(models.absolute().SerializeToString())


@pytest.mark.parametrize("width, is_free", [(64, False), ("width", True)])
def test_convolution_of_free_shape(width, is_free):
    model = models.pooling(opset=17, width=width).SerializeToString()
    assert graph.read(model).has_convolution_of_free_shape() == is_free
