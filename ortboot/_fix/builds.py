"""Which releases of ONNX Runtime and cuDNN pass, for a target, the checks of installed ones."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

from ortboot._data import gpu_builds, libraries
from ortboot._data.gpu_builds import Build
from ortboot._gpu.target import Target
from ortboot._libraries import compatibility
from ortboot._system.host import version_numbers


class Releases(NamedTuple):
    """Consecutive rows of a table, all of which pass."""

    rows: tuple[Build, ...]  # newest first
    are_all_for_this_cuda: bool

    @property
    def cuda(self) -> int:
        return self.rows[0].cuda

    @property
    def versions(self) -> str:
        first, below = self.rows[-1].first, self.rows[0].below
        return f">={first},<{below}" if below else f">={first}"


def ort_rows(target: Target, on_conda: bool) -> Sequence[Build]:
    if target.jetson and (on_conda or not target.driver):
        return ()  # only wheels for CUDA 13 have code for one, and only a new JetPack runs those
    table = gpu_builds.ORT_ON_CONDA if on_conda else gpu_builds.ORT_WHEELS
    return table.get((target.system, target.processor), ())


def suitable(rows: Sequence[Build], target: Target, preferred_cuda: int = 0) -> list[Releases]:
    """One for each CUDA major that will do, best first."""
    majors = sorted({row.cuda for row in rows}, key=lambda cuda: (cuda == preferred_cuda, cuda))
    found = (_newest_that_pass(rows, cuda, target) for cuda in reversed(majors))
    return [each for each in found if each and cudnn_versions(each.cuda, 0, target)]


def cudnn_versions(cuda: int, major: int, target: Target) -> str:
    """A specifier, or "" if no release will do. `major` is cuDNN's own, or 0 for the usual one."""
    major = major or libraries.usual_cudnn(cuda)
    rows = [row for row in _cudnn_rows(target, cuda) if version_numbers(row.first)[0] == major]
    if not rows:  # an unusual pair, of which nothing is known
        return f"=={major}.*"
    releases = _newest_that_pass(rows, cuda, target)
    if releases is None:
        return ""
    return f"=={major}.*" if releases.are_all_for_this_cuda else releases.versions


def cudnn_runs(cuda: int, version: str, target: Target) -> bool:
    row = row_of(version, _cudnn_rows(target, cuda))
    return runs(row, target) if row else target.driver_runs(cuda)


def row_of(version: str, rows: Sequence[Build]) -> Build | None:
    for row in rows:
        is_below = not row.below or version_numbers(version) < version_numbers(row.below)
        if version_numbers(row.first) <= version_numbers(version) and is_below:
            return row
    return None


def passes(row: Build, target: Target) -> bool:
    return can_be_installed(row, target) and runs(row, target)


def can_be_installed(row: Build, target: Target) -> bool:
    (oldest, newest), (_, python) = row.pythons, target.python
    if python < oldest or (newest is not None and python > newest):
        return False
    return target.glibc is None or target.glibc >= row.glibc


def runs(row: Build, target: Target) -> bool:
    if not target.driver_runs(row.cuda):
        return False
    code = row.gpu_code()
    return not any(
        compatibility.gpu_code_problems("", "", code, one) for one in target.split_by_arch()
    )


def has_only_ptx(row: Build, target: Target) -> bool:
    machine_code = [code for code in row.gpu_code() if not code.ptx]
    archs = [one.arch for one in target.split_by_arch() if one.arch]
    return any(not any(code.runs_on(arch) for code in machine_code) for arch in archs)


def within_reach(rows: Sequence[Build], target: Target) -> Target:
    """Less the other GPUs here that no build serves too, such as an old one for the screen."""
    if target.is_described:
        return target
    served = target._replace(other_gpus=())
    for gpu in target.other_gpus:
        wider = served._replace(other_gpus=(*served.other_gpus, gpu))
        if suitable(rows, wider):
            served = wider
    return served


def _cudnn_rows(target: Target, cuda: int) -> list[Build]:
    rows = gpu_builds.CUDNN_WHEELS.get((target.system, target.processor), ())
    return [row for row in rows if row.cuda == cuda]


def _newest_that_pass(rows: Sequence[Build], cuda: int, target: Target) -> Releases | None:
    rows = [row for row in rows if row.cuda == cuda]
    for is_passing, group in itertools.groupby(rows, lambda row: passes(row, target)):
        if is_passing:
            run = tuple(group)
            return Releases(run, are_all_for_this_cuda=len(run) == len(rows))
    return None
