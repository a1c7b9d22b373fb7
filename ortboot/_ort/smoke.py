"""A tiny model that proves cuDNN, cuBLAS and ONNX Runtime's own kernels work on a GPU."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Callable, Mapping

from ortboot._data.providers import CONV_SEARCH_OPTION, CPU, CUDA
from ortboot._data.releases import FIRST_TO_REFUSE_CPU_NODES
from ortboot._errors import Failure, Problem, log
from ortboot._ort import failures, session_options, sessions
from ortboot._ort.smoke_models import WITH_CONV, WITHOUT_CONV
from ortboot._system.host import read_text
from ortboot._system.ort_install import release_of

if TYPE_CHECKING:
    from numpy import ndarray

    from ortboot._ort.protocols import Ort, Providers, SessionOptions

    Inputs = Mapping[str, ndarray]

# y = Abs(MatMul(Conv(x, w), m)), or without Conv.
SHAPES = {"x": (1, 8, 8, 8), "w": (8, 8, 3, 3), "m": (8, 8)}
TOLERANCE = 0.01  # of the largest value; wide enough for TF32 and for FFT convolutions
FAILED = Problem("smoke-failed", "The smoke model failed.")


def run_on_gpu(ort: Ort, device_id: int, conv: bool, like: SessionOptions | None) -> None:
    """`like` is the user's SessionOptions."""
    # The exhaustive search captures a stream, which other threads can trip over.
    cudnn = {CONV_SEARCH_OPTION: "HEURISTIC"} if conv else {"enable_cudnn": "0"}
    providers = {CUDA: {"device_id": str(device_id), **cudnn}}
    if release_of(ort.__version__) >= FIRST_TO_REFUSE_CPU_NODES:
        infer = _infer_with_the_cpu_forbidden
    else:
        infer = _infer_with_a_profile

    def run(model: bytes, inputs: Inputs) -> ndarray:
        return infer(ort, model, session_options.plain_options(ort, like), providers, inputs)

    _check(conv, run, failures.recognise)


def run_on_cpu(ort: Ort) -> None:
    def run(model: bytes, inputs: Inputs) -> ndarray:
        return _infer(ort, model, session_options.plain_options(ort, None), {CPU: {}}, inputs)

    _check(conv=True, run=run, recognise=failures.recognise_on_cpu)


def _check(
    conv: bool, run: Callable[[bytes, Inputs], ndarray], recognise: Callable[[str], Problem | None]
) -> None:
    model, inputs = WITH_CONV if conv else WITHOUT_CONV, _inputs(conv)
    try:
        result = sessions.with_retries(lambda: run(model, inputs))
    except Exception as cause:
        if isinstance(cause, Failure) or not failures.is_its_own(cause):
            raise
        said = failures.text_of(cause)
        problem = recognise(said) or FAILED
        # The options are ours, and the context was alive a moment ago: a restart would not help.
        if problem.code in ("bad-option", "context-lost"):
            problem = FAILED
        raise Failure(problem.with_evidence(said)) from cause

    expected = _expected(inputs)
    distance = abs(result - expected).max() if result.shape == expected.shape else float("inf")
    if not distance <= TOLERANCE * expected.max():  # written so that NaN fails
        summary = "The smoke model ran, but its result is wrong."
        evidence = f"Off by {distance:g} in values up to {expected.max():g}."
        raise Failure(Problem("smoke-failed", summary, (evidence,)))


def _infer(
    ort: Ort, model: bytes, options: SessionOptions, providers: Providers, inputs: Inputs
) -> ndarray:
    return sessions.construct(ort, model, options, providers).run(None, inputs)[0]


def _infer_with_the_cpu_forbidden(
    ort: Ort, model: bytes, options: SessionOptions, providers: Providers, inputs: Inputs
) -> ndarray:
    options.add_session_config_entry(session_options.FORBID_THE_CPU, "1")
    return _infer(ort, model, options, providers, inputs)


def _infer_with_a_profile(
    ort: Ort, model: bytes, options: SessionOptions, providers: Providers, inputs: Inputs
) -> ndarray:
    """Older releases tell where a node ran only in a profile, and only write that to a file."""
    from tempfile import TemporaryDirectory

    try:
        scratch = TemporaryDirectory(prefix="ortboot-")
    except OSError as cause:
        log(f"not checking where the smoke model's nodes run, as that takes a file: {cause}")
        return _infer(ort, model, options, providers, inputs)
    with scratch as folder:
        options.enable_profiling = True
        options.profile_file_prefix = os.path.join(folder, "smoke")
        session = sessions.construct(ort, model, options, providers)
        try:
            result = session.run(None, inputs)[0]
        finally:
            path = session.end_profiling()
        profile = read_text(path)  # empty on a full disk, which proves nothing
    if CPU in profile or (profile and CUDA not in profile):
        raise Failure(Problem("cpu-fallback", "ONNX Runtime ran the smoke model on the CPU."))
    return result


def _inputs(conv: bool) -> Inputs:
    import numpy

    inputs = {}
    for name, shape in SHAPES.items():
        # Any small integers without symmetry will do; every precision holds them exactly.
        values = numpy.arange(numpy.prod(shape)) ** 2 % 11 - 4
        inputs[name] = values.reshape(shape).astype("float32")
    if not conv:
        del inputs["w"]
    return inputs


def _expected(inputs: Inputs) -> ndarray:
    import numpy

    x = _convolve(inputs["x"], inputs["w"]) if "w" in inputs else inputs["x"]
    return abs(numpy.einsum("nkij,jl->nkil", x, inputs["m"]))  # @ would start NumPy's BLAS


def _convolve(image: ndarray, weights: ndarray) -> ndarray:
    """With a border of one zero, so that the result has the image's size."""
    import numpy

    batch, channels, height, width = image.shape
    padded = numpy.zeros((batch, channels, height + 2, width + 2), image.dtype)
    padded[..., 1:-1, 1:-1] = image
    result = numpy.zeros_like(image)
    for row, column in numpy.ndindex(weights.shape[-2:]):
        window = padded[..., row : row + height, column : column + width]
        result += numpy.einsum("ncij,kc->nkij", window, weights[..., row, column])
    return result
