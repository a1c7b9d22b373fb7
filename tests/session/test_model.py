"""The user's model. The verdicts come from the real CPU runtime's words."""

import functools
import os
import types
from pathlib import Path

import onnx
import pytest
from support import models
from support.inside import attempt

import ortboot
from ortboot._system.ort_install import installed_release

SOUND = models.matmul().SerializeToString()


def errors_of(machine, paths):
    """Return the error for each model's path, all from one process."""
    return machine.run(lambda: [attempt(ortboot.create_session, path) for path in paths])


def save_with_external_data(machine):
    path = str(machine.home / "model.onnx")
    onnx.save(models.matmul(), path, save_as_external_data=True, location="weights.bin")
    return machine.home / "weights.bin"


def test_bad_files(working):
    contents = {
        "is empty": b"",
        "is not ONNX": b"hello, world",
        "truncated": SOUND[:200],
        "web page": b"<!DOCTYPE html>",
        "PyTorch checkpoint": b"PK\x03\x04",
        "lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
        "is newer than this ONNX Runtime": models.matmul(ir_version=99).SerializeToString(),
        "newer opset": models.matmul(opset=99).SerializeToString(),
    }
    paths = [f"{number}.onnx" for number in range(len(contents))]
    for path, content in zip(paths, contents.values()):
        (working.home / path).write_bytes(content)
    for words, problem in zip(contents, errors_of(working, paths)):
        assert problem["code"] == "bad-model" and words in problem["text"]


def test_bad_paths(working):
    (working.home / "caf\udce9.onnx").write_bytes(SOUND)
    paths = {
        "absent.onnx": "does not exist",
        "": "does not exist",
        ".": "not a file",
        "caf\udce9.onnx": "not UTF-8",
    }
    for words, problem in zip(paths.values(), errors_of(working, list(paths))):
        assert words in problem["text"]


def test_external_data(working):
    def program():
        whole = attempt(ortboot.create_session, "model.onnx")
        os.truncate("weights.bin", 100)
        truncated = attempt(ortboot.create_session, "model.onnx")
        os.remove("weights.bin")
        absent = attempt(ortboot.create_session, "model.onnx")
        from_bytes = attempt(ortboot.create_session, Path("model.onnx").read_bytes())
        return whole, truncated["text"], absent["text"], from_bytes["text"]

    save_with_external_data(working)
    whole, truncated, absent, from_bytes = working.run(program)
    assert whole is None
    assert "has external data that is truncated" in truncated and "file_length: 100" in truncated
    assert "lacks its external data" in absent and "weights.bin" in absent
    assert "Pass the model as a path" in from_bytes


def test_model_proto(working):
    def program():
        import onnx

        return ortboot.create_session(onnx.load("model.onnx")).get_outputs()[0].name

    working.borrow_all()
    assert working.run(program) == "y"


def test_every_missing_data_file_is_named_where_onnx_is_installed(working):
    working.borrow_all()
    save_with_external_data(working).unlink()
    [problem] = errors_of(working, ["model.onnx"])
    assert "Missing: weights.bin" in problem["text"]


@pytest.mark.skipif(installed_release() < (1, 25), reason="older releases follow the link")
def test_external_data_behind_a_link(working):
    data = save_with_external_data(working)
    (working.home / "snapshot").mkdir()
    (working.home / "model.onnx").rename(working.home / "snapshot/model.onnx")
    (working.home / "snapshot/weights.bin").symlink_to(data)
    [problem] = errors_of(working, ["snapshot/model.onnx"])
    assert problem["code"] == "bad-model" and "outside its folder" in problem["text"]
    assert "hard-link" in problem["text"] and str(data) in problem["text"]


def test_model_over_2_gb(working):
    os.truncate(working.home / "model.onnx", 2**31)  # The file is sparse.
    [problem] = errors_of(working, ["model.onnx"])
    assert "over 2 GB" in problem["text"] and "external data" in problem["text"]


def test_model_proto_over_2_gb(working):
    """The model is made up, as a real one takes 6 GB to build. protobuf too raises from C."""

    def program():
        serialize = functools.partial(int, "too large")
        ortboot.create_session(types.SimpleNamespace(SerializeToString=serialize))

    problem = working.error(program)
    assert problem["code"] == "bad-model" and "over 2 GB" in problem["text"]


def test_tilde_in_the_path(working):
    def program():
        expanded = ortboot.create_session("~/model.onnx")._model_path
        os.mkdir("~")
        os.link("model.onnx", "~/model.onnx")
        return expanded, ortboot.create_session("~/model.onnx")._model_path

    assert working.doctor("~/model.onnx", HOME=working.home)["ok"]
    expanded, literal = working.run(program, HOME=working.home)
    assert expanded == str(working.home / "model.onnx")
    assert literal == "~/model.onnx", "a folder of that name wins"
