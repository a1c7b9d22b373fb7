"""A user's program for mypy to check. It is never run.

Each wrong line has a `type: ignore` with the error that it must cause. With --strict, mypy reports
an ignore that is not needed, so the check fails if a mistake is accepted.
"""

from __future__ import annotations

import uuid
from pathlib import Path

import numpy

import ortboot
from ortboot import create_session

CUDA = "CUDAExecutionProvider"


class LikeTorchDevice:
    """The attributes of `torch.device`, as torch's stubs declare them."""

    type: str
    index: int


class LikeModelProto:
    def SerializeToString(self, *, deterministic: bool = False) -> bytes:
        return b""


def models() -> None:
    create_session("model.onnx")
    create_session(Path("model.onnx"))
    create_session(b"bytes")
    create_session(LikeModelProto())
    create_session(3.14)  # type: ignore[arg-type]
    create_session(None)  # type: ignore[arg-type]


def devices(device: ortboot.Device) -> None:
    create_session("model.onnx", device)
    create_session("model.onnx", 1)
    create_session("model.onnx", numpy.int64(1))
    create_session("model.onnx", "cuda:1")
    create_session("model.onnx", uuid.uuid4())
    create_session("model.onnx", LikeTorchDevice())
    create_session("model.onnx", device_id=[1])  # type: ignore[arg-type]
    create_session("model.onnx", device_id=1.0)  # type: ignore[arg-type]
    ortboot.patch(device)
    ortboot.patch([1])  # type: ignore[arg-type]
    devices("auto")
    devices([1])  # type: ignore[arg-type]


def options(given: ortboot.ProviderOptions) -> None:
    strings = {"gpu_mem_limit": "2GiB"}
    create_session("model.onnx", provider_options=given)
    create_session("model.onnx", provider_options=strings)
    create_session("model.onnx", provider_options={"gpu_mem_limit": 2**30, "use_tf32": False})
    create_session("model.onnx", providers=[CUDA], provider_options=[strings])
    create_session("model.onnx", provider_options=7)  # type: ignore[arg-type]
    options(strings)
    options(7)  # type: ignore[arg-type]


def providers() -> None:
    names = [CUDA, "CPUExecutionProvider"]
    create_session("model.onnx", providers=names)
    create_session("model.onnx", providers=[(CUDA, {"device_id": 1}), "CPUExecutionProvider"])
    create_session("model.onnx", providers=ortboot.providers(1, use_tf32=False))
    create_session("model.onnx", providers=7)  # type: ignore[arg-type]


def fallbacks() -> None:
    create_session("model.onnx", fallback="cpu")
    create_session("model.onnx", fallback="gpu")  # type: ignore[arg-type]


def error_codes(error: ortboot.OrtbootError) -> list[bool]:
    right: ortboot.ErrorCode = "no-device"
    wrong: ortboot.ErrorCode = "no-devise"  # type: ignore[assignment]
    return [
        error.code in (right, wrong),
        error.code == "no-device",
        error.code == "no-devise",  # type: ignore[comparison-overlap]
    ]
