"""Where problems leave the package: each gets its fix and becomes an OrtbootError.

Fixes are slow to import, so they are imported only once something has gone wrong.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ortboot._errors import BadOptionError, OrtbootError
from ortboot._machine import limits
from ortboot._problem import CURED_BY_INSTALLING, Failure, Problem
from ortboot._process import state
from ortboot._process.interrupts import undisturbed

if TYPE_CHECKING:
    from ortboot._target import Target


class ExplainFailures:
    """Goes around the body of every public function, so that no Failure gets out."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if isinstance(raised, Failure):
            raise error_for(raised)
        _drop_failures_from_context(raised)
        shortage = limits.from_exception(raised)
        if shortage:
            raise to_error(shortage, cause=raised)


def error_for(failure: Failure) -> OrtbootError:
    _drop_failures_from_context(failure.__cause__)
    [error] = errors_for([failure.problem], failure.target, failure.__cause__)
    return error


def errors_for(
    problems: Sequence[Problem], target: Target | None = None, cause: BaseException | None = None
) -> tuple[OrtbootError, ...]:
    # These need no file to be read, which at a limit of the process may be more than it can do.
    if not any(problem.steps or problem.code in CURED_BY_INSTALLING for problem in problems):
        return tuple(to_error(problem, cause=cause) for problem in problems)
    return undisturbed(state.current(), lambda: _errors_with_fixes(problems, target, cause))


def to_error(
    problem: Problem, fix: Sequence[str] = (), cause: BaseException | None = None
) -> OrtbootError:
    kind = BadOptionError if problem.code == "bad-option" else OrtbootError
    error = kind(problem.code, problem.message, fix)
    error.__cause__ = cause or problem.loader_error  # which also hides the Failure from tracebacks
    return error


def _errors_with_fixes(
    problems: Sequence[Problem], target: Target | None, cause: BaseException | None
) -> tuple[OrtbootError, ...]:
    from ortboot._fixes.shell import command, shell_of

    process = state.current()
    host = process.host()
    curable = any(problem.code in CURED_BY_INSTALLING for problem in problems)
    if curable and not host.bundle:  # a frozen app is mended by whoever built it
        from ortboot._fixes.advice import with_fixes
        from ortboot._machine.packages import read_installation
        from ortboot._machine.target import this_python

        target = target or this_python(host)
        if target.driver is None:
            target = target._replace(driver=process.driver.info_without_loading())
        problems = with_fixes(problems, read_installation(host, process.packages(host)), target)
    shell = shell_of(host)
    return tuple(
        to_error(problem, [command(step, shell) for step in problem.steps], cause)
        for problem in problems
    )


def _drop_failures_from_context(exception: BaseException | None) -> None:
    """What is raised during a second attempt would show the first one's Failure in a traceback."""
    while exception is not None:
        if isinstance(exception.__context__, Failure):
            exception.__context__ = None
        exception = exception.__context__
