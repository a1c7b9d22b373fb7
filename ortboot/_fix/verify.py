"""A verdict from a child process, which can ask the driver and load what seems sound."""

from __future__ import annotations

from typing import Iterator

from ortboot._errors import Failure, Problem
from ortboot._fix import choose
from ortboot._fix.assessment import Assessment, assess
from ortboot._fix.verdict import Question, Verdict, from_files, verdict_on
from ortboot._gpu import query
from ortboot._libraries import load
from ortboot._libraries.plan import Resolution
from ortboot._output import errors_with_commands
from ortboot._session import runtime
from ortboot._system import child


def from_a_fresh_process(question: Question) -> Verdict:
    try:
        return child.call(_examine, question, doing="reading the installed files")
    except child.Unavailable:
        return from_files(question)
    except child.Died as death:
        verdict: Verdict = death.progress or from_files(question)
        return verdict._replace(problems=verdict.problems + errors_with_commands([death.problem]))


def _examine(question: Question) -> Verdict:
    target = question.target or query.machine_and_gpus()
    assessment = assess(question.request, target)
    if not _faults(assessment):
        child.report_progress("loading the libraries", verdict_on(assessment, ()))
        met = tuple(_met_by_loading(assessment.resolution))
        if met:
            assessment = assess(question.request, target, met)
    return verdict_on(assessment, _faults(assessment))


def _faults(assessment: Assessment) -> tuple[Problem, ...]:
    """To `check`, which gates images for a GPU, the CPU build is always one. To `fix` it is not."""
    if not choose.is_for_the_cpu(assessment.installation, assessment.target):
        return assessment.problems
    return tuple(problem for problem in assessment.problems if problem.code != "ort-cpu-only")


def _met_by_loading(resolution: Resolution) -> Iterator[Problem]:
    loaded = load.load(resolution)
    yield from (problem for problem in loaded.problems if problem not in resolution.problems)
    try:
        runtime.import_ort(loaded)
    except Failure as failure:
        yield failure.problem
