"""The caller's model: the forms that it may take, and why ONNX Runtime would not load it."""

from __future__ import annotations

import os
from pathlib import Path

from ortboot._errors import Failure, Problem, Run, raised_in
from ortboot._system import limits
from ortboot._system.host import absolute_path

LFS_POINTER = b"version https://git-lfs"
# A file starts with one of these if its download has gone wrong, or if it has another format.
OTHER_FORMATS = {
    LFS_POINTER: "is a Git LFS pointer, not the model that it points to",
    b"<": "is a web page, not ONNX; the download probably failed",
    b"{": "is JSON, not ONNX",
    b"PK\x03\x04": "is a zip archive or a PyTorch checkpoint, not ONNX",
    b"\x80\x02": "is a Python pickle, not ONNX",
    b"\x1f\x8b": "is compressed with gzip",
}
HEADER_BYTES = 64
# A flatbuffer names its format in its second four bytes.
ORT_IDENTIFIER = b"ORTM"

MAX_MODEL_BYTES = 2**31 - 1  # https://protobuf.dev/programming-guides/proto-limits/

# Each fault completes a sentence that starts with the model's name.
TOO_LARGE = "is over 2 GB, which is more than an ONNX file can hold"
NEWER_FORMAT = "is newer than this ONNX Runtime reads"
NEWER_OPSET = "uses a newer opset than this ONNX Runtime reads"
NOT_ONNX = "is not ONNX, or is truncated"
DATA_BEHIND_A_LINK = "has its external data outside its folder, which ONNX Runtime refuses"
DATA_TRUNCATED = "has external data that is truncated"
DATA_MISSING = "lacks its external data"
# These are ONNX Runtime's words for each fault, in lower case. The first match counts.
FAULT_PHRASES = {
    NEWER_FORMAT: ("unsupported model ir version", "unknown model file format version"),
    NEWER_OPSET: ("till opset",),
    NOT_ONNX: ("protobuf parsing failed", "does not have a graph", "no graph was found"),
    DATA_BEHIND_A_LINK: ("escapes model directory",),
    DATA_TRUNCATED: ("can not be read in full", "unexpected end of file"),
    # "no such file" can only mean the data, as the model's own file has been read by then.
    DATA_MISSING: ("external data", "external initializer", "getfilelength", "no such file"),
}
UPGRADE = "Upgrade ONNX Runtime, or export the model for an older one."
REMEDIES = {
    TOO_LARGE: "Save it with external data, and pass its path.",
    NEWER_FORMAT: UPGRADE,
    NEWER_OPSET: UPGRADE,
    DATA_BEHIND_A_LINK: (
        "Copy or hard-link the files into one folder. A Hugging Face cache holds symbolic links; "
        "download with local_dir."
    ),
    DATA_TRUNCATED: "Download or export the data file again.",
}


def to_path_or_bytes(model: object) -> str | bytes:
    """Turn any form of a model into one of the two that ONNX Runtime takes."""
    if isinstance(model, (str, os.PathLike)):
        path = os.fsdecode(model)
        is_literal = not path.startswith("~") or os.path.lexists(path)
        return path if is_literal else os.path.expanduser(path)
    if isinstance(model, (bytes, bytearray, memoryview)):
        return bytes(model)
    if not hasattr(model, "SerializeToString"):
        summary = (
            f"A model must be a path, bytes or an onnx.ModelProto, not {type(model).__name__}."
        )
        raise Failure(Problem("bad-model", summary))
    try:
        return bytes(model.SerializeToString())
    except Exception as cause:  # The backends of protobuf raise different types.
        if isinstance(cause, MemoryError) or not raised_in(cause, "ortboot", "google"):
            raise
        hint = "One over 2 GB has to be saved with external data and passed as a path."
        problem = Problem("bad-model", "The model cannot be serialised.", (str(cause), hint))
        raise Failure(problem) from cause


def content_of(model: str | bytes) -> bytes:
    """Return the bytes of a model."""
    return model if isinstance(model, bytes) else Path(model).read_bytes()


def describe(model: str | bytes) -> str:
    """Return the words with which a sentence about the model starts."""
    return f"The model {model!r}" if isinstance(model, str) else "The model"


def is_ort_format(model: str | bytes) -> bool:
    """Return whether a model is in ONNX Runtime's own format, and can still be read."""
    try:
        header, _size = _header_and_size(model)
    except (OSError, ValueError):
        return False
    return header[4:8] == ORT_IDENTIFIER


def file_problem(model: str | bytes) -> Problem | None:
    """Return a fault of the model that shows without ONNX Runtime, if there is one."""
    try:
        header, size = _header_and_size(model)
    except FileNotFoundError:
        if os.path.isabs(model):
            return _problem(model, "does not exist")
        where = f"is {absolute_path('.')}" if absolute_path(".") else "has been deleted"
        return _problem(model, "does not exist", f"The working directory {where}.")
    except (OSError, ValueError) as cause:
        unreadable = _problem(model, f"cannot be read: {getattr(cause, 'strerror', cause)}")
        return limits.from_exception(cause) or unreadable
    if not header:
        return _problem(model, "is empty")
    if isinstance(model, str) and model.encode(errors="ignore").decode() != model:
        remedy = "Rename it, or pass its bytes."
        return _problem(model, "has a path that is not UTF-8, as ONNX Runtime requires", remedy)
    too_large = problem_for(TOO_LARGE, model) if size > MAX_MODEL_BYTES else None
    return _other_format_problem(model, header) or too_large


def fault_in(message: str) -> str:
    """Return the fault of the model that a message of ONNX Runtime's names, or ""."""
    for fault, phrases in FAULT_PHRASES.items():
        if any(phrase in message.lower() for phrase in phrases):
            return fault
    return ""


def problem_for(fault: str, model: str | bytes) -> Problem:
    """Return the problem of a model that has this fault, with its remedy."""
    if fault != DATA_MISSING:
        hints = [REMEDIES[fault]] if fault in REMEDIES else []
    elif isinstance(model, bytes):
        hints = ["Pass the model as a path, so that the files beside it can be found."]
    else:
        hints = [f"Missing: {path}" for path in _missing_data(model)]
    return _problem(model, fault or "cannot be loaded", *hints)


def _other_format_problem(model: str | bytes, header: bytes) -> Problem | None:
    for signature, fault in OTHER_FORMATS.items():
        if header.lstrip().startswith(signature):
            problem = _problem(model, fault)
            if signature == LFS_POINTER and isinstance(model, str):
                folder = os.path.dirname(os.path.abspath(model))
                return problem._replace(steps=(Run(("git", "-C", folder, "lfs", "pull")),))
            return problem
    return None


def _problem(model: str | bytes, fault: str, *evidence: str) -> Problem:
    return Problem("bad-model", f"{describe(model)} {fault}.", evidence)


def _header_and_size(model: str | bytes) -> tuple[bytes, int]:
    if isinstance(model, bytes):
        return model[:HEADER_BYTES], len(model)
    if os.path.exists(model) and not os.path.isfile(model):
        raise ValueError("it is not a file")
    with open(model, "rb") as file:
        return file.read(HEADER_BYTES), os.path.getsize(model)


def _missing_data(path: str) -> list[str]:
    """List every absent data file if onnx is installed. ONNX Runtime names only the first."""
    try:
        import onnx

        tensors = onnx.load(path, load_external_data=False).graph.initializer
    except Exception:  # The error is already known, and this would only add to its evidence.
        return []
    entries = [entry for tensor in tensors for entry in tensor.external_data]
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    files = [os.path.join(os.path.dirname(path), name) for name in names]
    return [file for file in files if not os.path.exists(file)]
