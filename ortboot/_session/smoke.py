"""A tiny model that proves that cuDNN, cuBLAS and ONNX Runtime's own kernels work on a GPU."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Mapping

from ortboot._data.providers import CONV_SEARCH_OPTION, CPU, CUDA
from ortboot._data.releases import FIRST_TO_REFUSE_CPU_NODES
from ortboot._errors import Failure, Problem, log
from ortboot._gpu import driver
from ortboot._ort import construct, failures, private, runtime
from ortboot._ort import state as ort_state
from ortboot._session import state
from ortboot._system.host import read_text
from ortboot._system.threads import Task

if TYPE_CHECKING:
    from numpy import ndarray

    from ortboot._ort.protocols import Providers, Session, SessionOptions
    from ortboot._ort.request import SessionRequest

    Inputs = Mapping[str, ndarray]

# The models compute y = Abs(MatMul(Conv(x, w), m)), and the same without Conv. They are code rather
# than files, so that they come along in any frozen app. tests/support/smoke_models.py prints them.
WITH_CONV = bytes.fromhex(
    "08063abf010a220a01780a01771201632204436f6e762a110a04706164734001400140014001a001070a110a"
    "01630a016d12017022064d61744d756c0a0b0a01701201792203416273120d6f7274626f6f742d736d6f6b65"
    "5a1b0a017812160a14080112100a0208010a0208080a0208080a0208085a1b0a017712160a14080112100a02"
    "08080a0208080a0208030a0208035a130a016d120e0a0c080112080a0208080a020808621b0a017912160a14"
    "080112100a0208010a0208080a0208080a02080842040a00100b"
)
WITHOUT_CONV = bytes.fromhex(
    "08063a7e0a110a01780a016d12017022064d61744d756c0a0b0a01701201792203416273120d6f7274626f6f"
    "742d736d6f6b655a1b0a017812160a14080112100a0208010a0208080a0208080a0208085a130a016d120e0a"
    "0c080112080a0208080a020808621b0a017912160a14080112100a0208010a0208080a0208080a0208084204"
    "0a00100b"
)
SHAPES = {"x": (1, 8, 8, 8), "w": (8, 8, 3, 3), "m": (8, 8)}
TOLERANCE = 0.01  # This share of the largest value is enough for TF32 and for FFT convolutions.
FAILED = Problem("smoke-failed", "The smoke model failed.")


def validate_once(request: SessionRequest) -> None:
    """Run the smoke model on a request's GPU, unless it has passed there in this process."""
    device_id, with_cudnn = request.gpu, request.libraries.cudnn
    record = state.record_of(device_id)
    if record.has_passed(with_cudnn=with_cudnn, in_this_process=True):
        return
    # The exhaustive search captures a stream, which other threads can trip over.
    cudnn_option = {CONV_SEARCH_OPTION: "HEURISTIC"} if with_cudnn else {"enable_cudnn": "0"}
    providers = {CUDA: {"device_id": str(device_id), **cudnn_option}}
    with ort_state.gate.exclusive(), driver.keep_current_context():
        if not record.has_passed(with_cudnn=with_cudnn, in_this_process=True):  # In another thread.
            _run_and_compare(providers, request.sess_options, with_conv=with_cudnn)
            record.passed_here.add(with_cudnn)


def validate_on_cpu() -> None:
    """Run the smoke model on the CPU."""
    _run_and_compare({CPU: {}}, like=None, with_conv=True)


