"""conda-forge's packages, whose ONNX Runtime brings its own libraries along."""

from __future__ import annotations

from typing import NamedTuple

from ortboot._data import nvidia_packages
from ortboot._errors import Run, SetVariable
from ortboot._fix.choose import Change
from ortboot._fix.installation import Installation
from ortboot._fix.steps import Fix, Step
from ortboot._fix.wheels import NUMPY_1
from ortboot._gpu.target import Target

ORT = "onnxruntime"  # with CUDA or without; the build string tells which


class Specs(NamedTuple):
    install: tuple[str, ...]
    repair: tuple[str, ...]  # the names of those that are installed, and lack files


def fix(change: Change, installation: Installation, target: Target) -> Fix:
    install, repair = specs(change, installation)
    command = (*installation.installer.command, "install", "-y", "-p", installation.prefix)
    steps = []
    if install:
        steps.append(Run((*command, "-c", "conda-forge", *install)))
    if repair:  # apart, as with this flag micromamba keeps the build that is installed
        steps.append(Run((*command, "-c", "conda-forge", "--force-reinstall", *repair)))
    if not steps:
        return Fix()
    return Fix(steps=(*assume_a_driver(change, target), *steps), requirements=install + repair)


def assume_a_driver(change: Change, target: Target) -> tuple[Step, ...]:
    """The solver asks this machine's, which an image build lacks.

    https://docs.conda.io/projects/conda/en/stable/user-guide/tasks/manage-virtual.html
    """
    if not change.cuda or (target.driver and not target.is_described):
        return ()
    major, minor = (target.driver.cuda if target.driver else None) or (change.cuda, 0)
    return (SetVariable("CONDA_OVERRIDE_CUDA", f"{major}.{minor}"),)


def specs(change: Change, installation: Installation) -> Specs:
    installed = installation.conda_packages
    keeps_its_cuda = installed.get("cuda-version", "").startswith(f"{change.cuda}.")
    faulty = [name for family in change.faulty for name in _packages(family, change, installation)]
    if change.new_ort and not keeps_its_cuda:
        faulty = []  # the solver replaces them all
    if change.ort_is_broken:
        faulty.append(ORT)

    install = {name: "" for name in faulty if name not in installed}
    if change.new_ort and change.new_ort.are_all_for_this_cuda:
        install[ORT] = "=*=*cuda*"  # the solver knows best which there is for this Python
    elif change.new_ort:
        install[ORT] = f"{change.new_ort.versions}[build=*cuda*]"
    is_bounded = any(sign in change.cudnn_versions for sign in "<>!")
    if "cudnn" in install or (is_bounded and "cudnn" in change.families):
        install["cudnn"] = change.cudnn_versions
    if change.numpy_1 and not change.new_ort:
        install[NUMPY_1.name] = NUMPY_1.versions
    if install and change.cuda:
        install["cuda-version"] = f"={change.cuda}"
    repair = dict.fromkeys(name for name in faulty if name in installed)
    return Specs(tuple(name + versions for name, versions in install.items()), tuple(repair))


def _packages(family: str, change: Change, installation: Installation) -> list[str]:
    if family not in nvidia_packages.PACKAGES:
        return []
    packages = nvidia_packages.PACKAGES[family]
    is_split = family == "cudnn" or change.cuda >= nvidia_packages.FIRST_CUDA_SPLIT_ON_CONDA
    holders = [name for name in packages.conda_files if name in installation.conda_packages]
    return [packages.conda if is_split else "cudatoolkit", *holders]
