"""What to install to cure a problem, given the driver, the GPU, the processor, Python and torch."""

from __future__ import annotations

from typing import NamedTuple

from ortboot._facts import builds
from ortboot._facts.builds import Build
from ortboot._facts.libraries import DRIVER_NAMES
from ortboot._facts.releases import GPU_WHEEL
from ortboot._machine.ort_install import predates_numpy_2
from ortboot._machine.packages import Installation
from ortboot._problem import Problem
from ortboot._target import Target


class Change(NamedTuple):
    """What a fix is to do, before any installer's words are put to it."""

    cuda: int
    ort_versions: str = ""  # a specifier, to install onnxruntime-gpu afresh
    families: tuple[str, ...] = ()
    numpy_1: bool = False
    cudnn_exclusion: str = ""  # to add to cuDNN's specifier


def condemns_the_build(problem: Problem) -> bool:
    """Whether the driver or the GPU cannot run the installed ONNX Runtime itself."""
    return problem.code in ("driver-too-old", "gpu-unsupported") and not problem.culprits


def change_for(
    problem: Problem, installation: Installation, target: Target, build_is_usable: bool
) -> Change | None:
    if target.system not in DRIVER_NAMES or "driver" in problem.culprits:
        return None
    ort, torch_cuda = installation.ort, installation.torch_cuda
    choices = suitable_builds(target, torch_cuda)
    # A prediction comes from facts that the choices already suit. A failure contradicts those.
    if problem.code == "driver-too-old" and not problem.predicted:
        choices = [build for build in choices if build.cuda < ort.cuda]
    families = tuple(name for name in problem.culprits if name != "numpy")

    gpu_wheel = installation.packages.get(GPU_WHEEL)
    if problem.code == "ort-conflict" and gpu_wheel and build_is_usable:  # keep the user's choice
        version = gpu_wheel.version
        return Change(ort.cuda, f"=={version}", numpy_1=predates_numpy_2(version))

    # Rather than a second CUDA beside torch's, an ONNX Runtime for the same one.
    can_join_torch = bool(choices) and choices[0].cuda == torch_cuda and ort.cuda != torch_cuda
    needs_cuda_libraries = bool(families) and families != ("tensorrt",)
    if not ort.cuda or not build_is_usable or (can_join_torch and needs_cuda_libraries):
        return _install(choices[0], builds.STACK) if choices else None

    if problem.code == "ort-conflict":
        same_cuda = [build for build in choices if build.cuda == ort.cuda]
        return _install(same_cuda[0], ()) if same_cuda else None
    if "numpy" in problem.culprits and ort.predates_numpy_2:
        return Change(ort.cuda, numpy_1=True)
    if not families:
        return None
    return Change(ort.cuda, families=families, cudnn_exclusion=_unfit_cudnn(problem, installation))


def suitable_builds(target: Target, torch_cuda: int) -> list[Build]:
    """Best first. Sharing torch's libraries is the safest."""
    suitable = [build for build in builds.BUILDS if _suits(build, target)]
    like_torch = [build for build in suitable if build.cuda == torch_cuda]
    return like_torch + [build for build in suitable if build.cuda != torch_cuda]


def _suits(build: Build, target: Target) -> bool:
    if target.python < build.oldest_python:
        return False
    if build.newest_python and target.python > build.newest_python:
        return False
    gpu_code = build.gpu_code(target.system, target.processor)
    if not gpu_code or not target.driver_runs(build.cuda):
        return False
    usable = [code for code in gpu_code if target.driver_compiles(code.cuda)]
    return target.arch is None or any(code.runs_on(target.arch) for code in usable)


def _unfit_cudnn(problem: Problem, installation: Installation) -> str:
    """Reinstalling that release would cure nothing."""
    release = builds.CUDNN_THAT_TAKES_A_STRANGERS_PART
    wheel = installation.packages.get(f"nvidia-cudnn-cu{installation.ort.cuda}")
    if problem.code == "library-mismatch" and wheel and wheel.version.startswith(release):
        return f",!={release}*"
    return ""


def _install(build: Build, families: tuple[str, ...]) -> Change:
    numpy_1 = build.cuda <= builds.LAST_CUDA_WITH_NUMPY_1
    return Change(build.cuda, build.versions, families, numpy_1)
