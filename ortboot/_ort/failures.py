"""Reading ONNX Runtime's exceptions, whichever model was being loaded or run."""

from __future__ import annotations

import os
import re
import time
from typing import Callable, Mapping, TypeVar

from ortboot._data import statuses
from ortboot._data.providers import CUDA, TENSORRT
from ortboot._data.releases import CUDA_UNAVAILABLE, TENSORRT_UNAVAILABLE
from ortboot._errors import Failure, Problem, is_ort_class, log, raised_in
from ortboot._gpu import driver
from ortboot._system import limits
from ortboot._system.limits import MIB

T = TypeVar("T")

STATUS_NUMBER = re.compile(r"CUDA failure (\d+)")
REQUESTED_SIZE = re.compile(r"requested buffer of size (\d+)")
ARENA_AT_ITS_LIMIT = "is smaller than requested"
# torch and CuPy each have a class of this name, and raise it if they cannot allocate an output.
OUT_OF_MEMORY_CLASS = "OutOfMemoryError"
GPU_FAILED = Problem("smoke-failed", "The GPU failed.")
NOT_ON_THE_GPU = Problem("cpu-fallback", "ONNX Runtime would not put the whole model on the GPU.")
# These serve for a message that has no status with a known meaning. The first match counts.
PROBLEMS_BY_PHRASE = (
    (
        (
            "out of memory",
            "Failed to allocate memory",
            "_ALLOC_FAILED",
            "_ALLOCATION_FAILED",
            ARENA_AT_ITS_LIMIT,
        ),
        statuses.PROBLEMS[statuses.OUT_OF_MEMORY],
    ),
    (("no kernel image", "_ARCH_MISMATCH"), statuses.PROBLEMS[statuses.NO_BINARY_FOR_GPU]),
    (("Invalid device ID",), statuses.PROBLEMS[statuses.INVALID_DEVICE]),
    (
        ("_VERSION_MISMATCH",),
        Problem("library-mismatch", "cuDNN has parts of different releases.", culprits=("cudnn",)),
    ),
    (
        ("SUBLIBRARY_LOADING_FAILED",),
        Problem("library-missing", "cuDNN cannot load one of its parts.", culprits=("cudnn",)),
    ),
    # This precedes the options, as ONNX Runtime blames device_id for any failure of CUDA's.
    (
        (
            *("CUDA failure", "CUDA error", "CUBLAS failure", "CUFFT failure", "CURAND failure"),
            *("CUDNN failure", "CUDNN_FE failure", 'provider option "device_id"'),
        ),
        GPU_FAILED,
    ),
    (
        (
            *("provider option", "EP option", "The value for the key"),
            *("Graph feature", "graph capture feature"),
        ),
        Problem("bad-option", "ONNX Runtime refused the provider options."),
    ),
    (
        ("Conflicting session configuration",),
        Problem("bad-option", "sess_options and providers conflict."),
    ),
    (
        ("assigned to the default CPU EP", "wasn't able to be loaded", "Failed to load library"),
        NOT_ON_THE_GPU,
    ),
    (("TensorRT EP",), GPU_FAILED),
)
# While another thread's first Conv captures a stream, CUDA refuses many calls in these words.
CAPTURE_PHRASES = ("CUDA failure 900", "CUDA failure 901", "ErrorStreamCapture")
RETRY_DELAY_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


def is_from_ort(error: BaseException) -> bool:
    """Return whether ONNX Runtime raised an exception.

    Any other must pass through unchanged, be it a bug of ortboot's or from a signal handler.
    """
    if is_ort_class(type(error)) or raised_in(error, "onnxruntime"):
        return True
    # Its native code has no frame, so an error of a direct call seems to come from ortboot.
    return type(error) is RuntimeError and raised_in(error, "ortboot")


def is_capture_conflict(error: BaseException | None) -> bool:
    """Return whether ONNX Runtime failed only because another thread was capturing a stream."""
    if error is None or not is_from_ort(error):
        return False
    return any(phrase in str(error) for phrase in CAPTURE_PHRASES)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an exception of ONNX Runtime's, or of ours, says that the GPU is full."""
    if isinstance(error, Failure):
        return is_about_gpu_memory(error.problem)
    problem = recognise(message_of(error)) if is_from_ort(error) else None
    return problem is not None and is_about_gpu_memory(problem)


def may_pass(error: Exception) -> bool:
    """Return whether a second try may get past an error."""
    is_theirs = type(error).__name__ == OUT_OF_MEMORY_CLASS
    return is_theirs or is_out_of_memory(error) or is_capture_conflict(error)


