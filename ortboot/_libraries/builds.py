"""Reading the tables of builds, to find the releases that will install and run on a target.

A release is judged by the same rules as an installed one, but from its row in a table instead of
its files. Nothing on the path of preload() imports this module.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

from ortboot._data import gpu_builds, libraries
from ortboot._data.gpu_builds import Build
from ortboot._gpu.target import Target
from ortboot._libraries import compatibility
from ortboot._system.host import dotted, version_numbers


class Releases(NamedTuple):
    """A range of releases for one CUDA major, all of which install and run on a target.

    Attributes:
        rows: Consecutive rows of a table, newest first.
        are_all_for_this_cuda: Whether the table has no other row for their CUDA major.
    """

    rows: tuple[Build, ...]
    are_all_for_this_cuda: bool

    @property
    def cuda(self) -> int:
        """The CUDA major that the releases are built for."""
        return self.rows[0].cuda

    @property
    def versions(self) -> str:
        """The range as a version specifier, such as ">=1.19,<1.27"."""
        first, below = self.rows[-1].first, self.rows[0].below
        return f">={first},<{below}" if below else f">={first}"


def ort_rows(target: Target, on_conda: bool) -> Sequence[Build]:
    """Return the builds of ONNX Runtime for a target's platform, from conda-forge or PyPI."""
    if target.jetson and (on_conda or not target.driver):
        # Only the wheels for CUDA 13 have code for a Jetson, and they need a recent JetPack.
        return ()
    table = gpu_builds.ORT_ON_CONDA if on_conda else gpu_builds.ORT_WHEELS
    return table.get((target.system, target.processor), ())


def suitable(rows: Sequence[Build], target: Target, preferred_cuda: int = 0) -> list[Releases]:
    """Return the newest range of ONNX Runtime that suits a target, for each CUDA major.

    The preferred major comes first, and then the others from the newest down. A major is left out
    if no cuDNN for it suits the target.
    """
    majors = sorted({row.cuda for row in rows}, reverse=True)
    majors.sort(key=lambda cuda: cuda != preferred_cuda)
    ranges = [_newest_range(rows, cuda, target) for cuda in majors]
    return [each for each in ranges if each and cudnn_versions(each.cuda, 0, target)]


def cudnn_versions(cuda: int, major: int, target: Target) -> str:
    """Return a specifier for the releases of cuDNN that suit a target, or "" if none does.

    Args:
        cuda: The CUDA major that cuDNN has to be built for.
        major: cuDNN's own major, or 0 for the one that usually goes with that CUDA.
        target: The machine to run on.
    """
    major = major or libraries.usual_cudnn(cuda)
    rows = [row for row in _cudnn_rows(target, cuda) if version_numbers(row.first)[0] == major]
    if not rows:
        return f"=={major}.*"  # Nothing is known about this pair, so nothing is ruled out.
    releases = _newest_range(rows, cuda, target)
    if releases is None:
        return ""
    return f"=={major}.*" if releases.are_all_for_this_cuda else releases.versions


def tensorrt_versions(cuda: int, target: Target) -> str:
    """Return a specifier for the wheels of TensorRT that serve every GPU of a target, or ""."""
    wheels = gpu_builds.TENSORRT_WHEELS.get(cuda)
    if wheels is None:
        return ""
    first, below = wheels
    if target.processor == "aarch64":
        first = max(first, gpu_builds.FIRST_TENSORRT_WHEEL_FOR_ARM)
    for gpu in target.gpus:
        first_for_gpu, below_for_gpu = gpu_builds.tensorrt_range(gpu.arch)
        first, below = max(first, first_for_gpu), min(below, below_for_gpu)
    if first >= below:
        return ""
    if (first, below) == wheels:
        return f"=={first[0]}.*"
    return f">={dotted(first)},<{dotted(below)}"


