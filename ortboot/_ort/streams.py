"""`user_compute_stream`: sharing a CUDA stream with torch, CuPy or any other library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping

from ortboot._data.providers import CUDA, OPTIONS, STREAM_OPTION
from ortboot._errors import warn

if TYPE_CHECKING:
    from ortboot._ort.protocols import Session

# To CUDA, 0 and this both mean the default stream. To ONNX Runtime, 0 means "make your own".
# https://docs.nvidia.com/cuda/cuda-runtime-api/stream-sync-behavior.html
CUDA_STREAM_LEGACY = "1"
ADDRESS_ATTRIBUTES = ("cuda_stream", "native_handle", "ptr")  # torch's two kinds, and CuPy's


def address_of(stream: Any) -> Any:
    """A stream object's address. Any other value is returned as it is."""
    # https://nvidia.github.io/cuda-python/cuda-core/latest/interoperability.html
    if hasattr(stream, "__cuda_stream__"):
        _version, address = stream.__cuda_stream__()
        return address
    for attribute in ADDRESS_ATTRIBUTES:
        if hasattr(stream, attribute):
            return getattr(stream, attribute)
    return stream


def with_the_default_shared(options: Mapping[str, str], release: tuple[int, ...]) -> dict[str, str]:
    """Takes checked options, under today's names."""
    # A session with a stream of its own reports these two zeros, and they may be passed back.
    if options.get(STREAM_OPTION) != "0" or options.get("has_user_compute_stream") == "0":
        return dict(options)
    obstacle = _why_it_cannot_be_shared(options, release)
    if not obstacle:
        return {**options, STREAM_OPTION: CUDA_STREAM_LEGACY}
    warn(
        RuntimeWarning(
            f"{STREAM_OPTION}=0 is the default stream, which cannot be shared, as {obstacle}. "
            "The session has a stream of its own, so synchronise before it reads your data on the "
            "GPU."
        )
    )
    return dict(options)


def keep_alive(session: Session, streams: tuple[object, ...]) -> None:
    """CuPy destroys a stream with its object, and ONNX Runtime has only the address."""
    if streams:
        vars(session)["_ortboot_streams"] = streams


def _why_it_cannot_be_shared(options: Mapping[str, str], release: tuple[int, ...]) -> str:
    since = OPTIONS[CUDA][STREAM_OPTION].since
    if release and release < (1, since):
        return f"ONNX Runtime takes no stream before 1.{since}"
    if options.get("enable_cuda_graph") == "1" or options.get("trt_cuda_graph_enable") == "True":
        return "CUDA cannot capture a graph on it"
    return ""
