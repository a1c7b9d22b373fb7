"""Giving problems the commands to paste. That uses no network, so no resolver has seen them."""

from __future__ import annotations

from typing import Sequence

from ortboot._advice import conda
from ortboot._advice.assessment import JETPACK, Assessment, can_be_cured
from ortboot._advice.installation import EXTERNALLY_MANAGED, NO_PIP, Installation, read_installation
from ortboot._advice.stacks import Stack, remarks_on
from ortboot._advice.wheels import Wheels, wheels_for
from ortboot._data.releases import BOUNDED_DEPENDENCIES, CPU_WHEEL, RIVALS
from ortboot._errors import Problem, Run, SetVariable
from ortboot._system import loader, ort_install
from ortboot._system.packages import allows, dependents_of, overlap, read_packages


def with_commands(problems: Sequence[Problem], assessment: Assessment) -> list[Problem]:
    """Return the problems, with the same commands for each that an install would cure."""
    installation, hindrance = assessment.installation, assessment.installation.installer.hindrance
    steps, remarks = [], [assessment.obstacle]
    if assessment.stacks:
        steps = _commands(assessment.stacks[0], assessment)
        remarks = [hindrance if steps else "", *remarks_on(assessment.stacks[0], assessment.target)]
    if assessment.obstacle == JETPACK:
        steps = [Run(("sudo", "apt", "install", "nvidia-jetpack"))]
    elif hindrance == EXTERNALLY_MANAGED:
        steps = []
    elif hindrance == NO_PIP and steps:
        steps.insert(0, Run((installation.executable, "-m", "ensurepip")))

    result, users = [], ", ".join(dependents_of(CPU_WHEEL, installation.packages, ()))
    for problem in problems:
        if can_be_cured(problem):
            if users and problem.code in ("ort-conflict", "ort-cpu-only"):
                remarks.insert(0, f"The CPU wheel is required by {users}, and so can come back.")
            problem, remarks = problem._replace(steps=tuple(steps)).with_evidence(*remarks), []
        result.append(problem)
    return result


def command_to_install(name: str) -> Run:
    """Return the command with which this environment's own tool adds a package."""
    host = loader.this_host()
    installation = read_installation(host, ort_install.installed(host), read_packages(host))
    if installation.installer.kind == "conda":
        return conda.commands(Wheels({name: ""}), installation)[0]
    if installation.project:
        return Run((*installation.installer.command, "add", name))
    return Run((*installation.pip("install"), name))


def _commands(stack: Stack, assessment: Assessment) -> list[Run | SetVariable]:
    """Return the installer's own commands if they can do no harm, and else `ortboot fix`."""
    installation, target = assessment.installation, assessment.target
    if installation.installer.kind == "conda":  # Its solver heeds all that is installed.
        commands = conda.commands(conda.packages_for(stack, installation), installation)
        return [*conda.assumed_driver(stack, target), *commands] if commands else []
    wheels = wheels_for(stack, installation, target)
    if not wheels.to_install(installation):
        return []
    # After an uninstall, a failed download would leave no ONNX Runtime at all.
    if not (wheels.remove or _others_have_a_say(stack, wheels, installation)):
        return [*_pips_commands(wheels, installation)]
    flags = ["--tensorrt"] if assessment.resolution.request.tensorrt else []
    for one in target.split_by_gpu() if target.is_described else ():
        flags += ["--gpu", one.gpu.name] if one.gpu else []
        flags += ["--driver", one.driver.release] if one.driver else []
    return [Run((installation.executable, "-m", "ortboot", "fix", "--yes", *flags))]


def _pips_commands(wheels: Wheels, installation: Installation) -> list[Run]:
    install, commands = installation.pip("install"), []
    wanted = [
        each for each in wheels.to_install(installation) if each not in map(str, wheels.aside)
    ]
    damaged = [f"{name}=={installation.version_of(name)}" for name in wheels.reinstall]
    damaged = [each for each in damaged if each in wanted]
    if damaged:
        commands.append(Run((*install, "--force-reinstall", "--no-deps", *damaged)))
    if len(wanted) > len(damaged):
        commands.append(Run((*install, *(each for each in wanted if each not in damaged))))
    return commands + wheels.install_aside(installation)


def _others_have_a_say(stack: Stack, wheels: Wheels, installation: Installation) -> bool:
    """Return whether a project or another package has requirements that an install could break."""
    if installation.uses_conda or installation.project or installation.other_tool:
        return True
    for name, package in installation.packages.items():
        for each in () if name in wheels.needed else package.requirements():
            specifier = str(each.specifier)
            is_capped = each.name in BOUNDED_DEPENDENCIES and not allows(specifier, "9999")
            if stack.releases and (is_capped or each.name in RIVALS):
                return True
            if each.name in wheels.needed and not overlap(specifier, wheels.needed[each.name]):
                return True
    return bool(installation.declaring_files())
