"""Whether an installation can run on a target's driver and GPU."""

from __future__ import annotations

import os
from typing import Iterable, Iterator, Mapping, Sequence

from ortboot._binary import BinaryError, fatbin
from ortboot._binary.fatbin import GpuCode
from ortboot._data import gpus, libraries, statuses
from ortboot._data.libraries import COMPAT_FOLDER
from ortboot._errors import Problem
from ortboot._gpu.target import Gpu, Target
from ortboot._libraries.plan import LibraryFile, Resolution
from ortboot._system.host import Host, version_numbers


def problems(resolution: Resolution, target: Target) -> Iterator[Problem]:
    """Those of the driver, and of each GPU."""
    yield from driver_problems(resolution, target)
    for one in target.split_by_arch():
        yield from gpu_problems(resolution, one)


def driver_problems(resolution: Resolution, target: Target) -> Iterator[Problem]:
    cuda, driver = resolution.ort.cuda, target.driver
    if driver is None or driver.cuda is None:
        return
    supports = "The NVIDIA driver supports CUDA {}.{}".format(*driver.cuda)
    if target.driver_runs(cuda):
        yield from _cudnn_is_too_new(resolution, target, supports)
        return
    branch = gpus.first_driver_for(cuda)
    to_branch = f" to {branch} or later" if branch else ""
    evidence = [f"Update the driver{to_branch}, or use an older build."]
    if branch and _has_compat_driver(resolution.host, branch):
        evidence.append(
            f"On a data-centre GPU, putting {COMPAT_FOLDER} on LD_LIBRARY_PATH also works."
        )
    if driver.path:
        evidence.append(f"Driver library: {driver.path}")
    summary = f"{supports}, but this ONNX Runtime is built for CUDA {cuda}."
    yield Problem("driver-too-old", summary, tuple(evidence), predicted=True)


def no_such_gpu(device_id: int, found: Sequence[Gpu], env: Mapping[str, str]) -> Problem:
    summary = f"There is no GPU {device_id}; this process sees {len(found)}, numbered from 0."
    evidence = [str(gpu) for gpu in found]
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if visible:
        evidence.append(f"CUDA_VISIBLE_DEVICES={visible!r} renumbers the GPUs that it lists.")
    return Problem("bad-device-id", summary, tuple(evidence))


def gpu_problems(resolution: Resolution, target: Target) -> list[Problem]:
    """At most one: a fix for ONNX Runtime brings a cuDNN that suits the GPU too."""
    ort = resolution.ort
    own = _file_problems(str(ort), ort.provider, target) if ort.provider else []
    return own or cudnn_problems(resolution, target)


def cudnn_problems(resolution: Resolution, target: Target) -> list[Problem]:
    kernels = cudnn_kernels(resolution)
    found = _file_problems("This cuDNN", kernels.path, target) if kernels else []
    return [problem._replace(culprits=("cudnn",)) for problem in found]


def cudnn_kernels(resolution: Resolution) -> LibraryFile | None:
    for file in resolution.files:
        if libraries.stem_of(file.name) in libraries.CUDNN_KERNELS:
            return file
    return None


def cudnn_cuda(resolution: Resolution) -> int:
    """A cuDNN for a later CUDA than ONNX Runtime's is taken only with that CUDA's cuBLASLt."""
    names = [file.name for file in resolution.files if libraries.family_of(file.name) == "cublas"]
    return max(map(libraries.major_of, names), default=0)


def gpu_code_problems(
    name: str, holder: str, code: Iterable[GpuCode], target: Target
) -> list[Problem]:
    """One if none of the code will run. None if any will, or in doubt.

    The code is read from a file that is installed, or from a table for one that is to be.
    """
    gpu, seen = target.gpu, set()
    if gpu is None or not gpu.arch:
        return []
    for piece in code:
        if piece.runs_on(gpu.arch) and target.driver_compiles(piece.cuda):
            return []
        seen.add(piece)
    if not seen:
        return []
    contents = f"{holder} has {', '.join(dict.fromkeys(map(str, sorted(seen))))}."
    too_new = [piece.cuda for piece in seen if piece.runs_on(gpu.arch)]
    if not too_new:
        summary = f"{name} has no code for {gpu}."
        return [Problem("gpu-unsupported", summary, (contents,), predicted=True)]

    assert target.driver and target.driver.cuda  # or nothing would be too new for it
    needed, supported = ("{}.{}".format(*cuda) for cuda in (min(too_new), target.driver.cuda))
    summary = (
        f"{name} has only PTX of CUDA {needed} for {gpu}, "
        f"but the NVIDIA driver supports CUDA {supported}."
    )
    evidence = (*statuses.PTX_TOO_NEW.evidence, contents)
    return [Problem("driver-too-old", summary, evidence, predicted=True)]


def _file_problems(name: str, path: str, target: Target) -> list[Problem]:
    try:
        return gpu_code_problems(name, path, fatbin.gpu_code(path), target)
    except BinaryError:
        return []


def _cudnn_is_too_new(resolution: Resolution, target: Target, supports: str) -> Iterator[Problem]:
    kernels, cuda = cudnn_kernels(resolution), cudnn_cuda(resolution)
    if kernels is None or target.driver_runs(cuda):
        return
    evidence = (
        f"It is in {os.path.dirname(kernels.path)}.",
        "A process has one cuDNN. Call ortboot.preload() before importing torch.",
    )
    summary = f"{supports}, but the cuDNN in this process is for CUDA {cuda}."
    yield Problem("driver-too-old", summary, evidence, culprits=("cudnn",), predicted=True)


def _has_compat_driver(host: Host, branch: int) -> bool:
    names = [name for name in host.list(COMPAT_FOLDER) if name.startswith("libcuda.so.")]
    return any(version_numbers(name) >= (branch,) for name in names)
