"""Commands that cure a problem, suited to the installer, the driver, the GPU and torch."""

from __future__ import annotations

import os
import sys
from typing import Iterable, Mapping, NamedTuple, Sequence

from packaging.specifiers import SpecifierSet

from . import _catalog, _driver, _loader, _packages, _search, _shell, _stacks
from ._errors import OrtbootError
from ._host import Host, numbers
from ._packages import Package
from ._runtime import FIRST_FOR_NUMPY_2, Runtime

GPU_WHEEL = "onnxruntime-gpu"
CURED_BY_INSTALLING = ("ort-", "library-", "driver-too-old", "gpu-unsupported")


class Situation(NamedTuple):
    host: Host
    runtime: Runtime
    packages: Mapping[str, Package]
    installer: tuple[str, ...]
    python: int  # the minor version
    driver: int = 0  # the newest CUDA major that it runs; like the rest, 0 if unknown
    arch: int = 0
    torch: int = 0  # its CUDA major
    conda: tuple[str, ...] = ()  # the names of the conda packages


class Change(NamedTuple):
    """What a fix is to do, before any installer's words are put to it."""

    cuda: int
    runtime: str = ""  # a version specifier, to install onnxruntime-gpu afresh
    families: tuple[str, ...] = ()
    numpy: str = ""


def advise(problems: Iterable[OrtbootError], host: Host, runtime: Runtime, arch: int = 0) -> None:
    """Fill in the `fix` of each problem that installing something can cure."""
    problems = [p for p in problems if p.code.startswith(CURED_BY_INSTALLING)]
    if not problems or host.bundle:  # a frozen app is mended by whoever built it
        return
    packages = _packages.installed(host)
    situation = Situation(
        host,
        runtime,
        packages,
        _packages.installer(host, packages),
        sys.version_info[1],
        _driver_cuda(host),
        arch,
        _search.torch_cuda(_search.torch_site(host)),
        _packages.conda_names(host),
    )
    unusable = any(
        p.code in ("driver-too-old", "gpu-unsupported") and not p._families for p in problems
    )
    for problem in problems:
        problem.fix = tuple(commands(problem, situation, unusable)) or problem.fix
        users = _packages.required_by(packages, "onnxruntime")
        if problem.code in ("ort-conflict", "ort-cpu-only") and users:
            line = f"The CPU wheel is required by {', '.join(users)}; an upgrade can bring it back."
            if line not in problem.message:
                problem.message += f"\n  {line}"


def commands(problem: OrtbootError, situation: Situation, unusable: bool = False) -> list[str]:
    """`unusable` says that the driver or the GPU cannot run the installed build."""
    host = situation.host
    if host.exists("/etc/nv_tegra_release"):  # PyPI's wheels are not for a Jetson's GPU
        return ["sudo apt install nvidia-jetpack"] if problem.code.startswith("library-") else []
    if host.system not in _catalog.DRIVER_NAMES:
        return []
    change = _change(problem, situation, unusable)
    if not change:
        return []
    write = _wheel_commands if situation.installer[-1] == "pip" else _conda_commands
    return [_shell.command(host, *words) for words in write(change, situation)]


def _change(problem: OrtbootError, situation: Situation, unusable: bool) -> Change | None:
    runtime, torch = situation.runtime, situation.torch
    builds = _stacks.builds(
        situation.host.system, situation.python, situation.driver, situation.arch
    )
    if problem.code == "driver-too-old":
        builds = [build for build in builds if build.cuda < runtime.cuda]
    builds.sort(key=lambda build: build.cuda != torch)  # sharing torch's libraries is the safest
    families = tuple(family for family in problem._families if family != "numpy")

    unusable = unusable or 0 < situation.driver < runtime.cuda
    at_odds_with_torch = builds and families and builds[0].cuda == torch != runtime.cuda
    gpu_wheel = situation.packages.get(GPU_WHEEL)
    if problem.code == "ort-conflict" and gpu_wheel and not unusable:  # keep the user's choice
        numpy = "<2" if numbers(gpu_wheel.version) < FIRST_FOR_NUMPY_2 else ""
        return Change(runtime.cuda, f"=={gpu_wheel.version}", numpy=numpy)
    if not runtime.cuda or unusable or (at_odds_with_torch and families != ("tensorrt",)):
        if not builds:
            return None
        cuda, versions = builds[0][:2]
        return Change(cuda, versions, _stacks.STACK, "<2" if cuda < 12 else "")

    numpy = "<2" if () < runtime.release < FIRST_FOR_NUMPY_2 else ""
    if problem.code == "ort-conflict":
        same = [build for build in builds if build.cuda == runtime.cuda]
        return (
            Change(runtime.cuda, same[0].versions, numpy="<2" * (runtime.cuda < 12))
            if same
            else None
        )
    if "numpy" in problem._families and numpy:
        return Change(runtime.cuda, numpy=numpy)
    return Change(runtime.cuda, families=families) if families else None


