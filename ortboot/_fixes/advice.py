"""Giving each problem the steps that cure it, where installing something can."""

from __future__ import annotations

from typing import Sequence

from ortboot._fixes import choose, installers
from ortboot._machine.packages import Installation
from ortboot._problem import CURED_BY_INSTALLING, LIBRARY_CODES, Problem, Run
from ortboot._target import Target

INSTALL_JETPACK = Run(("sudo", "apt", "install", "nvidia-jetpack"))


def with_fixes(
    problems: Sequence[Problem], installation: Installation, target: Target
) -> list[Problem]:
    """The problems are taken together, so that one's fix does not undo another's."""
    build_is_usable = target.driver_runs(installation.ort.cuda) and not any(
        choose.condemns_the_build(problem) for problem in problems
    )
    result = []
    for problem in problems:
        steps = _steps(problem, installation, target, build_is_usable) or problem.steps
        warnings = _who_brings_the_cpu_wheel(problem, installation)
        result.append(problem._replace(steps=steps).with_evidence(*warnings))
    return result


def _steps(
    problem: Problem, installation: Installation, target: Target, build_is_usable: bool
) -> tuple[Run, ...]:
    if problem.code not in CURED_BY_INSTALLING:
        return ()
    if target.jetson:  # PyPI's wheels are not for a Jetson's GPU
        return (INSTALL_JETPACK,) if problem.code in LIBRARY_CODES else ()
    change = choose.change_for(problem, installation, target, build_is_usable)
    return installers.steps(change, installation, target) if change else ()


def _who_brings_the_cpu_wheel(problem: Problem, installation: Installation) -> list[str]:
    if problem.code not in ("ort-conflict", "ort-cpu-only"):
        return []
    users = ", ".join(installation.required_by("onnxruntime"))
    return [f"The CPU wheel is required by {users}; an upgrade can bring it back."] if users else []
