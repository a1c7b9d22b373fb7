"""Having a child process do the examination or, where none can, this one."""

from __future__ import annotations

from ortboot._doctor.examine import Question, examine, nothing_yet
from ortboot._doctor.findings import Findings
from ortboot._log import log
from ortboot._ort.failures import with_logged_reason
from ortboot._process import child, isolation
from ortboot._process.state import Process


def gather(process: Process, question: Question, tick: child.Tick | None) -> Findings:
    for_the_child = question._replace(search_paths=isolation.loaded_folders(process))
    outcome = child.run(examine, for_the_child, tick)
    if outcome is None:
        return _examine_here(question)

    findings = outcome.result or nothing_yet(question)
    if isolation.found_the_gpu_taken(findings.problems) and process.driver.is_in_use():
        log(isolation.EXCLUSIVE_GPU)
        return _examine_here(question)
    problems = [with_logged_reason(problem, outcome.stderr) for problem in findings.problems]
    if outcome.crash:
        problems.append(outcome.crash)
    return findings._replace(problems=tuple(problems))


def _examine_here(question: Question) -> Findings:
    return examine(question, send=lambda doing, findings: None)
