"""Where problems leave the package: each gets its fix and becomes an OrtbootError.

Fixes are slow to import, so they are imported only once something has gone wrong.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ortboot._errors import CURED_BY_INSTALLING, BadOptionError, Failure, OrtbootError, Problem, log
from ortboot._libraries.plan import LibraryRequest
from ortboot._process import state
from ortboot._process.interrupts import undisturbed
from ortboot._system import limits

if TYPE_CHECKING:
    from ortboot._gpu.target import Target

USUAL = LibraryRequest()
# After one of these, asking the driver again would bring nothing but the wait.
DRIVER_HAS_NO_ANSWER = ("driver-missing", "driver-broken", "no-device", "crashed")


class ExplainFailures:
    """Goes around the body of every public function, so that no Failure gets out."""

    def __init__(self, request: LibraryRequest = USUAL) -> None:
        self._request = request  # which a fix has to satisfy

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if isinstance(raised, Failure):
            raise error_for(raised, self._request)
        _drop_failures_from_context(raised)
        shortage = limits.from_exception(raised)
        if shortage:
            raise to_error(shortage, cause=raised)


def error_for(failure: Failure, request: LibraryRequest) -> OrtbootError:
    _drop_failures_from_context(failure.__cause__)
    [error] = errors_for([failure.problem], request, failure.target, failure.__cause__)
    return error


def errors_for(
    problems: Sequence[Problem],
    request: LibraryRequest = USUAL,
    target: Target | None = None,
    cause: BaseException | None = None,
) -> tuple[OrtbootError, ...]:
    # These need no file to be read, which at a limit of the process may be more than it can do.
    if not any(problem.steps or problem.code in CURED_BY_INSTALLING for problem in problems):
        return tuple(to_error(problem, cause=cause) for problem in problems)
    return undisturbed(
        state.current(), lambda: with_commands(_with_the_fix(problems, request, target), cause)
    )


def with_commands(
    problems: Sequence[Problem], cause: BaseException | None = None
) -> tuple[OrtbootError, ...]:
    from ortboot._system.shell import detect_shell, format_command

    shell = detect_shell(state.current().host())
    return tuple(
        to_error(problem, [format_command(step, shell) for step in problem.steps], cause)
        for problem in problems
    )


def to_error(
    problem: Problem, fix: Sequence[str] = (), cause: BaseException | None = None
) -> OrtbootError:
    kind = BadOptionError if problem.code == "bad-option" else OrtbootError
    error = kind(problem.code, problem.message, fix)
    error.__cause__ = cause or problem.loader_error  # which also hides the Failure from tracebacks
    return error


def _with_the_fix(
    problems: Sequence[Problem], request: LibraryRequest, target: Target | None
) -> Sequence[Problem]:
    process, codes = state.current(), {problem.code for problem in problems}
    host = process.host()
    # A frozen app is mended by whoever built it.
    if codes.isdisjoint(CURED_BY_INSTALLING) or host.bundle:
        return problems
    from ortboot._fix import assessment
    from ortboot._gpu.machine import this_machine
    from ortboot._process import survey

    if target is None or target.gpu is None:  # the checks stopped short of it
        may_ask = codes.isdisjoint(DRIVER_HAS_NO_ANSWER)
        learnt = survey.whole(process) if may_ask else this_machine(host)
        target = learnt._replace(driver=learnt.driver or (target.driver if target else None))
    try:
        return assessment.assess(process, request, target, problems).with_fix(problems)
    except Exception as cause:  # it reads other people's files, and must not hide the problem
        log(f"no fix could be planned: {cause!r}")
        return problems


def _drop_failures_from_context(exception: BaseException | None) -> None:
    """What is raised during a second attempt would show the first one's Failure in a traceback."""
    while exception is not None:
        if isinstance(exception.__context__, Failure):
            exception.__context__ = None
        exception = exception.__context__
