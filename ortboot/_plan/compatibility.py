"""Whether an installation can run on a target's driver and GPU."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from ortboot._binary import BinaryError, fatbin
from ortboot._facts import libraries, statuses
from ortboot._facts.locations import COMPAT_FOLDER
from ortboot._machine.host import Host, numbers
from ortboot._plan.resolution import Resolution
from ortboot._problem import Problem
from ortboot._target import Gpu, Target


def driver_problems(resolution: Resolution, target: Target) -> Iterator[Problem]:
    cuda, driver = resolution.ort.cuda, target.driver
    if driver is None or driver.cuda is None or target.driver_runs(cuda):
        return
    branch = libraries.DRIVER_BRANCHES.get(cuda)
    to_branch = f" to {branch} or later" if branch else ""
    evidence = [f"Update the driver{to_branch}, or use an older build."]
    if branch and _has_compat_driver(resolution.host, branch):
        evidence.append(
            f"On a data-centre GPU, putting {COMPAT_FOLDER} on LD_LIBRARY_PATH also works."
        )
    if driver.path:
        evidence.append(f"Driver library: {driver.path}")
    major, minor = driver.cuda
    summary = (
        f"The NVIDIA driver supports CUDA {major}.{minor}, "
        f"but this ONNX Runtime is built for CUDA {cuda}."
    )
    yield Problem("driver-too-old", summary, tuple(evidence), predicted=True)


def no_such_gpu(device_id: int, gpus: Sequence[Gpu], env: Mapping[str, str]) -> Problem:
    summary = f"There is no GPU {device_id}; this process sees {len(gpus)}, numbered from 0."
    evidence = [str(gpu) for gpu in gpus]
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if visible:
        evidence.append(f"CUDA_VISIBLE_DEVICES={visible!r} renumbers the GPUs that it lists.")
    return Problem("bad-device-id", summary, tuple(evidence))


def gpu_problems(resolution: Resolution, target: Target) -> Iterator[Problem]:
    """At most one: a fix for ONNX Runtime brings a cuDNN that suits the GPU too."""
    ort, gpu = resolution.ort, target.gpu
    if gpu is None or not gpu.arch or not ort.provider:
        return
    for problem in _code_problems(str(ort), ort.provider, target, gpu):
        yield problem
        return
    for file in resolution.files:
        if libraries.stem_of(file.name) in libraries.CUDNN_KERNELS:
            for problem in _code_problems("This cuDNN", file.path, target, gpu):
                culprit = "cudnn" if problem.code == "gpu-unsupported" else "driver"
                yield problem._replace(culprits=(culprit,))


def _has_compat_driver(host: Host, branch: int) -> bool:
    names = [name for name in host.list(COMPAT_FOLDER) if name.startswith("libcuda.so.")]
    return any(numbers(name) >= (branch,) for name in names)


def _code_problems(name: str, path: str, target: Target, gpu: Gpu) -> list[Problem]:
    """One if none of a library's GPU code will run. None if any will, or in doubt."""
    seen = set()
    try:
        for code in fatbin.gpu_code(path):
            if code.runs_on(gpu.arch) and target.driver_compiles(code.cuda):
                return []
            seen.add(code)
    except BinaryError:
        return []
    if not seen:
        return []
    contents = f"{path} has {', '.join(dict.fromkeys(map(str, sorted(seen))))}."
    too_new = [code.cuda for code in seen if code.runs_on(gpu.arch)]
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
