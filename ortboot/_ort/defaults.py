"""What ortboot adds to a request for a session, where the caller has not chosen."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortboot._data.providers import CONV_SEARCH_OPTION, CPU, CUDA, NEWEST_KNOWN_RELEASE
from ortboot._data.releases import FIRST_WITH_CUDNN_PLANS
from ortboot._ort import session_options

if TYPE_CHECKING:
    from ortboot._ort.protocols import SessionOptions
    from ortboot._ort.request import SessionRequest


def search(release: tuple[int, ...]) -> str:
    """The convolution search that a session gets.

    Once ONNX Runtime asks cuDNN for plans, its own default finds none faster, takes several times
    as long, and captures a stream, which can kill a process whose other threads create sessions.
    """
    return (
        "HEURISTIC" if (release or NEWEST_KNOWN_RELEASE) >= FIRST_WITH_CUDNN_PLANS else "EXHAUSTIVE"
    )


def added_to(
    request: SessionRequest, release: tuple[int, ...], sess_options: SessionOptions | None
) -> SessionRequest:
    providers = dict(request.providers)
    if search(release) == "HEURISTIC":
        providers[CUDA] = {CONV_SEARCH_OPTION: "HEURISTIC", **providers[CUDA]}
    # ONNX Runtime adds the CPU anyway, but then warns even of the shape arithmetic that it puts
    # there itself.
    if session_options.config_entry(sess_options, session_options.FORBID_THE_CPU) != "1":
        providers.setdefault(CPU, {})
    return request._replace(providers=providers)
