"""A tiny model that proves cuDNN, cuBLAS and ONNX Runtime's own kernels work on a GPU."""

from __future__ import annotations

import os
from typing import Any

from . import _ort
from ._errors import error
from ._host import numbers
from ._option_table import CPU, CUDA

# y = Abs(MatMul(Conv(x, w), m)), or without Conv. tests/support/smoke_models.py writes both.
MODELS = {True: "smoke.onnx", False: "smoke_no_conv.onnx"}
SHAPES = {"x": (1, 8, 8, 8), "w": (8, 8, 3, 3), "m": (8, 8)}
TOLERANCE = 0.01  # of the largest value; wide enough for TF32 and for FFT convolutions


def run(ort: Any, device_id: int | None, conv: bool = True, like: Any = None) -> None:
    """Run the model on a GPU, or on the CPU for None. `like` is the user's SessionOptions."""
    import numpy

    inputs = _inputs(numpy, conv)
    try:
        result = _ort.with_retries(lambda: _infer(ort, device_id, conv, like, inputs))
    except Exception as cause:
        problem = _ort.recognise(cause, device_id or 0)
        if problem is cause:
            raise
        raise problem or error("smoke-failed", "The smoke model failed.", str(cause)) from cause
    expected = _expected(numpy, inputs)
    distance = abs(result - expected).max() if result.shape == expected.shape else numpy.inf
    if not distance <= TOLERANCE * expected.max():  # written so that NaN fails
        summary = "The smoke model ran, but its result is wrong."
        raise error(
            "smoke-failed", summary, f"Off by {distance:g} in values up to {expected.max():g}."
        )


def _infer(ort: Any, device_id: int | None, conv: bool, like: Any, inputs: dict[str, Any]) -> Any:
    with open(os.path.join(os.path.dirname(__file__), MODELS[conv]), "rb") as file:
        model = file.read()
    options = ort.SessionOptions()
    if getattr(like, "use_per_session_threads", True):
        options.intra_op_num_threads = 1  # starting a pool would take longer than the model
    else:
        options.use_per_session_threads = False
    if device_id is None:
        return _ort.construct(ort, model, options, {CPU: {}}).run(None, inputs)[0]

    # The default search times kernels in a captured stream, which other threads can trip over.
    cudnn = {"cudnn_conv_algo_search": "HEURISTIC"} if conv else {"enable_cudnn": "0"}
    providers = {CUDA: {"device_id": str(device_id), **cudnn}}
    if numbers(ort.__version__) >= (1, 16):
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return _ort.construct(ort, model, options, providers).run(None, inputs)[0]

    # Older releases tell where a node ran only in a profile, and only write that to a file.
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="ortboot-") as folder:
        options.enable_profiling, options.profile_file_prefix = True, os.path.join(folder, "smoke")
        session = _ort.construct(ort, model, options, providers)
        try:
            result = session.run(None, inputs)[0]
        finally:
            path = session.end_profiling()
        with open(path, "rb") as file:
            profile = file.read().decode(errors="replace")
    if CPU in profile or CUDA not in profile:
        raise error("cpu-fallback", "ONNX Runtime ran the smoke model on the CPU.")
    return result


def _inputs(numpy: Any, conv: bool) -> dict[str, Any]:
    # Small integers without symmetry, which every precision holds exactly.
    return {
        name: (numpy.arange(numpy.prod(shape)) ** 2 % 11 - 4).reshape(shape).astype("float32")
        for name, shape in SHAPES.items()
        if conv or name != "w"
    }


def _expected(numpy: Any, inputs: dict[str, Any]) -> Any:
    # einsum rather than @, which would start NumPy's BLAS.
    x = inputs["x"]
    if "w" in inputs:
        size = x.shape[-1]
        padded = numpy.zeros((*x.shape[:2], size + 2, size + 2), x.dtype)
        padded[..., 1:-1, 1:-1] = x
        x = sum(
            numpy.einsum(
                "ncij,kc->nkij", padded[..., i : i + size, j : j + size], inputs["w"][..., i, j]
            )
            for i in range(3)
            for j in range(3)
        )
    return abs(numpy.einsum("nkij,jl->nkil", x, inputs["m"]))
