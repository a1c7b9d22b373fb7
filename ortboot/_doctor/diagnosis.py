"""The doctor as its caller sees it: from a question, by way of a child process, to a report."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Callable

from ortboot._advice.explain import ExplainFailures, errors_for
from ortboot._doctor.examine import Findings, Question, examine, examine_the_cpu, no_findings
from ortboot._doctor.report import Report
from ortboot._errors import Failure, Problem, log, root_cause_first
from ortboot._gpu import devices, driver
from ortboot._ort import request as requests
from ortboot._ort.model import to_path_or_bytes
from ortboot._session import isolated, state
from ortboot._system import child
from ortboot._system.ort_install import installed_release

if TYPE_CHECKING:
    from ortboot._types import Paths

    OnWait = Callable[[float], None]


def parse_question(
    model: object, device_id: object, provider_options: object = None, search_paths: Paths = ()
) -> Question:
    """Check the arguments of `diagnose`, and find the GPU's number."""
    with ExplainFailures():
        source = None if model is None else to_path_or_bytes(model)
        release = installed_release()
        request = requests.build(
            device_id, release=release, provider_options=provider_options, search_paths=search_paths
        )
        try:
            number, no_such_gpu = devices.number_of(request.device or 0), None
        except Failure as failure:
            if failure.problem.code == "bad-option":
                raise
            number, no_such_gpu = 0, failure.problem  # This is a finding, as for a wrong number.
        request = request.for_ort(release).without_addresses().on_gpu(number)
        return Question(request, source, no_such_gpu)


def investigate(
    question: Question, *, try_cpu: bool = False, on_wait: OnWait | None = None
) -> Findings:
    """Run every check in a child process. With `try_cpu`, try the CPU too if the GPU fails."""
    with ExplainFailures(question.request.libraries):
        try:
            own_problems = isolated.problems_of_this_process(question.device_id)
        except Failure as failure:
            own_problems = [failure.problem]

        findings = _examine_in_child(examine, question, on_wait)
        if isolated.gpu_was_taken(findings.problems) and driver.is_in_use():
            log(isolated.EXCLUSIVE_GPU)
            findings = examine(question)
        findings = _with_problems(findings, *own_problems)
        if question.no_such_gpu:
            findings = _with_problems(findings, question.no_such_gpu)
        if not (try_cpu and findings.problems):
            return findings

        # This takes a new child, which has not died and has loaded nothing that could kill it.
        on_cpu = _examine_in_child(examine_the_cpu, question, on_wait)
    if on_cpu.report.smoke == "cpu" and findings.report.smoke != "gpu":
        findings = findings._replace(report=dataclasses.replace(findings.report, smoke="cpu"))
    return _with_problems(findings, *on_cpu.problems)._replace(works_on_the_cpu=not on_cpu.problems)


def report_of(question: Question, findings: Findings) -> Report:
    """Give each problem its fix, and return the report."""
    libraries = question.request.libraries
    with ExplainFailures(libraries):
        problems = root_cause_first(each._replace(referral="") for each in findings.problems)
        errors = errors_for(problems, libraries, findings.target)
        return dataclasses.replace(findings.report, problems=errors)


def _examine_in_child(
    function: Callable[[Question], Findings], question: Question, on_wait: OnWait | None
) -> Findings:
    """Call a function of `examine` in a child or, if there can be none, in this process."""
    libraries = isolated.with_the_same_libraries(question.request.libraries)
    for_child = question._replace(request=question.request._replace(libraries=libraries))
    try:
        return child.call(function, for_child, on_wait=on_wait)
    except child.Unavailable:
        return function(question)
    except child.Died as death:
        state.child_has_crashed |= death.problem.code == "crashed"
        return _with_problems(death.progress or no_findings(question), death.problem)


def _with_problems(findings: Findings, *more: Problem) -> Findings:
    """Add those problems that have not been found already."""
    known = {(problem.code, problem.summary) for problem in findings.problems}
    new = [problem for problem in more if (problem.code, problem.summary) not in known]
    return findings._replace(problems=(*findings.problems, *new))
