"""A verdict from a child process, which can ask the driver and load what seems sound."""

from __future__ import annotations

from typing import Iterator

from ortboot._api.explain import with_commands
from ortboot._errors import Failure, Problem
from ortboot._fix import choose
from ortboot._fix.assessment import Assessment, assess
from ortboot._fix.verdict import Question, Verdict, from_files, verdict_on
from ortboot._libraries.plan import Resolution
from ortboot._ort import providers
from ortboot._process import checks, child, libraries, state, survey


def from_a_fresh_process(question: Question) -> Verdict:
    outcome = child.run(_examine, question)
    if outcome is None:
        return from_files(question)
    verdict = outcome.result or from_files(question)
    crashes = with_commands([outcome.crash] if outcome.crash else [])
    return verdict._replace(problems=(*verdict.problems, *crashes))


def _examine(question: Question, send: child.Send[Verdict | None]) -> Verdict:
    send(checks.FILES.doing, None)
    process = state.current()
    target = question.target or survey.whole(process)
    assessment = assess(process, question.request, target)
    if not _faults(assessment):
        send(checks.LOAD.doing, verdict_on(assessment, ()))
        met = tuple(_met_by_loading(process, assessment.resolution))
        if met:
            assessment = assess(process, question.request, target, met)
    return verdict_on(assessment, _faults(assessment))


def _faults(assessment: Assessment) -> tuple[Problem, ...]:
    """To `check`, which gates images for a GPU, the CPU build is always one. To `fix` it is not."""
    if not choose.is_for_the_cpu(assessment.installation, assessment.target):
        return assessment.problems
    return tuple(problem for problem in assessment.problems if problem.code != "ort-cpu-only")


def _met_by_loading(process: state.Process, resolution: Resolution) -> Iterator[Problem]:
    loaded = libraries.load(process, resolution)
    yield from (problem for problem in loaded.problems if problem not in resolution.problems)
    try:
        providers.import_ort(loaded)
    except Failure as failure:
        yield failure.problem