def _wheel_commands(change: Change, situation: Situation) -> list[Sequence[str]]:
    packages, pins = situation.packages, _packages.torch_pins(situation.packages)
    remove = [name for name in packages if change.runtime and _packages.is_runtime(name)]
    install = [GPU_WHEEL + change.runtime] if change.runtime else []
    install += [f"numpy{change.numpy}"] if change.numpy else []
    repair, aside = [], []
    for name, versions in _wheels(change, situation):
        have = packages[name].version if name in packages else ""
        rivals = [other for other in packages if _stacks.shares_files(name, other)]
        suits = bool(have) and SpecifierSet(versions).contains(have, prereleases=True)
        if any(other in pins for other in rivals) or (name in pins and have and not suits):
            aside.append(name + versions)
        elif rivals:  # whichever came last owns the files, and removing one removes them
            remove += [*rivals, *[name] * bool(have)]
            install.append(name + pins.get(name, versions))
        elif not suits:
            install.append(name + pins.get(name, versions))
        elif not change.runtime:  # recorded as installed, so its files must be damaged
            repair.append(f"{name}=={have}")

    uv = situation.installer[0] == "uv"
    python = ["--python", situation.host.executable] if uv else []
    side = os.path.join(situation.host.prefixes[0], _search.SIDE_FOLDER)
    steps = [
        (["uninstall", *python] if uv else ["uninstall", "-y"], remove),
        (["install", *python, "--force-reinstall", "--no-deps"], repair),
        (["install", *python], install),
        (["install", *python, "--no-deps", "--upgrade", "--target", side], aside),
    ]
    return [[*situation.installer, *verb, *names] for verb, names in steps if names]


def _conda_commands(change: Change, situation: Situation) -> list[Sequence[str]]:
    specs = [f"onnxruntime[version='{change.runtime}',build='*cuda*']"] if change.runtime else []
    specs += [f"numpy{change.numpy}"] if change.numpy else []
    # conda-forge's ONNX Runtime brings its own libraries along.
    for family in () if change.runtime else change.families:
        if family == "cudnn":
            major = _major_needed("cudnn", change, situation)
            specs.append("cudnn" + _stacks.wheel(family, change.cuda, major, situation.arch)[1])
        elif family in _stacks.PACKAGES:
            specs.append(_stacks.PACKAGES[family][1] if change.cuda >= 12 else "cudatoolkit")
        specs += [name for name in situation.conda if name in _stacks.CONDA_FILES.get(family, ())]
    if not specs:
        return []
    specs = [*dict.fromkeys(specs), f"cuda-version={change.cuda}"]
    if situation.installer == ("pixi",):
        return [["pixi", "add", *specs]]
    where = ["-p", situation.host.prefixes[0], "-c", "conda-forge"]
    return [[*situation.installer, "install", "-y", "--force-reinstall", *where, *specs]]


def _wheels(change: Change, situation: Situation) -> list[tuple[str, str]]:
    wheels = []
    for family in change.families:
        major = _major_needed(family, change, situation)
        on_pypi = major >= 10 if family == "tensorrt" else family in _stacks.PACKAGES
        if on_pypi and change.cuda >= 11:
            wheels.append(_stacks.wheel(family, change.cuda, major, situation.arch))
    return wheels


def _major_needed(family: str, change: Change, situation: Situation) -> int:
    names = () if change.runtime else situation.runtime.linked + situation.runtime.tensorrt
    return next((_catalog.major_of(n) for n in names if _catalog.family_of(n) == family), 0)


def _driver_cuda(host: Host) -> int:
    """The newest CUDA major that the driver runs, without starting or even loading it."""
    path = _search.driver_file(host)
    if path in _loader.loaded():
        return next(iter(_driver.cuda_version()), 0)
    release = numbers(_catalog.split(os.path.basename(os.path.realpath(path))).version)
    branch = release[0] if len(release) > 1 else 0  # the link's target is libcuda.so.580.95.05
    return max(
        (cuda for cuda, first in _catalog.DRIVER_BRANCHES.items() if branch >= first), default=0
    )
