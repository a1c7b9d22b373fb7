"""When torch's libraries give way: its cuDNN has the same name as the one that would work."""

from __future__ import annotations

import itertools
import os

from ortboot._binary import BinaryError, fatbin
from ortboot._gpu.target import Target
from ortboot._libraries import compatibility, resolver
from ortboot._libraries.plan import Resolution
from ortboot._libraries.resolver import WithoutTorch

SAMPLE = 32  # pieces of GPU code; a library repeats its list of GPUs for each source file


def skip_unusable(usual: Resolution, target: Target) -> Resolution:
    """The usual resolution, unless it takes libraries from torch that the target cannot run."""
    cuda = usual.borrowed_torch_cuda
    if not cuda:
        return usual
    if cuda > usual.ort.cuda and not target.driver_runs(cuda):
        other = _again(usual, WithoutTorch())
        # Another wheel may have overwritten torch's cuDNN, and then only cuRAND has changed.
        has_same_cudnn = compatibility.cudnn_kernels(other) == compatibility.cudnn_kernels(usual)
        return other if has_same_cudnn else _noted(other, f"the driver cannot run CUDA {cuda}")
    for one in target.split_by_arch():
        if compatibility.cudnn_problems(usual, one):
            other = _with_another_cudnn(usual, f"cannot run on {one.gpu}")
            # With no better copy, the check of the GPU says best what is wrong.
            return usual if other.problems else _noted(other, f"they cannot run on {one.gpu}")
    return usual


def choice_depends_on_gpu(usual: Resolution) -> bool:
    """Whether some GPU would change the choice. It seldom would, and asking the driver is slow."""
    torchs = _sample_of_cudnn(usual)
    served = {code.arch for code in _sample(usual.ort.provider)}
    unserved = [arch for arch in served if not any(code.runs_on(arch) for code in torchs)]
    if not torchs or not unserved:
        return False
    other = _with_another_cudnn(usual, "")
    others = [] if other.problems else _sample_of_cudnn(other)
    return any(code.runs_on(arch) for code in others for arch in unserved)


def _with_another_cudnn(usual: Resolution, reason: str) -> Resolution:
    kernels = compatibility.cudnn_kernels(usual)
    assert kernels  # or there would be no GPU code to doubt
    return _again(usual, WithoutTorch(os.path.dirname(kernels.path), reason))


def _again(usual: Resolution, without_torch: WithoutTorch) -> Resolution:
    return resolver.resolve(usual.request, usual.host, usual.ort, without_torch)


def _noted(resolution: Resolution, reason: str) -> Resolution:
    note = f"torch's libraries give way, as {reason}. Import torch after ortboot has loaded these."
    plan = resolution.plan._replace(notes=(*resolution.plan.notes, note))
    return resolution._replace(plan=plan)


def _sample_of_cudnn(resolution: Resolution) -> list[fatbin.GpuCode]:
    kernels = compatibility.cudnn_kernels(resolution)
    return _sample(kernels.path) if kernels else []


def _sample(path: str) -> list[fatbin.GpuCode]:
    try:
        return list(itertools.islice(fatbin.gpu_code(path), SAMPLE))
    except BinaryError:
        return []