def why_none(target: Target, on_conda: bool) -> str:
    """Say that no build suits a target, and what would help."""

    def would_work(other: Target, on_conda: bool = on_conda) -> bool:
        return bool(suitable(ort_rows(other, on_conda), other))

    if target.why_impossible():
        return target.why_impossible()
    major, minor = target.python
    nearest_first = sorted(range(minor - 8, minor + 8), key=lambda other: abs(other - minor))
    pythons = [each for each in nearest_first if would_work(target._replace(python=(major, each)))]
    if would_work(target):
        way_out = "The one that should has failed; update the driver."
    elif target.jetson and not pythons:
        way_out = "NVIDIA has its own onnxruntime-gpu for each JetPack."
    elif would_work(target, on_conda=False):
        way_out = "PyPI has one: use a virtual environment."
    elif would_work(target._replace(driver=None)):
        way_out = "A newer driver would do."
    elif pythons:
        way_out = f"Python {major}.{pythons[0]} would do."
    elif would_work(target._replace(glibc=None)):
        way_out = "A Linux with a newer glibc would do."
    elif target.other_gpus and all(map(would_work, target.split_by_arch())):
        way_out = "An installation for each GPU would do."
    else:
        way_out = 'fallback="cpu" runs on the CPU.'
    source = "conda-forge" if on_conda else "PyPI"
    where = f"Python {major}.{minor} on {target.system} {target.processor}"
    machine = "any GPU" if target.has_no_gpu else target
    return f"No build of ONNX Runtime on {source} for {where} runs on {machine}. {way_out}"


def row_of(version: str, rows: Sequence[Build]) -> Build | None:
    """Return the row whose range holds a version, or None if there is none."""
    numbers = version_numbers(version)
    for row in rows:
        is_below = not row.below or numbers < version_numbers(row.below)
        if version_numbers(row.first) <= numbers and is_below:
            return row
    return None


def runs(row: Build, target: Target) -> bool:
    """Return whether a build runs on each GPU of a target, with that GPU's driver."""
    if target.why_impossible() or not target.driver_runs(row.cuda):
        return False
    code = row.gpu_code()
    return not any(
        compatibility.gpu_code_problems("", "", code, one_gpu) for one_gpu in target.split_by_arch()
    )


def has_only_ptx(row: Build, target: Target) -> bool:
    """Return whether a build lacks machine code for a GPU, so that the driver must compile it."""
    machine_code = [code for code in row.gpu_code() if not code.ptx]
    archs = [gpu.arch for gpu in target.gpus if gpu.arch]
    return any(not any(code.runs_on(arch) for code in machine_code) for arch in archs)


def within_reach(rows: Sequence[Build], target: Target) -> Target:
    """Return a target without those of its other GPUs that no build serves along with the first.

    An old GPU that only drives the screen must not stand in the way of a fix. A target that the
    user has described is returned whole, because each of its GPUs was asked for.
    """
    if target.is_described:
        return target
    served = target._replace(other_gpus=())
    for gpu in target.other_gpus:
        wider = served._replace(other_gpus=(*served.other_gpus, gpu))
        if suitable(rows, wider):
            served = wider
    return served


def _suits(row: Build, target: Target) -> bool:
    """Return whether a build has a package for a target's Python and glibc, and runs there."""
    oldest, newest = row.pythons
    _, python = target.python
    if python < oldest or (newest is not None and python > newest):
        return False
    if target.glibc is not None and target.glibc < row.glibc:
        return False
    return runs(row, target)


def _cudnn_rows(target: Target, cuda: int) -> list[Build]:
    """Return the builds of cuDNN for a target's platform and a CUDA major."""
    rows = gpu_builds.CUDNN_WHEELS.get((target.system, target.processor), ())
    return [row for row in rows if row.cuda == cuda]


def _newest_range(rows: Sequence[Build], cuda: int, target: Target) -> Releases | None:
    """Return the newest consecutive rows for a CUDA major that install and run on a target."""
    rows = [row for row in rows if row.cuda == cuda]
    for suits, group in itertools.groupby(rows, lambda row: _suits(row, target)):
        if suits:
            found = tuple(group)
            return Releases(found, are_all_for_this_cuda=len(found) == len(rows))
    return None
