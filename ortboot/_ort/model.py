"""The user's model: the forms it may take, and why ONNX Runtime would not load it."""

from __future__ import annotations

import os

from ortboot._problem import Failure, Problem, Run

LFS_POINTER = b"version https://git-lfs"
# What a file starts with when a download has gone wrong or the format is another one.
IMPOSTORS = {
    LFS_POINTER: "is a Git LFS pointer, not the model that it points to",
    b"<": "is a web page, not ONNX; the download probably failed",
    b"{": "is JSON, not ONNX",
    b"PK\x03\x04": "is a zip archive or a PyTorch checkpoint, not ONNX",
    b"\x80\x02": "is a Python pickle, not ONNX",
    b"\x1f\x8b": "is compressed with gzip",
}
ENOUGH_TO_TELL = 64  # bytes

# ONNX Runtime's words, in lower case.
NEWER_FORMAT = ("unsupported model ir version", "unknown model file format version")
NEWER_OPSET = ("till opset",)
NOT_ONNX = ("protobuf parsing failed", "does not have a graph", "no graph was found")
# "no such file" can only mean the data, as the model's own file has been read by then.
NO_EXTERNAL_DATA = ("external data", "external initializer", "getfilelength", "no such file")

UPGRADE = "Upgrade ONNX Runtime, or export the model for an older one."


def as_source(model: object) -> str | bytes:
    if isinstance(model, (str, os.PathLike)):
        return os.fsdecode(model)
    if isinstance(model, (bytes, bytearray, memoryview)):
        return bytes(model)
    if not hasattr(model, "SerializeToString"):
        summary = (
            f"A model must be a path, bytes or an onnx.ModelProto, not {type(model).__name__}."
        )
        raise Failure(Problem("bad-model", summary))
    try:
        return bytes(model.SerializeToString())
    except Exception as cause:  # protobuf's backends raise different types
        hint = "One over 2 GB has to be saved with external data and passed as a path."
        problem = Problem("bad-model", "The model cannot be serialised.", (str(cause), hint))
        raise Failure(problem) from cause


def model_problem(model: str | bytes, said: str) -> Problem:
    """`said` is the text of the exception that ONNX Runtime raised."""
    try:
        start = _start_of(model)
    except FileNotFoundError:
        if os.path.isabs(model):
            return _problem(model, "does not exist")
        return _problem(model, "does not exist", f"The working directory is {os.getcwd()}.")
    except (OSError, ValueError) as cause:
        return _problem(model, f"cannot be read: {getattr(cause, 'strerror', cause)}")
    if not start:
        return _problem(model, "is empty")
    return _impostor(model, start) or _from_its_words(model, said)


def _impostor(model: str | bytes, start: bytes) -> Problem | None:
    for signature, verdict in IMPOSTORS.items():
        if start.lstrip().startswith(signature):
            problem = _problem(model, verdict)
            if signature == LFS_POINTER and isinstance(model, str):
                folder = os.path.dirname(os.path.abspath(model))
                return problem._replace(steps=(Run(("git", "-C", folder, "lfs", "pull")),))
            return problem
    return None


def _from_its_words(model: str | bytes, said: str) -> Problem:
    def says(phrases: tuple[str, ...]) -> bool:
        return any(phrase in said.lower() for phrase in phrases)

    if says(NEWER_FORMAT):
        return _problem(model, "is newer than this ONNX Runtime reads", UPGRADE, said)
    if says(NEWER_OPSET):
        return _problem(model, "uses a newer opset than this ONNX Runtime reads", UPGRADE, said)
    if says(NOT_ONNX):
        return _problem(model, "is not ONNX, or is truncated", said)
    if says(NO_EXTERNAL_DATA):
        if isinstance(model, bytes):
            hints = ["Pass the model as a path, so that the files beside it can be found."]
        else:
            hints = [f"Missing: {path}" for path in _missing_data(model)]
        return _problem(model, "lacks its external data", *hints, said)
    return _problem(model, "cannot be loaded", said)


def _problem(model: str | bytes, verdict: str, *evidence: str) -> Problem:
    name = f"The model {model!r}" if isinstance(model, str) else "The model"
    return Problem("bad-model", f"{name} {verdict}.", evidence)


def _start_of(model: str | bytes) -> bytes:
    if isinstance(model, bytes):
        return model[:ENOUGH_TO_TELL]
    if os.path.exists(model) and not os.path.isfile(model):
        raise ValueError("it is not a file")
    with open(model, "rb") as file:
        return file.read(ENOUGH_TO_TELL)


def _missing_data(path: str) -> list[str]:
    """All absent files, where ONNX Runtime names only the first. Needs the extra `onnx`."""
    try:
        import onnx

        tensors = onnx.load(path, load_external_data=False).graph.initializer
    except Exception:
        return []
    entries = [entry for tensor in tensors for entry in tensor.external_data]
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    files = [os.path.join(os.path.dirname(path), name) for name in names]
    return [file for file in files if not os.path.exists(file)]
