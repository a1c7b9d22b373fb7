"""Passing over torch's libraries where the driver or the GPU cannot run them.

A process can have only one cuDNN and one cuRAND, whatever CUDA they are for. The search therefore
prefers torch's copies, so that torch can still be imported. This module revises that choice.
"""

from __future__ import annotations

import itertools
import os
from contextlib import closing

from ortboot._binary import BinaryError, fatbin
from ortboot._gpu.target import Target
from ortboot._libraries import compatibility, resolver
from ortboot._libraries.plan import Resolution
from ortboot._libraries.resolver import WithoutTorch

# A library repeats its list of GPUs for each source file, so its first few entries tell enough.
GPU_CODE_SAMPLE_SIZE = 32


def skip_unusable(resolution: Resolution, target: Target) -> Resolution:
    """Return a resolution without torch's libraries if the target cannot run them.

    Otherwise return the given resolution unchanged.
    """
    torch_cuda = resolution.borrowed_torch_cuda
    if not torch_cuda:
        return resolution

    if torch_cuda > resolution.ort.cuda and not target.driver_runs(torch_cuda):
        revised = _resolve_again(resolution, WithoutTorch())
        if compatibility.cudnn_kernels(revised) == compatibility.cudnn_kernels(resolution):
            # Another wheel has overwritten torch's cuDNN, so only cuRAND has changed.
            return revised
        return _with_note(revised, f"the driver cannot run CUDA {torch_cuda}")

    for one_gpu in target.split_by_arch():
        if compatibility.cudnn_problems(resolution, one_gpu):
            revised = _resolve_with_another_cudnn(resolution, f"cannot run on {one_gpu.gpu}")
            if revised.problems:
                # There is no better copy, and the check of the GPU will explain that best.
                return resolution
            return _with_note(revised, f"they cannot run on {one_gpu.gpu}")
    return resolution


def choice_depends_on_gpu(resolution: Resolution) -> bool:
    """Return whether there is any GPU for which `skip_unusable` would choose another cuDNN.

    There seldom is, and then the caller need not ask the driver for the GPUs, which is slow.
    """
    torch_code = _sample_cudnn_code(resolution)
    ort_archs = {code.arch for code in _sample_gpu_code(resolution.ort.provider)}
    uncovered = [arch for arch in ort_archs if not any(code.runs_on(arch) for code in torch_code)]
    if not torch_code or not uncovered:
        return False
    revised = _resolve_with_another_cudnn(resolution, reason="")
    if revised.problems:
        return False
    return any(code.runs_on(arch) for code in _sample_cudnn_code(revised) for arch in uncovered)


def _resolve_with_another_cudnn(resolution: Resolution, reason: str) -> Resolution:
    """Search again, and this time reject the cuDNN that was chosen."""
    kernels = compatibility.cudnn_kernels(resolution)
    assert kernels, "The callers have just read this file's GPU code."
    return _resolve_again(resolution, WithoutTorch(os.path.dirname(kernels.path), reason))


def _resolve_again(resolution: Resolution, without_torch: WithoutTorch) -> Resolution:
    return resolver.resolve(resolution.request, resolution.host, resolution.ort, without_torch)


def _with_note(resolution: Resolution, reason: str) -> Resolution:
    """Add a note to the plan that says why torch's libraries were passed over."""
    note = f"torch's libraries give way, as {reason}. Import torch after ortboot has loaded these."
    plan = resolution.plan._replace(notes=(*resolution.plan.notes, note))
    return resolution._replace(plan=plan)


def _sample_cudnn_code(resolution: Resolution) -> list[fatbin.GpuCode]:
    kernels = compatibility.cudnn_kernels(resolution)
    return _sample_gpu_code(kernels.path) if kernels else []


def _sample_gpu_code(path: str) -> list[fatbin.GpuCode]:
    """Return the first entries of a library's GPU code, or none if it cannot be read."""
    try:
        with closing(fatbin.gpu_code(path)) as code:
            return list(itertools.islice(code, GPU_CODE_SAMPLE_SIZE))
    except BinaryError:
        return []
