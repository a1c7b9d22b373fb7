"""Giving each problem that the plan answers the commands to paste."""

from __future__ import annotations

from typing import Sequence

from ortboot._data.releases import CPU_WHEEL
from ortboot._errors import Problem, Run, SetVariable
from ortboot._fix.installation import Installation
from ortboot._fix.plan import can_be_cured
from ortboot._fix.steps import Fix, Write
from ortboot._gpu.target import Target


def with_fix(
    problems: Sequence[Problem],
    fix: Fix,
    installation: Installation,
    target: Target,
    tensorrt: bool = False,
) -> list[Problem]:
    steps = _commands(fix, installation, target, tensorrt)
    remarks = fix.explanation
    result = []
    for problem in problems:
        if can_be_cured(problem):
            evidence = (*_who_brings_the_cpu_wheel(problem, installation), *remarks)
            problem = problem._replace(steps=steps).with_evidence(*evidence)
            remarks = ()  # once is enough
        result.append(problem)
    return result


def _commands(
    fix: Fix, installation: Installation, target: Target, tensorrt: bool
) -> tuple[Run | SetVariable, ...]:
    hindrance = installation.installer.hindrance
    if hindrance in ("externally managed", "no project") and fix.requirements:
        return ()
    commands = tuple(step for step in fix.steps if isinstance(step, (Run, SetVariable)))
    if any(isinstance(step, Write) for step in fix.steps):
        flags = (*_described(target), *(["--tensorrt"] if tensorrt else []))
        commands = (Run((installation.executable, "-m", "ortboot", "fix", "--yes", *flags)),)
    if hindrance == "no pip" and fix.requirements:
        return (Run((installation.executable, "-m", "ensurepip")), *commands)
    return commands


def _described(target: Target) -> list[str]:
    flags = []
    if target.is_described:
        for gpu in target.gpus:
            flags += ["--gpu", gpu.name]
        if target.driver:
            flags += ["--driver", target.driver.release]
    return flags


def _who_brings_the_cpu_wheel(problem: Problem, installation: Installation) -> list[str]:
    if problem.code not in ("ort-conflict", "ort-cpu-only"):
        return []
    users = ", ".join(installation.dependents_of(CPU_WHEEL))
    return [f"The CPU wheel is required by {users}; an upgrade can bring it back."] if users else []
