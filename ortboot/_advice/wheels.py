"""Turning a stack into wheels or conda packages: those that it needs, and those in its way."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Iterator

from packaging.requirements import Requirement

from ortboot._advice.installation import Installation
from ortboot._advice.stacks import Stack
from ortboot._data import libraries, nvidia_packages
from ortboot._data.nvidia_packages import Wheel
from ortboot._data.releases import BOUNDED_DEPENDENCIES, CPU_WHEEL, GPU_WHEEL
from ortboot._errors import Run, SetVariable
from ortboot._gpu.target import Target
from ortboot._libraries import builds
from ortboot._system.packages import allows, intersect, overlap

NUMPY_1 = Wheel("numpy", "<2")
# Only its build string tells whether it has CUDA. It brings its libraries along.
CONDA_ORT = "onnxruntime"


@dataclass
class Wheels:
    """The wheels of a stack, or its conda packages, beside what is installed."""

    needed: dict[str, str] = field(default_factory=dict)  # Each name has a version specifier.
    reinstall: list[str] = field(default_factory=list)  # These are damaged or overwritten.
    remove: list[str] = field(default_factory=list)  # These write to a needed wheel's paths.
    aside: list[Wheel] = field(default_factory=list)  # These would overwrite what a package pins.

    @property
    def specifiers(self) -> list[str]:
        return [name + versions for name, versions in self.needed.items()]

    def to_install(self, installation: Installation) -> tuple[str, ...]:
        """Return a requirement for each needed wheel that is not installed and sound."""
        requirements = []
        for name, versions in self.needed.items():
            have = installation.version_of(name)
            if not allows(versions, have):
                requirements.append(name + versions)
            elif name in self.reinstall:
                requirements.append(f"{name}=={have}")
        return (*requirements, *map(str, self.aside))

    def to_uninstall(self, installation: Installation) -> list[str]:
        """Return what has to go first. Removing one wheel also removes the files that it shares."""
        return [name for name in (*self.remove, *self.reinstall) if name in installation.packages]

    def install_aside(self, installation: Installation, *options: str) -> list[Run]:
        """Return the step for the wheels that must not overwrite a pinned one, if there are any."""
        where = ("--target", os.path.join(installation.home, libraries.SIDE_FOLDER))
        words = (*installation.pip("install"), *options, "--no-deps", "--upgrade", *where)
        return [Run((*words, *map(str, self.aside)))] if self.aside else []

    def add(self, wheel: Wheel, rivals: list[str], is_faulty: bool) -> None:
        self.needed[wheel.name] = wheel.versions
        self.remove += [name for name in rivals if name not in self.remove]
        if rivals or is_faulty:
            self.reinstall.append(wheel.name)


def wheels_for(stack: Stack, installation: Installation, target: Target) -> Wheels:
    """Return the wheels of a stack."""
    wheels, orts = Wheels(), installation.ort_wheels
    if stack.releases or GPU_WHEEL in orts:
        rivals = [name for name in orts if name != GPU_WHEEL]
        versions = _ort_versions(stack, installation, target)
        wheels.add(Wheel(GPU_WHEEL, versions), rivals, stack.ort_is_broken and GPU_WHEEL in orts)
    elif stack.ort_is_broken:
        name, *others = orts or [CPU_WHEEL]
        stand_in = installation.packages.get(name) if not orts else None
        wheels.add(Wheel(name, f"!={stand_in.version}" if stand_in else ""), others, True)
    if stack.numpy_1:
        wheels.add(NUMPY_1, [], is_faulty=False)

    pins = installation.pins
    present = [name for name in installation.packages if installation.version_of(name)]
    for family in stack.families:
        is_faulty = family in stack.faulty
        of_family = _wheels_of(family, stack, installation, target)
        for wheel in of_family:
            name, have = wheel.name, installation.version_of(wheel.name)
            rivals = [other for other in present if nvidia_packages.share_paths(name, other)]
            pin = pins[name].versions if name in pins else ""
            # Of TensorRT's wheels only the first holds the libraries.
            is_damaged = is_faulty and wheel == of_family[0] and allows(wheel.versions, have)
            if overlap(pin, wheel.versions) and not any(each in pins for each in rivals):
                versions = intersect(pin, wheel.versions) if pin else wheel.versions
                wheels.add(Wheel(name, versions), rivals, is_damaged)
            elif is_faulty:
                wheels.aside.append(wheel)
    return wheels


def objections(
    stack: Stack, wheels: Wheels, installation: Installation
) -> Iterator[tuple[str, Requirement]]:
    """Yield each installed package that an install could break, with the requirement at stake."""
    for name, package in installation.packages.items():
        for each in () if name in wheels.needed else package.requirements():
            specifier = str(each.specifier)
            is_capped = each.name in BOUNDED_DEPENDENCIES and not allows(specifier, "9999")
            wanted = wheels.needed.get(each.name)
            if (stack.releases and is_capped) or (wanted and not overlap(specifier, wanted)):
                yield name, each


def _ort_versions(stack: Stack, installation: Installation, target: Target) -> str:
    """Return the releases of the GPU wheel that belong to a stack."""
    if stack.releases:
        return stack.releases.versions
    have = installation.version_of(GPU_WHEEL)
    for releases in builds.suitable(builds.ort_rows(target, on_conda=False), target):
        if releases.cuda == stack.cuda and allows(releases.versions, have):
            return releases.versions
    return f"=={have}"  # It is not PyPI's build.


def _wheels_of(
    family: str, stack: Stack, installation: Installation, target: Target
) -> list[Wheel]:
    """Return the wheels that hold a family of libraries."""
    major = 0 if stack.releases else installation.major_linked(family)
    wheel = nvidia_packages.wheel(family, stack.cuda, major)
    if wheel is None:
        return []
    if family != "tensorrt":
        return [wheel._replace(versions=stack.cudnn_versions) if family == "cudnn" else wheel]

    # TensorRT's libraries and its Python bindings work only at one version, and for one CUDA.
    versions = builds.tensorrt_versions(stack.cuda, target) or wheel.versions
    names = [nvidia_packages.parse_name(name) for name in (wheel.name, *installation.packages)]
    parts = [name._replace(cuda=stack.cuda) for name in names if name.cuda]
    parts = [*dict.fromkeys(name for name in parts if name.base == "tensorrt")]
    have = [installation.version_of(str(name)) for name in parts]
    versions = next((f"=={each}" for each in have if allows(versions, each)), versions)
    return [Wheel(str(name), versions) for name in parts]


def conda_packages_for(stack: Stack, installation: Installation) -> Wheels:
    """Return the conda packages to install, with their specs, and those that have lost files."""
    installed, faulty = installation.conda_packages, []
    # For another CUDA, the solver replaces every library anyway.
    if not stack.releases or installed.get("cuda-version", "").startswith(f"{stack.cuda}."):
        for family in (each for each in stack.faulty if each in nvidia_packages.PACKAGES):
            names = nvidia_packages.PACKAGES[family]
            is_split = family == "cudnn" or stack.cuda >= nvidia_packages.FIRST_CUDA_SPLIT_ON_CONDA
            faulty.append(names.conda if is_split else "cudatoolkit")
            faulty += [name for name in names.conda_files if name in installed]
    if stack.ort_is_broken:
        faulty.append(CONDA_ORT)

    needed = {name: "" for name in faulty if name not in installed}
    if stack.releases and stack.releases.are_all_for_this_cuda:
        needed[CONDA_ORT] = "=*=*cuda*"  # The solver knows best which there is for this Python.
    elif stack.releases:
        needed[CONDA_ORT] = f"{stack.releases.versions}[build=*cuda*]"
    is_bounded = any(sign in stack.cudnn_versions for sign in "<>!")
    if "cudnn" in needed or (is_bounded and "cudnn" in stack.families):
        needed["cudnn"] = stack.cudnn_versions
    if stack.numpy_1 and not stack.releases:
        needed[NUMPY_1.name] = NUMPY_1.versions
    if needed and stack.cuda:
        needed["cuda-version"] = f"={stack.cuda}"
    return Wheels(needed, reinstall=[name for name in dict.fromkeys(faulty) if name in installed])


def conda_commands(packages: Wheels, installation: Installation) -> list[Run]:
    """Return the commands that install some conda packages."""
    install = (*installation.installer.command, "install", "-y", "-p", installation.prefix)
    install += ("-c", "conda-forge")
    # conda would solve a bare name again, and might take a build without CUDA.
    exact = [installation.conda_specs[name] for name in packages.reinstall]
    repair = [Run((*install, "--force-reinstall", *exact))] if exact else []
    return repair + ([Run((*install, *packages.specifiers))] if packages.needed else [])


def assumed_driver(stack: Stack, target: Target) -> list[SetVariable]:
    """Return the step that tells the solver of a driver which is not on this machine.

    https://docs.conda.io/projects/conda/en/stable/user-guide/tasks/manage-virtual.html
    """
    if not stack.cuda or (target.driver and not target.is_described):
        return []
    major, minor = (target.driver and target.driver.cuda) or (stack.cuda, 0)
    return [SetVariable("CONDA_OVERRIDE_CUDA", f"{major}.{minor}")]
