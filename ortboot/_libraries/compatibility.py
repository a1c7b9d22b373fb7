"""Checking whether the chosen ONNX Runtime, cuDNN and TensorRT can run on a target."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Iterable, Iterator, Mapping, Sequence

from ortboot._binary import BinaryError, fatbin
from ortboot._binary.fatbin import GpuCode
from ortboot._data import gpus, libraries, statuses
from ortboot._data.libraries import COMPAT_FOLDER
from ortboot._errors import Problem
from ortboot._gpu.target import Gpu, Target
from ortboot._libraries.plan import LibraryFile, Resolution
from ortboot._system.host import Host, dotted, list_folder, version_numbers


def problems(resolution: Resolution, target: Target) -> Iterator[Problem]:
    """Yield the problems with the target's oldest driver, and then those with each kind of GPU."""
    impossible = target.why_impossible()
    if impossible:
        yield Problem("gpu-unsupported", impossible, predicted=True)
        return
    yield from driver_problems(resolution, target)
    for one_gpu in target.split_by_arch():
        yield from gpu_problems(resolution, one_gpu)
        yield from _tensorrt_problems(resolution, one_gpu)


def driver_problems(resolution: Resolution, target: Target) -> Iterator[Problem]:
    """Yield a problem if the driver is too old for ONNX Runtime's CUDA, or for cuDNN's."""
    cuda, driver = resolution.ort.cuda, target.driver
    if driver is None or driver.cuda is None:
        return
    driver_supports = f"The NVIDIA driver supports CUDA {dotted(driver.cuda)}"
    if target.driver_runs(cuda):
        yield from _cudnn_driver_problems(resolution, target, driver_supports)
        return
    if cuda == driver.cuda[0]:  # Only CUDA 11 asks for more than a driver of its own major.
        oldest = gpus.OLDEST_DRIVER_FOR_CUDA_11[target.system]
        summary = f"The NVIDIA driver is {driver.release}, but CUDA {cuda} needs {oldest} or later."
        yield Problem("driver-too-old", summary, ("Update the driver.",), predicted=True)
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
    summary = f"{driver_supports}, but this ONNX Runtime is built for CUDA {cuda}."
    yield Problem("driver-too-old", summary, tuple(evidence), predicted=True)


def gpu_problems(resolution: Resolution, target: Target) -> list[Problem]:
    """Return a problem if ONNX Runtime or cuDNN has no code that runs on the target's first GPU.

    There is at most one, because a fix for ONNX Runtime also brings a cuDNN that suits the GPU.
    """
    ort = resolution.ort
    ort_problems = _file_problems(str(ort), ort.provider, target) if ort.provider else []
    return ort_problems or cudnn_problems(resolution, target)


def cudnn_problems(resolution: Resolution, target: Target) -> list[Problem]:
    """Return a problem if the chosen cuDNN has no code that runs on the target's first GPU."""
    kernels = cudnn_kernels(resolution)
    found = _file_problems("This cuDNN", kernels.path, target) if kernels else []
    return [problem._replace(culprits=("cudnn",)) for problem in found]


def cudnn_kernels(resolution: Resolution) -> LibraryFile | None:
    """Return the part of the chosen cuDNN whose code shows which GPUs it supports, if any."""
    for file in resolution.files:
        if libraries.stem_of(file.name) in libraries.CUDNN_KERNELS:
            return file
    return None


def gpu_code_problems(
    name: str, location: str, code: Iterable[GpuCode], target: Target
) -> list[Problem]:
    """Return a problem if it is certain that none of some GPU code will run on the target.

    Args:
        name: What the summary calls the library, such as "This cuDNN".
        location: What the evidence calls it, which is usually its path.
        code: Its GPU code, as read from its file, or from a table if it is not installed.
        target: The driver, and the GPU to check.
    """
    gpu = target.gpu
    if gpu is None or not gpu.arch:
        return []
    seen = set()
    for piece in code:
        if piece.runs_on(gpu.arch) and target.driver_compiles(piece.cuda):
            return []
        seen.add(piece)
    if not seen:
        return []
    contents = f"{location} has {', '.join(dict.fromkeys(map(str, sorted(seen))))}."
    too_new = [piece.cuda for piece in seen if piece.runs_on(gpu.arch)]
    if not too_new:
        summary = f"{name} has no code for {gpu}."
        return [Problem("gpu-unsupported", summary, (contents,), predicted=True)]

    assert target.driver and target.driver.cuda, "Nothing is too new for an unknown driver."
    summary = (
        f"{name} has only PTX of CUDA {dotted(min(too_new))} for {gpu}, "
        f"but the NVIDIA driver supports CUDA {dotted(target.driver.cuda)}."
    )
    evidence = (*statuses.PTX_TOO_NEW.evidence, contents)
    return [Problem("driver-too-old", summary, evidence, predicted=True)]


