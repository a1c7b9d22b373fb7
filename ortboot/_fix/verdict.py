"""What `check` and `fix` find: the problems of the installation, for the machines it is for."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ortboot._advice import commands, stacks
from ortboot._advice.assessment import Assessment, assess
from ortboot._errors import Failure, OrtbootError, Problem, bad_option, waiver_note
from ortboot._fix import targets
from ortboot._fix.plan import Job, Options
from ortboot._gpu import machine, query
from ortboot._gpu.target import Target, this_python
from ortboot._libraries import load
from ortboot._libraries.plan import LibraryRequest
from ortboot._ort import runtime
from ortboot._system import child, loader
from ortboot._system.output import describe_build, errors_with_commands

REMEMBERED = "The targets are those in {}. --gpu and --driver name others."


class Verdict(NamedTuple):
    job: Job
    ort: str  # This describes it in words.
    problems: tuple[OrtbootError, ...]
    notes: tuple[str, ...]
    obstacle: str


def from_files(options: Options) -> Verdict:
    """Judge the installed files, and load nothing."""
    target, notes = _described(options)
    request = LibraryRequest(tensorrt=options.tensorrt)
    assessment = assess(request, target or machine.this_machine(loader.this_host()))
    return _verdict(assessment, assessment.problems, options, notes)


def from_a_fresh_process(options: Options) -> Verdict:
    """Judge in a child process, which can also ask the driver and load what seems sound."""
    try:
        return child.call(_examine, options, doing="reading the installed files")
    except child.Unavailable:
        return from_files(options)
    except child.Died as death:
        verdict: Verdict = death.progress or from_files(options)
        return verdict._replace(problems=verdict.problems + errors_with_commands([death.problem]))


def _examine(options: Options) -> Verdict:
    target, notes = _described(options)
    target, request = target or query.machine_and_gpus(), LibraryRequest(tensorrt=options.tensorrt)
    assessment = assess(request, target, upgrade=options.upgrade)
    if not _faults(assessment):
        child.report_progress("loading the libraries", _verdict(assessment, (), options, notes))
        loaded = load.load(assessment.resolution)
        met = [each for each in loaded.problems if each not in assessment.resolution.problems]
        try:
            runtime.import_ort(loaded)
        except Failure as failure:
            met.append(failure.problem)
        if met:
            assessment = assess(request, target, met, options.upgrade)
    return _verdict(assessment, _faults(assessment), options, notes)


def _described(options: Options) -> tuple[Target | None, list[str]]:
    """Return the machines that the flags or the project name, or None for this machine."""
    host = loader.this_host()
    path, machines = ("", options.machines) if options.machines else targets.find(host.prefixes[0])
    target = this_python(host).describing(machines)
    if target.why_impossible():
        raise bad_option(
            target.why_impossible(), path and f"It is in tool.ortboot.targets of {path}."
        )
    return target if machines else None, [REMEMBERED.format(path)] if path else []


def _faults(assessment: Assessment) -> list[Problem]:
    """Return the problems, less that of the CPU build on a machine which that suits."""
    suits = stacks.is_for_the_cpu(assessment.installation, assessment.target)
    return [each for each in assessment.problems if not (suits and each.code == "ort-cpu-only")]


def _verdict(
    assessment: Assessment, problems: Sequence[Problem], options: Options, notes: list[str]
) -> Verdict:
    ort = assessment.resolution.ort
    return Verdict(
        job=Job(assessment.target, assessment.installation, assessment.stacks, options),
        ort=describe_build(ort.version, ort.cuda, ort.folder) if ort.files else "not found",
        problems=errors_with_commands(commands.with_commands(problems, assessment)),
        notes=(*notes, *assessment.resolution.plan.notes, *map(waiver_note, assessment.waived)),
        obstacle=assessment.obstacle,
    )
