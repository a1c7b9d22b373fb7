"""Listing the stacks of ONNX Runtime and NVIDIA's libraries that suit the hardware, best first."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence, Tuple

from ortboot._advice.installation import Installation
from ortboot._data import libraries, nvidia_packages
from ortboot._data.releases import GPU_WHEEL, LAST_CUDA_WITH_NUMPY_1
from ortboot._errors import Problem
from ortboot._gpu.target import Target
from ortboot._libraries import builds
from ortboot._libraries.builds import Releases
from ortboot._system.host import version_numbers
from ortboot._system.ort_install import predates_numpy_2

NO_GPU = (
    "This machine has no NVIDIA GPU, so the build without CUDA suits it. "
    "To install for another, describe that: `ortboot fix --gpu T4 --driver 535`."
)
# Given a CUDA major, this returns the families of which ORT for it would find no working copy.
FaultyWith = Callable[[int], Tuple[str, ...]]


class Stack(NamedTuple):
    """An ONNX Runtime with its libraries, in terms that fit every installer."""

    cuda: int  # This is 0 for the build without CUDA.
    releases: Releases | None = None  # This is None if the installed release is to stay.
    ort_is_broken: bool = False  # If so, it has to be installed even if its version is right.
    families: tuple[str, ...] = ()  # These libraries are to come from packages.
    faulty: tuple[str, ...] = ()  # These families have no working copy now.
    cudnn_versions: str = ""
    numpy_1: bool = False


def stacks_for(
    problems: Sequence[Problem],
    installation: Installation,
    target: Target,
    faulty_with: FaultyWith,
    upgrade: bool = False,
) -> tuple[Stack, ...]:
    """Return the stacks that would cure the problems. The installed release leads if it can run."""
    is_broken = any(problem.code in ("ort-missing", "ort-conflict") for problem in problems)
    if installation.uses_conda and len(installation.ort_wheels) > 1:
        is_broken = True  # conda can only take out a wheel beneath its package by reinstalling.
    if is_for_the_cpu(installation, target):
        numpy_1 = "numpy" in culprits_of(problems)
        return (Stack(0, ort_is_broken=is_broken, numpy_1=numpy_1),)

    # One version may be built for several CUDA majors or GPUs, so its number proves nothing.
    is_unfit = is_broken or any(map(_condemns_ort, problems))
    new = [
        _new_stack(releases, installation, target, faulty_with, is_unfit)
        for releases in _suitable_releases(problems, installation, target)
    ]
    new = [stack for stack in new if _has_tensorrt(stack, target)]
    kept = _kept_stack(problems, installation, target, faulty_with, is_broken)
    if kept is None or not _has_tensorrt(kept, target) or (upgrade and new):
        return tuple(new)
    # Rather than put a second CUDA beside torch's, take an ONNX Runtime for the same one.
    needs_cuda = bool(set(kept.faulty) - {"tensorrt"})
    if needs_cuda and new and kept.cuda != new[0].cuda == installation.torch_cuda:
        return (new[0], kept, *new[1:])
    return (kept, *new)


def is_for_the_cpu(installation: Installation, target: Target) -> bool:
    """Return whether CUDA is unwanted, as there is no GPU and nobody has installed it."""
    return target.has_no_gpu and not (installation.ort.cuda or GPU_WHEEL in installation.packages)


def remarks_on(stack: Stack, target: Target) -> list[str]:
    """Return what a user should know about a stack before installing it."""
    if not stack.cuda:
        return [NO_GPU if target.system in libraries.DRIVER_NAMES else "This system has no CUDA."]
    remarks = []
    if stack.releases and builds.has_only_ptx(stack.releases.rows[0], target):
        remarks.append("The driver must compile this build, so its first start takes minutes.")
    if stack.releases and target.driver is None:
        remarks.append("The driver is unknown, so a recent one is assumed. --driver names another.")
    return remarks


def culprits_of(problems: Sequence[Problem]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for problem in problems for name in problem.culprits))


def _has_tensorrt(stack: Stack, target: Target) -> bool:
    return "tensorrt" not in stack.faulty or bool(builds.tensorrt_versions(stack.cuda, target))


def _condemns_ort(problem: Problem) -> bool:
    """Return whether the driver or the GPU cannot run the installed ONNX Runtime itself."""
    return problem.code in ("driver-too-old", "gpu-unsupported") and not problem.culprits


def _suitable_releases(
    problems: Sequence[Problem], installation: Installation, target: Target
) -> list[Releases]:
    """Return a range of releases for each CUDA major that would run, best first."""
    ort, rows = installation.ort, builds.ort_rows(target, installation.uses_conda)
    # Sharing torch's libraries is the safest, and a conda environment holds only one CUDA.
    preferred = installation.torch_cuda
    if installation.uses_conda and not preferred:
        present = version_numbers(installation.conda_packages.get("cuda-version", ""))
        preferred = present[0] if present else nvidia_packages.USUAL_CUDA_ON_CONDA

    # A failure that was seen contradicts the tables, so the build that failed is left out.
    seen = {each.code for each in problems if _condemns_ort(each) and not each.predicted}
    failed = builds.row_of(ort.version, [row for row in rows if row.cuda == ort.cuda])
    if "driver-too-old" in seen:
        rows = [row for row in rows if row.cuda < ort.cuda]
    elif seen and failed:
        newer, older = rows[: rows.index(failed)], rows[rows.index(failed) + 1 :]
        rows = newer if builds.suitable(newer, target) else older
    return builds.suitable(rows, target, preferred)


def _kept_stack(
    problems: Sequence[Problem],
    installation: Installation,
    target: Target,
    faulty_with: FaultyWith,
    is_broken: bool,
) -> Stack | None:
    """Return the stack around the installed release, or None if that release cannot work."""
    ort, version = installation.ort, installation.version_of(GPU_WHEEL)
    cuda, numpy_1 = ort.cuda, "numpy" in culprits_of(problems)
    if is_broken or len(installation.ort_wheels) > 1:
        # It will be installed again, and PyPI's build of it need not be the one that is here.
        row = builds.row_of(version, builds.ort_rows(target, on_conda=False))
        if installation.uses_conda or not (version and row and builds.runs(row, target)):
            return None
        cuda, numpy_1 = row.cuda, predates_numpy_2(version)
    if not cuda or ort.cuda not in (0, cuda) or any(map(_condemns_ort, problems)):
        return None

    culprits = culprits_of(problems) if cuda == ort.cuda else faulty_with(cuda)
    faulty = tuple(name for name in culprits if name in libraries.FAMILIES)
    cudnn = builds.cudnn_versions(cuda, installation.major_linked("cudnn"), target)
    if "cudnn" in faulty and not cudnn:
        return None
    unsound = nvidia_packages.CUDNN_WITH_UNSHIPPED_PART
    have = installation.version_of(f"nvidia-cudnn-cu{cuda}")
    have = have or installation.conda_packages.get("cudnn", "")
    if have.startswith(unsound) and any(each.code == "library-mismatch" for each in problems):
        cudnn += f",!={unsound}*"  # Reinstalling that release would cure nothing.
    # Wheels that were installed by hand belong to the stack too, or a sync would remove them.
    names = zip(nvidia_packages.STACK, nvidia_packages.stack_names(cuda))
    families = [*(family for family, name in names if installation.version_of(name)), *faulty]
    return Stack(cuda, None, is_broken, tuple(dict.fromkeys(families)), faulty, cudnn, numpy_1)


def _new_stack(
    releases: Releases,
    installation: Installation,
    target: Target,
    faulty_with: FaultyWith,
    ort_is_unfit: bool,
) -> Stack:
    """Return the stack around a range of releases."""
    cuda, whole = releases.cuda, nvidia_packages.STACK
    faulty = tuple(name for name in faulty_with(cuda) if name in (*whole, "tensorrt"))
    # A copy that happens to be on this machine is not on the next, but torch's comes with torch.
    # A project may have installs without torch, so it names the wheels that torch has too.
    is_torchs = cuda == installation.torch_cuda and not (installation.project and installation.pins)
    families = [*faulty] if is_torchs else [*whole, *faulty]
    names = map(nvidia_packages.parse_name, installation.packages)
    if any(name.base == "tensorrt" and name.cuda not in (0, cuda) for name in names):
        families.append("tensorrt")
    return Stack(
        cuda,
        releases,
        ort_is_broken=ort_is_unfit or installation.ort.cuda not in (0, cuda),
        families=tuple(dict.fromkeys(families)),
        faulty=faulty,
        cudnn_versions=builds.cudnn_versions(cuda, 0, target),
        numpy_1=cuda <= LAST_CUDA_WITH_NUMPY_1,
    )
