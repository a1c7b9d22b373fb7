"""From ONNX Runtime's own words to a problem, whichever model was being loaded or run."""

from __future__ import annotations

import os
import re

from ortboot._data import statuses
from ortboot._data.providers import CUDA, TENSORRT
from ortboot._data.releases import CUDA_UNAVAILABLE, TENSORRT_UNAVAILABLE
from ortboot._errors import Problem, raised_in
from ortboot._system import limits

STATUS_NUMBER = re.compile(r"CUDA failure (\d+)")
GPU_FAILED = Problem("smoke-failed", "The GPU failed.")
NOT_ON_THE_GPU = Problem("cpu-fallback", "ONNX Runtime would not put the whole model on the GPU.")
# For messages without a number that means something. The first match counts.
MEANINGS = (
    (
        (
            "out of memory",
            "Failed to allocate memory",
            "_ALLOC_FAILED",
            "_ALLOCATION_FAILED",
            "is smaller than requested",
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
    # Before the options: ONNX Runtime asks CUDA about device_id, and blames that for any failure.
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
# Another thread's first Conv captures a stream, and meanwhile these calls are refused.
TRANSIENT = ("CUDA failure 900", "CUDA failure 901", "ErrorStreamCapture")


def is_its_own(exception: Exception) -> bool:
    """Any other, such as one from the caller's signal handler, is not ours to explain."""
    return raised_in(exception, "onnxruntime", "ortboot")


def text_of(exception: Exception) -> str:
    said = str(exception)
    return f"MemoryError {said}".rstrip() if isinstance(exception, MemoryError) else said


def recognise(said: str) -> Problem | None:
    """What a message from a GPU session shows, if anything. The caller adds it as evidence."""
    problem = limits.from_message(said) or statuses.PROBLEMS.get(_status_in(said))
    if problem:
        return problem
    for phrases, problem in MEANINGS:
        if any(phrase in said for phrase in phrases):
            return dropped(problem, CUDA) if problem is NOT_ON_THE_GPU else problem
    return None


def recognise_on_cpu(said: str) -> Problem | None:
    if "Failed to allocate memory" in said:
        return limits.out_of_memory()
    problem = recognise(said)
    is_about_options = problem is not None and problem.code == "bad-option"
    return problem if is_about_options else limits.from_message(said)


def is_transient(said: str) -> bool:
    return any(phrase in said for phrase in TRANSIENT)


def dropped(problem: Problem, provider: str) -> Problem:
    """Add what is known of why a session lacks a provider."""
    variable = TENSORRT_UNAVAILABLE if provider == TENSORRT else CUDA_UNAVAILABLE
    if os.environ.get(variable) == "1":
        return problem.with_evidence(f"{variable}=1 is set, which turns the provider off.")
    referral = "ONNX Runtime gives its reason only on stderr. `ortboot doctor` checks every cause."
    return problem._replace(referral=referral)


def _status_in(said: str) -> int:
    number = STATUS_NUMBER.search(said)
    if number:
        return int(number[1])
    named = [status for name, status in statuses.NAMES.items() if name in said]
    return named[0] if named else statuses.SUCCESS