def is_about_gpu_memory(problem: Problem) -> bool:
    """Return whether a problem is a lack of memory that is not known to be the host's."""
    return problem.code == "out-of-memory" and "host" not in problem.culprits


def out_of_memory(what: str, message: str, device_id: int, options: Mapping[str, str]) -> Problem:
    """Return the problem of a "model" or a "batch" that did not fit, given CUDA's options."""
    limit = options.get("gpu_mem_limit") or options.get("cuda_mem_limit") or ""
    if ARENA_AT_ITS_LIMIT not in message:
        summary = f"There is too little free memory for the {what}."
        remedy = f"Use a smaller {what}, or end what `nvidia-smi` shows on the GPU."
    elif limit.isdecimal() and int(limit) < 2**63:
        summary = f"The {what} does not fit within gpu_mem_limit, {int(limit) / MIB:.0f} MiB."
        remedy = f"Raise gpu_mem_limit, or use a smaller {what}."
    else:
        summary = f"The {what} does not fit within the arena's limit."
        remedy = f"Raise it, or use a smaller {what}."

    figures = []
    if memory := driver.memory(device_id):
        figures.append(f"GPU {device_id}: {memory.free // MIB} of {memory.total // MIB} MiB free.")
    if held := driver.memory_of_this_process(device_id):
        figures.append(f"This process holds {held // MIB} MiB.")
    return Problem("out-of-memory", summary, (*figures, remedy, message), transient=True)


def may_be_cured_by_freeing(error: Exception, device_id: int) -> bool:
    """Return whether an error is a lack of memory that this process's own might make up for."""
    if not is_out_of_memory(error) or ARENA_AT_ITS_LIMIT in str(error):
        return False
    size, memory = REQUESTED_SIZE.search(str(error)), driver.memory(device_id)
    if size is None or memory is None:
        return True
    held = driver.memory_of_this_process(device_id)
    return int(size[1]) <= (memory.free + held if held else memory.total)


def retry_during_capture(function: Callable[..., T], *arguments: object) -> T:
    """Call a function, and for about three seconds try again while a capture gets in its way."""
    for delay in RETRY_DELAY_SECONDS:
        try:
            return function(*arguments)
        except Exception as error:
            if not is_capture_conflict(error):
                raise
            log(f"trying again after: {error}")
        time.sleep(delay)
    return function(*arguments)


def message_of(error: BaseException) -> str:
    """Return an exception's text, which for a MemoryError may say nothing without its name."""
    return f"MemoryError {error}".rstrip() if isinstance(error, MemoryError) else str(error)


def recognise(message: str) -> Problem | None:
    """Return the problem that a GPU session's message shows, if any. It has no evidence yet."""
    problem = limits.from_message(message) or statuses.PROBLEMS.get(_status_in(message))
    if problem:
        return problem
    for phrases, problem in PROBLEMS_BY_PHRASE:
        if any(phrase in message for phrase in phrases):
            return with_reason_for_drop(problem, CUDA) if problem is NOT_ON_THE_GPU else problem
    return None


def recognise_on_cpu(message: str) -> Problem | None:
    """Return the problem that a CPU session's message shows, if any. It has no evidence yet."""
    if "Failed to allocate memory" in message:
        return limits.out_of_memory()
    problem = recognise(message)
    is_about_options = problem is not None and problem.code == "bad-option"
    return problem if is_about_options else limits.from_message(message)


def with_reason_for_drop(problem: Problem, provider: str) -> Problem:
    """Add what is known of why a session lacks a provider."""
    variable = TENSORRT_UNAVAILABLE if provider == TENSORRT else CUDA_UNAVAILABLE
    if os.environ.get(variable) == "1":
        return problem.with_evidence(f"{variable}=1 is set, which turns the provider off.")
    referral = "ONNX Runtime gives its reason only on stderr. `ortboot doctor` checks every cause."
    return problem._replace(referral=referral)


def release_frames(error: BaseException) -> None:
    """Clear the variables that an exception and its cause keep alive through their tracebacks.

    An error may be kept for long, and a session among those variables would keep its GPU memory.
    """
    import traceback

    traceback.clear_frames(error.__traceback__)
    if error.__cause__:
        traceback.clear_frames(error.__cause__.__traceback__)


def _status_in(message: str) -> int:
    number = STATUS_NUMBER.search(message)
    if number:
        return int(number[1])
    named = [status for name, status in statuses.NAMES.items() if name in message]
    return named[0] if named else statuses.SUCCESS
