"""Having a child process do the examination or, where none can, this one."""

from __future__ import annotations

import dataclasses
from typing import Callable

from ortboot._doctor.examine import Question, examine, examine_the_cpu, nothing_yet
from ortboot._doctor.findings import Findings
from ortboot._errors import Failure, Problem, log
from ortboot._ort.stderr import with_logged_reason
from ortboot._process import child, isolation
from ortboot._process.interrupts import undisturbed
from ortboot._process.state import Process

Examine = Callable[[Question, child.Send[Findings]], Findings]


def gather(
    process: Process, question: Question, try_cpu: bool, tick: child.Tick | None
) -> Findings:
    own = undisturbed(process, lambda: _problems_of_this_process(process, question.device_id))
    findings = _run(process, examine, question, tick)
    if isolation.found_the_gpu_taken(findings.problems) and process.driver.is_in_use():
        log(isolation.EXCLUSIVE_GPU)
        findings = _run_here(process, examine, question)
    findings = _with_problems(findings, own)
    if question.no_such_gpu:
        findings = _with_problems(findings, (question.no_such_gpu,))
    if not (try_cpu and findings.problems):
        return findings

    # In a child of its own, which has not died and has loaded nothing that could kill it.
    on_cpu = _run(process, examine_the_cpu, question, tick)
    if on_cpu.facts.smoke == "cpu" and findings.facts.smoke != "gpu":
        findings = findings._replace(facts=dataclasses.replace(findings.facts, smoke="cpu"))
    return _with_problems(findings, on_cpu.problems)._replace(works_on_the_cpu=not on_cpu.problems)


def _problems_of_this_process(process: Process, device_id: int) -> tuple[Problem, ...]:
    try:
        return tuple(isolation.problems_of_this_process(process, device_id))
    except Failure as failure:
        return (failure.problem,)


def _run(
    process: Process, function: Examine, question: Question, tick: child.Tick | None
) -> Findings:
    same = undisturbed(
        process, lambda: isolation.with_the_same_libraries(process, question.libraries)
    )
    outcome = child.run(function, question._replace(libraries=same), tick)
    if outcome is None:
        return _run_here(process, function, question)
    findings = outcome.result or nothing_yet(question)
    problems = [with_logged_reason(problem, outcome.stderr) for problem in findings.problems]
    if outcome.crash:
        problems.append(outcome.crash)
        process.child_has_crashed |= outcome.crash.code == "crashed"
    return findings._replace(problems=tuple(problems))


def _run_here(process: Process, function: Examine, question: Question) -> Findings:
    return undisturbed(process, lambda: function(question, lambda doing, findings: None))


def _with_problems(findings: Findings, more: tuple[Problem, ...]) -> Findings:
    known = {(problem.code, problem.summary) for problem in findings.problems}
    new = [problem for problem in more if (problem.code, problem.summary) not in known]
    return findings._replace(problems=(*findings.problems, *new))
