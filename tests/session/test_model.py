"""The user's model. The verdicts come from the real CPU runtime's words."""

import os

import onnx
import pytest
from support import models

from ortboot._system.ort_install import installed_release

SOUND = models.matmul().SerializeToString()


@pytest.mark.parametrize(
    "content, words",
    [
        (b"", "is empty"),
        (b"hello, world", "is not ONNX"),
        (SOUND[:200], "truncated"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04", "PyTorch checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "lfs pull"),
        (models.matmul(ir_version=99).SerializeToString(), "is newer than this ONNX Runtime"),
        (models.matmul(opset=99).SerializeToString(), "newer opset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file(working, content, words):
    (working.home / "model.onnx").write_bytes(content)
    problem = working.error("ortboot.create_session('model.onnx')")
    assert problem["code"] == "bad-model" and words in problem["text"]


@pytest.mark.parametrize(
    "path, words", [("absent.onnx", "does not exist"), (".", "not a file"), ("", "does not exist")]
)
def test_bad_path(working, path, words):
    assert words in working.error(f"ortboot.create_session({path!r})")["text"]


def test_external_data(working):
    path = str(working.home / "model.onnx")
    onnx.save(models.matmul(), path, save_as_external_data=True, location="weights.bin")
    call = "ortboot.create_session('model.onnx')"
    assert working.run(f"tell(attempt(lambda: {call}))") is None
    (working.home / "weights.bin").unlink()
    problem = working.error(call)
    assert "lacks its external data" in problem["text"] and "weights.bin" in problem["text"]
    from_bytes = working.error("ortboot.create_session(open('model.onnx', 'rb').read())")
    assert "Pass the model as a path" in from_bytes["text"]


def test_model_proto(working):
    working.borrow_all()
    code = (
        "import onnx; tell(ortboot.create_session(onnx.load('model.onnx')).get_outputs()[0].name)"
    )
    assert working.run(code) == "y"


def test_every_missing_data_file_is_named_where_onnx_is_installed(working):
    working.borrow_all()
    path = str(working.home / "model.onnx")
    onnx.save(models.matmul(), path, save_as_external_data=True, location="weights.bin")
    (working.home / "weights.bin").unlink()
    assert "Missing: weights.bin" in working.error("ortboot.create_session('model.onnx')")["text"]


def save_with_external_data(working):
    path = str(working.home / "model.onnx")
    onnx.save(models.matmul(), path, save_as_external_data=True, location="weights.bin")
    return working.home / "weights.bin"


def test_truncated_external_data(working):
    os.truncate(save_with_external_data(working), 100)
    problem = working.error("ortboot.create_session('model.onnx')")
    assert "has external data that is truncated" in problem["text"]
    assert "file_length: 100" in problem["text"]


@pytest.mark.skipif(installed_release() < (1, 25), reason="older releases follow the link")
def test_external_data_behind_a_link(working):
    data = save_with_external_data(working)
    (working.home / "snapshot").mkdir()
    (working.home / "model.onnx").rename(working.home / "snapshot/model.onnx")
    (working.home / "snapshot/weights.bin").symlink_to(data)
    problem = working.error("ortboot.create_session('snapshot/model.onnx')")
    assert problem["code"] == "bad-model" and "outside its folder" in problem["text"]
    assert "hard-link" in problem["text"] and str(data) in problem["text"]


def test_model_over_2_gb(working):
    os.truncate(working.home / "model.onnx", 2**31)  # sparse
    problem = working.error("ortboot.create_session('model.onnx')")
    assert "over 2 GB" in problem["text"] and "external data" in problem["text"]


def test_path_that_is_not_utf_8(working):
    (working.home / "model.onnx").rename(working.home / "caf\udce9.onnx")
    assert "not UTF-8" in working.error(r"ortboot.create_session('caf\udce9.onnx')")["text"]


def test_tilde_in_the_path(working):
    code = "tell(ortboot.create_session('~/model.onnx')._model_path)"
    assert working.run(code, HOME=working.home) == str(working.home / "model.onnx")
    assert working.doctor("~/model.onnx", HOME=working.home)["ok"]
    working.write(working.home / "~/model.onnx").write_bytes(SOUND)
    assert working.run(code, HOME=working.home) == "~/model.onnx", "a folder of that name wins"


def test_model_proto_over_2_gb(working):
    """Made up, as a real one takes 6 GB to build; protobuf raises from C in the same way."""
    code = """
        import functools, types
        model = types.SimpleNamespace(SerializeToString=functools.partial(int, "too large"))
        tell(attempt(ortboot.create_session, model))
    """
    problem = working.run(code)
    assert problem["code"] == "bad-model" and "over 2 GB" in problem["text"]