def _run_and_compare(providers: Providers, like: SessionOptions | None, *, with_conv: bool) -> None:
    """Run the model, and raise a Failure unless it gives the result that NumPy does."""
    model, inputs = WITH_CONV if with_conv else WITHOUT_CONV, _inputs(with_conv)
    try:
        result = _infer(model, like, providers, inputs)
    except Exception as error:
        if not failures.is_from_ort(error):
            raise
        message = failures.message_of(error)
        recognise = failures.recognise if CUDA in providers else failures.recognise_on_cpu
        problem = recognise(message) or FAILED
        # The options are ours, and the context was alive a moment ago: a restart would not help.
        if problem.code in ("bad-option", "context-lost"):
            problem = FAILED
        raise Failure(problem.with_evidence(message)) from error

    expected = _expected(inputs)
    distance = abs(result - expected).max() if result.shape == expected.shape else float("inf")
    if not distance <= TOLERANCE * expected.max():  # This is written so that NaN fails.
        summary = "The smoke model ran, but its result is wrong."
        evidence = f"Off by {distance:g} in values up to {expected.max():g}."
        raise Failure(Problem("smoke-failed", summary, (evidence,)))


def _infer(
    model: bytes, like: SessionOptions | None, providers: Providers, inputs: Inputs
) -> ndarray:
    """Run the model in a new session. In a GPU session, no node may run on the CPU."""
    sess_options = construct.plain_options(like)
    if CUDA in providers:
        if runtime.release() < FIRST_TO_REFUSE_CPU_NODES:
            return _infer_with_profile(model, sess_options, providers, inputs)
        sess_options.add_session_config_entry(construct.DISABLE_CPU_FALLBACK, "1")
    return _run(construct.session(model, sess_options, providers), inputs)


def _infer_with_profile(
    model: bytes, sess_options: SessionOptions, providers: Providers, inputs: Inputs
) -> ndarray:
    """Run the model on an old release, which tells where a node ran only in a profile's file."""
    from tempfile import TemporaryDirectory

    try:
        scratch = TemporaryDirectory(prefix="ortboot-")
    except OSError as error:
        log(f"not checking where the smoke model's nodes run, as that takes a file: {error}")
        scratch = None
    if scratch is None:
        return _run(construct.session(model, sess_options, providers), inputs)

    with scratch as folder:
        sess_options.enable_profiling = True
        sess_options.profile_file_prefix = os.path.join(folder, "smoke")
        session = construct.session(model, sess_options, providers)
        try:
            result = _run(session, inputs)
        finally:
            path = session.end_profiling()
        profile = read_text(path)  # On a full disk it is empty, which proves nothing.
    if CPU in profile or (profile and CUDA not in profile):
        raise Failure(Problem("cpu-fallback", "ONNX Runtime ran the smoke model on the CPU."))
    return result


def _run(session: Session, inputs: Inputs) -> ndarray:
    """Run the native session, as a wrapper on the class could change the result."""
    # A GPU that is stuck shows here first. Ctrl-C cannot end a native call, but it can end a wait.
    arguments = private.native(session).run, ["y"], inputs, None
    return failures.retry_during_capture(lambda: Task("smoke model", *arguments).result())[0]


def _inputs(with_conv: bool) -> Inputs:
    import numpy

    inputs = {}
    for name, shape in SHAPES.items():
        # Any small integers without symmetry will do, and every precision holds them exactly.
        values = numpy.arange(numpy.prod(shape)) ** 2 % 11 - 4
        inputs[name] = values.reshape(shape).astype("float32")
    if not with_conv:
        del inputs["w"]
    return inputs


def _expected(inputs: Inputs) -> ndarray:
    import numpy

    x = _convolve(inputs["x"], inputs["w"]) if "w" in inputs else inputs["x"]
    return abs(numpy.einsum("nkij,jl->nkil", x, inputs["m"]))  # The operator @ would start a BLAS.


def _convolve(image: ndarray, weights: ndarray) -> ndarray:
    """Convolve an image that is padded with one zero, so that the result has the same size."""
    import numpy

    batch, channels, height, width = image.shape
    padded = numpy.zeros((batch, channels, height + 2, width + 2), image.dtype)
    padded[..., 1:-1, 1:-1] = image
    result = numpy.zeros_like(image)
    for row, column in numpy.ndindex(weights.shape[-2:]):
        window = padded[..., row : row + height, column : column + width]
        result += numpy.einsum("ncij,kc->nkij", window, weights[..., row, column])
    return result
