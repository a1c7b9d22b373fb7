"""One change in the words of pip, uv, conda or pixi."""

from __future__ import annotations

import os
from typing import Iterator

from packaging.specifiers import SpecifierSet

from ortboot._facts import builds, libraries, releases
from ortboot._facts.locations import SIDE_FOLDER
from ortboot._fixes.choose import Change
from ortboot._machine.packages import Installation
from ortboot._problem import Run
from ortboot._target import Target

NUMPY_1 = "numpy<2"


def steps(change: Change, installation: Installation, target: Target) -> tuple[Run, ...]:
    if installation.installer.kind in ("pip", "uv"):
        return tuple(_wheel_steps(change, installation, target))
    return tuple(_conda_steps(change, installation, target))


def _wheel_steps(change: Change, installation: Installation, target: Target) -> Iterator[Run]:
    packages, pins = installation.packages, installation.torch_pins()
    remove, repair, install, aside = [], [], [], []
    if change.ort_versions:
        remove += [name for name in packages if name in releases.WHEELS]
        install.append(releases.GPU_WHEEL + change.ort_versions)
    if change.numpy_1:
        install.append(NUMPY_1)

    for name, versions in _wheels(change, installation, target):
        have = packages[name].version if name in packages else ""
        suits = bool(have) and SpecifierSet(versions).contains(have, prereleases=True)
        rivals = [other for other in packages if builds.share_paths(name, other)]
        would_replace_torchs = name in pins and bool(have) and not suits
        if would_replace_torchs or any(rival in pins for rival in rivals):
            aside.append(name + versions)
        elif rivals:  # whichever came last owns the files, and removing one removes them
            remove += rivals
            if have:
                remove.append(name)
            install.append(name + pins.get(name, versions))
        elif not suits:
            install.append(name + pins.get(name, versions))
        elif not change.ort_versions:  # recorded as installed, so its files must be damaged
            repair.append(f"{name}=={have}")

    program = installation.installer.command
    if installation.installer.kind == "uv":
        uninstaller = (*program, "uninstall", "--python", installation.executable)
        installer = (*program, "install", "--python", installation.executable)
    else:
        uninstaller = (*program, "uninstall", "-y")
        installer = (*program, "install")
    if remove:
        yield Run((*uninstaller, *remove))
    if repair:
        yield Run((*installer, "--force-reinstall", "--no-deps", *repair))
    if install:
        yield Run((*installer, *install))
    if aside:
        side_folder = os.path.join(installation.prefix, SIDE_FOLDER)
        yield Run((*installer, "--no-deps", "--upgrade", "--target", side_folder, *aside))


def _wheels(change: Change, installation: Installation, target: Target) -> Iterator[builds.Wheel]:
    for family in change.families:
        major = _major_needed(family, change, installation)
        wheel = builds.wheel(family, change.cuda, major, target.arch)
        if wheel and family == "cudnn":
            yield wheel._replace(versions=wheel.versions + change.cudnn_exclusion)
        elif wheel:
            yield wheel


def _conda_steps(change: Change, installation: Installation, target: Target) -> Iterator[Run]:
    specs = []
    if change.ort_versions:  # conda-forge's ONNX Runtime brings its own libraries along
        specs.append(f"onnxruntime[version='{change.ort_versions}',build='*cuda*']")
    else:
        for family in change.families:
            specs += _conda_specs(family, change, installation, target)
    if change.numpy_1:
        specs.append(NUMPY_1)
    if not specs:
        return

    specs = [*dict.fromkeys(specs), f"cuda-version={change.cuda}"]
    program = installation.installer.command
    if installation.installer.kind == "pixi":
        yield Run((*program, "add", *specs))
    else:
        where = ("-p", installation.prefix, "-c", "conda-forge")
        yield Run((*program, "install", "-y", "--force-reinstall", *where, *specs))


def _conda_specs(
    family: str, change: Change, installation: Installation, target: Target
) -> list[str]:
    if family not in builds.PACKAGES:
        return []
    packages = builds.PACKAGES[family]
    if family == "cudnn":
        major = _major_needed(family, change, installation)
        spec = packages.conda + builds.cudnn_versions(change.cuda, major, target.arch)
    elif change.cuda >= builds.FIRST_CUDA_SPLIT_ON_CONDA:
        spec = packages.conda
    else:
        spec = "cudatoolkit"
    return [spec, *(name for name in installation.conda_packages if name in packages.conda_files)]


def _major_needed(family: str, change: Change, installation: Installation) -> int:
    """The major that the installed ONNX Runtime links, if that is to stay; otherwise 0."""
    if change.ort_versions:
        return 0
    for name in installation.ort.linked + installation.ort.tensorrt:
        if libraries.family_of(name) == family:
            return libraries.major_of(name)
    return 0