def no_such_gpu(device_id: int, found: Sequence[Gpu], env: Mapping[str, str]) -> Problem:
    """Return the problem for a device number that is not among the GPUs that were found."""
    summary = f"There is no GPU {device_id}; this process sees {len(found)}, numbered from 0."
    evidence = [str(gpu) for gpu in found]
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if visible:
        evidence.append(f"CUDA_VISIBLE_DEVICES={visible!r} renumbers the GPUs that it lists.")
    return Problem("bad-device-id", summary, tuple(evidence))


def _cudnn_driver_problems(
    resolution: Resolution, target: Target, driver_supports: str
) -> Iterator[Problem]:
    """Yield a problem if the chosen cuDNN is for a newer CUDA than the driver runs."""
    kernels, cuda = cudnn_kernels(resolution), _cudnn_cuda_major(resolution)
    if kernels is None or target.driver_runs(cuda):
        return
    evidence = (
        f"It is in {os.path.dirname(kernels.path)}.",
        "A process has one cuDNN. Call ortboot.preload() before importing torch.",
    )
    summary = f"{driver_supports}, but the cuDNN in this process is for CUDA {cuda}."
    yield Problem("driver-too-old", summary, evidence, culprits=("cudnn",), predicted=True)


def _cudnn_cuda_major(resolution: Resolution) -> int:
    """Return the chosen cuDNN's CUDA major if it is above ONNX Runtime's, or else ORT's own.

    Such a cuDNN is chosen only together with its own cuBLASLt, so the highest cuBLAS major tells.
    """
    names = [file.name for file in resolution.files if libraries.family_of(file.name) == "cublas"]
    return max(map(libraries.major_of, names), default=0)


def _has_compat_driver(host: Host, branch: int) -> bool:
    """Return whether NVIDIA's forward-compatible driver is installed, at this branch or later."""
    names = host.list(COMPAT_FOLDER, "libcuda.so.")
    return any(version_numbers(name) >= (branch,) for name in names)


def _file_problems(name: str, path: str, target: Target) -> list[Problem]:
    """Check the GPU code in a file. One that cannot be parsed gets the benefit of the doubt."""
    try:
        with closing(fatbin.gpu_code(path)) as code:
            return gpu_code_problems(name, path, code, target)
    except BinaryError:
        return []


def _tensorrt_problems(resolution: Resolution, target: Target) -> list[Problem]:
    """Return a problem if it is certain that the chosen TensorRT does not support the first GPU."""
    from ortboot._data.gpu_builds import tensorrt_range  # A session does not pay for this import.

    cores = [file for file in resolution.files if libraries.stem_of(file.name) == "nvinfer"]
    version = _tensorrt_version(cores[0]) if cores else ()
    if not version or not target.arch:
        return []
    first, below = tensorrt_range(target.arch)
    if version >= below:
        reason = f"It needs a TensorRT older than {dotted(below)}."
    elif version < first[: len(version)]:
        reason = f"It needs TensorRT {dotted(first)} or later."
    else:
        return []
    summary = f"TensorRT {dotted(version)} does not support {target.gpu}."
    evidence = (reason, f"This one is in {os.path.dirname(cores[0].path)}.")
    return [Problem("gpu-unsupported", summary, evidence, culprits=("tensorrt",), predicted=True)]


def _tensorrt_version(core: LibraryFile) -> tuple[int, ...]:
    """Return the major and minor of TensorRT's main library, or as much of them as names show.

    In an archive or a system package, the library is a link to a file with the whole version in
    its name. A wheel has that in the names of its builder resources on Linux, and of its metadata.
    """
    folder, real_name = os.path.split(os.path.realpath(core.path))
    major = version_numbers(core.name)[:1]
    resources = list_folder(folder, "libnvinfer_builder_resource")
    is_in_a_wheel = os.path.basename(folder) == "tensorrt_libs"
    metadata = list_folder(os.path.dirname(folder), "tensorrt") if is_in_a_wheel else ()
    for texts in (
        [real_name.partition(".so.")[2]],
        [name.partition(".so.")[2] for name in resources],
        [name.partition("_libs-")[2] for name in metadata],
    ):
        versions = {version_numbers(text)[:2] for text in texts}
        versions = {each for each in versions if len(each) == 2 and each[: len(major)] == major}
        if len(versions) == 1:
            return versions.pop()
    return major
