"""What the process's circumstances add to a failure that ONNX Runtime words vaguely."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ortboot._data.libraries import family_of
from ortboot._errors import Problem, SetVariable
from ortboot._process import restart
from ortboot._system import limits

if TYPE_CHECKING:
    from ortboot._process.checks import Examination

# https://docs.nvidia.com/cuda/cuda-programming-guide/05-appendices/environment-variables.html
FORCE_PTX_VARIABLES = ("CUDA_FORCE_PTX_JIT", "CUDA_FORCE_JIT")
# ONNX Runtime's words for a kernel, or a library with kernels, that does not load.
KERNELS_DO_NOT_LOAD = ("kernel image", "Ptx", "PTX", "CUBLAS failure", "CUDNN")
CUDNN_NOT_OPENED = "dlopen failed for libcudnn"  # from 1.28, which opens it on first use


def in_context(problem: Problem, exam: Examination) -> Problem:
    problem = restart.in_place_of(problem, exam.process, exam.resolution.request)
    if problem.code == "out-of-memory" and "host" not in problem.culprits:
        return _with_free_memory(problem, exam).with_evidence(*limits.describe_memory_limits())
    if problem.code in ("smoke-failed", "gpu-unsupported", "driver-too-old"):
        return _forced_ptx(problem) or _cudnn_came_too_late(problem, exam) or problem
    if problem.code == "cpu-fallback":
        return _provider_does_not_fit(exam) or problem
    return problem


def _with_free_memory(problem: Problem, exam: Examination) -> Problem:
    driver = exam.process.driver
    memory = driver.memory(exam.device_id) if driver.has_context(exam.device_id) else None
    if memory is None:
        return problem
    free, total = memory.free // limits.MIB, memory.total // limits.MIB
    line = f"GPU {exam.device_id}: {free} of {total} MiB free."
    return problem._replace(evidence=(line, *problem.evidence))


def _forced_ptx(problem: Problem) -> Problem | None:
    variables = [name for name in FORCE_PTX_VARIABLES if os.environ.get(name, "").strip() == "1"]
    said = _said(problem)
    if not variables or not any(phrase in said for phrase in KERNELS_DO_NOT_LOAD):
        return None
    return Problem(
        "smoke-failed",
        f"{variables[0]}=1 has the driver ignore all machine code, and there is no PTX for some.",
        (said,),
        steps=tuple(SetVariable(name, "") for name in variables),
    )


def _cudnn_came_too_late(problem: Problem, exam: Examination) -> Problem | None:
    has_cudnn = any(family_of(file.name) == "cudnn" for file in exam.resolution.files)
    if not has_cudnn or CUDNN_NOT_OPENED not in _said(problem):
        return None
    return Problem(
        "restart-needed",
        "ONNX Runtime looked for cuDNN before it was loaded, and never looks again.",
        ("Restart Python, and call ortboot before running any session.", _said(problem)),
    )


def _provider_does_not_fit(exam: Examination) -> Problem | None:
    """ONNX Runtime drops a provider that it cannot load, and says why only on stderr."""
    provider = os.path.realpath(exam.resolution.ort.provider)
    if not os.path.isfile(provider) or provider in exam.process.loader.loaded():
        return None
    if limits.can_allocate(os.path.getsize(provider)):
        return None
    return limits.mapping_failed(provider)


def _said(problem: Problem) -> str:
    """ONNX Runtime's own message, which comes last."""
    return problem.evidence[-1] if problem.evidence and not problem.predicted else ""
