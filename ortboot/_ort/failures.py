"""From ONNX Runtime's own words to a problem.

The number in "CUDA failure N" is a cudaError:
https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html
"""

from __future__ import annotations

import os

from ortboot._facts.providers import CUDA, TENSORRT
from ortboot._facts.releases import CUDA_UNAVAILABLE, TENSORRT_UNAVAILABLE
from ortboot._problem import Problem

# Phrases, and what they mean whichever model was being loaded or run. The first match counts.
MEANINGS = (
    (
        ("CUDA failure 3:",),
        Problem("forked", "CUDA cannot start; was this process forked after using it?"),
    ),
    (
        (
            "out of memory",
            "Failed to allocate memory",
            "_ALLOC_FAILED",
            "is smaller than requested",
        ),
        Problem(
            "out-of-memory",
            "The GPU is out of memory. Free some, or see gpu_mem_limit and arena_extend_strategy.",
        ),
    ),
    (
        ("CUDA failure 35:", "UnsupportedPtxVersion"),
        Problem("driver-too-old", "The driver is too old."),
    ),
    (
        ("CUDA failure 100:",),
        Problem("no-device", "ONNX Runtime finds no GPU."),
    ),
    (
        ("NoKernelImageForDevice", "no kernel image", "InvalidPtx", "_ARCH_MISMATCH"),
        Problem("gpu-unsupported", "ONNX Runtime or cuDNN has no code for this GPU."),
    ),
    (
        ("_VERSION_MISMATCH",),
        Problem("library-mismatch", "cuDNN has parts of different releases.", culprits=("cudnn",)),
    ),
    (
        ("SUBLIBRARY_LOADING_FAILED",),
        Problem("library-missing", "cuDNN cannot load one of its parts.", culprits=("cudnn",)),
    ),
    (
        ("provider option", "EP option", "The value for the key", "Graph feature", "graph capture"),
        Problem("bad-option", "ONNX Runtime refused the provider options."),
    ),
    (
        ("Conflicting session configuration",),
        Problem("bad-option", "sess_options and providers conflict."),
    ),
    (
        ("assigned to the default CPU EP", "wasn't able to be loaded", "Failed to load library"),
        Problem("cpu-fallback", "ONNX Runtime would not put the whole model on the GPU."),
    ),
    (
        ("CUDA failure", "CUDNN failure", "CUBLAS failure", "CUDNN_FE failure", "TensorRT EP"),
        Problem("smoke-failed", "The GPU failed."),
    ),
)
# Another thread's first Conv captures a stream, and meanwhile these calls are refused.
TRANSIENT = ("CUDA failure 900", "CUDA failure 901", "StreamCapture")

ERROR_PREFIX, VERBOSE_PREFIX = "[E:onnxruntime", "[V:onnxruntime"  # of lines in its log
LINES_QUOTED, LONGEST_QUOTED_LINE = 8, 500


def recognise(said: str) -> Problem | None:
    """The problem behind an exception's text. None suggests that the model is at fault."""
    for phrases, problem in MEANINGS:
        if any(phrase in said for phrase in phrases):
            if problem.code == "cpu-fallback":
                return problem.with_evidence(why_dropped(CUDA), said)
            return problem.with_evidence(said)
    return None


def is_transient(said: str) -> bool:
    return any(phrase in said for phrase in TRANSIENT)


def why_dropped(provider: str) -> str:
    variable = TENSORRT_UNAVAILABLE if provider == TENSORRT else CUDA_UNAVAILABLE
    if os.environ.get(variable):
        return f"{variable} is set in the environment, which turns the provider off."
    return "ONNX Runtime gives its reason only on stderr. `ortboot doctor` checks every cause."


def with_logged_reason(problem: Problem, stderr: str) -> Problem:
    """When ONNX Runtime drops a provider, only its log says why."""
    if problem.code != "cpu-fallback":
        return problem
    errors = [line for line in stderr.splitlines() if ERROR_PREFIX in line]
    return problem.with_evidence(*last_lines("\n".join(errors)))


def last_lines(stderr: str) -> list[str]:
    lines = [line for line in stderr.splitlines() if line.strip() and VERBOSE_PREFIX not in line]
    return [line[:LONGEST_QUOTED_LINE] for line in lines[-LINES_QUOTED:]]


def decode_log(stderr: bytes) -> str:
    return stderr.replace(b"\0", b"").decode(errors="replace")  # on Windows, ORT's lines are UTF-16
