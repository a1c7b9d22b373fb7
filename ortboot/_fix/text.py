"""A verdict, a plan and what came of it, as text."""

from __future__ import annotations

import difflib
from typing import TYPE_CHECKING, Iterator

from ortboot._errors import printable
from ortboot._fix.steps import Download, Fix, Step, Write
from ortboot._fix.verdict import Verdict
from ortboot._output import labelled_lines, problem_lines
from ortboot._system.shell import Shell, format_command

if TYPE_CHECKING:
    from ortboot._fix.apply import Outcome


def findings(verdict: Verdict, with_commands: bool) -> str:
    sections = [("For", [str(verdict.target)]), ("ONNX Runtime", [verdict.ort])]
    lines = labelled_lines([*sections, ("Notes", list(verdict.notes))])
    if with_commands:
        lines += problem_lines(verdict.problems)
    else:
        lines += [f"\n[{problem.code}] {problem.message}" for problem in verdict.problems]
    return "\n".join(lines)


def plan(fix: Fix, shell: Shell) -> str:
    lines = ["", f"Plan: {printable(fix.summary)}"]
    for step in fix.steps:
        lines.append(f"  {in_a_line(step, shell)}")
        if isinstance(step, Write) and step.before is not None:
            lines += [f"    {printable(line)}" for line in _changes(step.before, step.content)]
    return "\n".join(lines)


def in_a_line(step: Step, shell: Shell) -> str:
    if isinstance(step, Download):
        return "Download the new packages, before anything is removed"
    if not isinstance(step, Write):
        return format_command(step, shell)
    if step.before is None:
        return printable(f"Write {step.path}, {step.purpose}")
    return printable(f"Edit {step.path}")


def failure(fix: Fix, outcome: Outcome, shell: Shell) -> str:
    done, not_done = outcome.done, fix.steps[len(outcome.done) :]
    lines = [f"The fix stopped: {printable(outcome.failure)}."]
    for heading, steps in (
        ("Done:", done),
        ("Failed:", not_done[:1]),
        ("Not begun:", not_done[1:]),
    ):
        if steps:
            lines += [heading, *(f"  {in_a_line(step, shell)}" for step in steps)]
    if outcome.restored:
        lines += ["Put back as they were:", *(f"  {printable(path)}" for path in outcome.restored)]
    return "\n".join([*lines, "`ortboot fix` is safe to run again."])


def _changes(before: bytes, after: bytes) -> Iterator[str]:
    old, new = (content.decode("utf-8-sig").splitlines() for content in (before, after))
    _old_name, _new_name, *lines = difflib.unified_diff(old, new, n=0, lineterm="")
    return (line.expandtabs() for line in lines if not line.startswith("@@"))
