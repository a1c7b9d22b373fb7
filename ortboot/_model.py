"""The user's model: the forms it may take, and why ONNX Runtime would not load it."""

from __future__ import annotations

import os
from typing import Any

from . import _host, _shell
from ._errors import OrtbootError, error

# What a file starts with when a download has gone wrong or the format is another one.
IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model that it points to",
    b"<": "is a web page, not ONNX; the download probably failed",
    b"{": "is JSON, not ONNX",
    b"PK\x03\x04": "is a zip archive or a PyTorch checkpoint, not ONNX",
    b"\x80\x02": "is a Python pickle, not ONNX",
    b"\x1f\x8b": "is compressed with gzip",
}
# ONNX Runtime's words, in lower case, and what they say about the model.
VERDICTS = {
    "unsupported model ir version": "is newer than this ONNX Runtime reads",
    "unknown model file format version": "is newer than this ONNX Runtime reads",
    "till opset": "uses a newer opset than this ONNX Runtime reads",
    "protobuf parsing failed": "is not ONNX, or is truncated",
    "does not have a graph": "is not ONNX, or is truncated",
    "no graph was found": "is not ONNX, or is truncated",
    "external data": "lacks its external data",
    "external initializer": "lacks its external data",
    "getfilelength": "lacks its external data",
    "no such file": "lacks its external data",  # the model's own file has been checked by then
}


def as_source(model: Any) -> str | bytes:
    if isinstance(model, (str, os.PathLike)):
        return os.fsdecode(model)
    if isinstance(model, (bytes, bytearray, memoryview)):
        return bytes(model)
    if not hasattr(model, "SerializeToString"):
        kind = type(model).__name__
        raise error(
            "bad-model", f"A model must be a path, bytes or an onnx.ModelProto, not {kind}."
        )
    try:
        return bytes(model.SerializeToString())
    except Exception as cause:  # protobuf's backends raise different types
        hint = "One over 2 GB has to be saved with external data and passed as a path."
        raise error("bad-model", "The model cannot be serialised.", str(cause), hint) from cause


def explain(model: str | bytes, said: str) -> OrtbootError:
    """`said` is the text of the exception that ONNX Runtime raised."""
    name = f"The model {model!r}" if isinstance(model, str) else "The model"
    try:
        start = model[:64] if isinstance(model, bytes) else _start_of(model)
    except FileNotFoundError:
        where = "" if os.path.isabs(model) else f"The working directory is {os.getcwd()}."
        return error("bad-model", f"{name} does not exist.", where)
    except (OSError, ValueError) as cause:
        return error("bad-model", f"{name} cannot be read: {getattr(cause, 'strerror', cause)}.")
    if not start:
        return error("bad-model", f"{name} is empty.")
    for signature, verdict in IMPOSTORS.items():
        if start.lstrip().startswith(signature):
            fix = []
            if "LFS" in verdict and isinstance(model, str):
                folder = os.path.dirname(os.path.abspath(model))
                fix = [_shell.command(_host.current(), "git", "-C", folder, "lfs", "pull")]
            return error("bad-model", f"{name} {verdict}.", fix=fix)

    verdict = next(
        (v for words, v in VERDICTS.items() if words in said.lower()), "cannot be loaded"
    )
    hint = ""
    if "newer" in verdict:
        hint = "Upgrade ONNX Runtime, or export the model for an older one."
    elif "external" in verdict and isinstance(model, bytes):
        hint = "Pass the model as a path, so that the files beside it can be found."
    elif "external" in verdict and isinstance(model, str):
        hint = "\n".join(f"Missing: {path}" for path in _missing_data(model))
    return error("bad-model", f"{name} {verdict}.", hint, said)


def _start_of(path: str) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("it is not a file")
    with open(path, "rb") as file:
        return file.read(64)


def _missing_data(path: str) -> list[str]:
    """All absent files, where ONNX Runtime names only the first. Needs the extra `onnx`."""
    try:
        import onnx

        tensors = onnx.load(path, load_external_data=False).graph.initializer
    except Exception:
        return []
    names = {item.value for t in tensors for item in t.external_data if item.key == "location"}
    paths = (os.path.join(os.path.dirname(path), name) for name in sorted(names))
    return [path for path in paths if not os.path.exists(path)]
