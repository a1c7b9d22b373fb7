"""What `check` and `fix` find: the problems of the installation for a target, and their plan."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ortboot._errors import OrtbootError, Problem, waiver_note
from ortboot._fix.assessment import Assessment, assess
from ortboot._fix.steps import Fix
from ortboot._gpu.machine import this_machine
from ortboot._gpu.target import Target
from ortboot._libraries.plan import LibraryRequest
from ortboot._output import describe_build, errors_with_commands
from ortboot._system import loader

WILL_NOT_LAST = "The next install would undo this. `ortboot fix` makes it last."


class Question(NamedTuple):
    target: Target | None  # None for this machine
    request: LibraryRequest


class Verdict(NamedTuple):
    target: Target
    ort: str  # in words
    problems: tuple[OrtbootError, ...]
    notes: tuple[str, ...]
    fix: Fix


def from_files(question: Question) -> Verdict:
    target = question.target or this_machine(loader.this_host())
    assessment = assess(question.request, target)
    return verdict_on(assessment, assessment.problems)


def verdict_on(assessment: Assessment, problems: Sequence[Problem]) -> Verdict:
    ort, fix = assessment.resolution.ort, assessment.fix
    notes = [*assessment.resolution.plan.notes, *map(waiver_note, assessment.waived)]
    if fix.steps and not problems and not any("`ortboot fix`" in note for note in notes):
        notes.append(WILL_NOT_LAST)
    return Verdict(
        target=assessment.target,
        ort=describe_build(ort.version, ort.cuda, ort.folder) if ort.files else "not found",
        problems=errors_with_commands(assessment.with_fix(problems)),
        notes=tuple(notes),
        fix=fix,
    )
