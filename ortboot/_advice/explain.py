"""Where problems leave the package: each one gets its fix, and becomes an OrtbootError.

The code that plans a fix is slow to import, so it is imported only once something has gone wrong.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ortboot._errors import (
    CURED_BY_INSTALLING,
    Failure,
    OrtbootError,
    Problem,
    log,
)
from ortboot._libraries.plan import LibraryRequest
from ortboot._system import limits, loader

if TYPE_CHECKING:
    from ortboot._gpu.target import Target

DEFAULT_LIBRARIES = LibraryRequest()
# After one of these, asking the driver again would bring nothing but the wait.
CODES_OF_A_SILENT_DRIVER = ("driver-missing", "driver-broken", "no-device", "crashed")


class ExplainFailures:
    """A context manager that turns a Failure into an OrtbootError. Every public function uses it.

    `libraries` is the request that a fix has to satisfy.
    """

    def __init__(self, libraries: LibraryRequest = DEFAULT_LIBRARIES) -> None:
        self._libraries = libraries

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if isinstance(raised, Failure):
            raise error_for(raised, self._libraries)
        _hide_failures_in_context(raised)
        shortage = limits.from_exception(raised)
        if shortage:
            raise shortage.to_error(cause=raised)


def error_for(failure: Failure, libraries: LibraryRequest) -> OrtbootError:
    """Return the exception that a caller gets for a failure."""
    _hide_failures_in_context(failure.__cause__)
    [error] = errors_for([failure.problem], libraries, failure.target, failure.__cause__)
    return error


def errors_for(
    problems: Sequence[Problem],
    libraries: LibraryRequest = DEFAULT_LIBRARIES,
    target: Target | None = None,
    cause: BaseException | None = None,
) -> tuple[OrtbootError, ...]:
    """Return an exception for each problem, with the commands that fix it."""
    if any(problem.code in CURED_BY_INSTALLING for problem in problems):
        problems = _with_installation_fix(problems, libraries, target)
    # At a limit of the process, even an import may be more than it can do.
    if not any(problem.steps for problem in problems):
        return tuple(problem.to_error(cause=cause) for problem in problems)
    from ortboot._system.output import errors_with_commands

    return errors_with_commands(problems, cause)


def _with_installation_fix(
    problems: Sequence[Problem], libraries: LibraryRequest, target: Target | None
) -> Sequence[Problem]:
    """Plan a fix that suits the driver and the GPU, and add its steps to the problems."""
    host = loader.this_host()
    if host.bundle:  # A frozen app is mended by whoever built it.
        return problems
    from ortboot._advice import assessment
    from ortboot._gpu import machine, query

    if target is None or target.gpu is None:  # The checks stopped before they reached the GPU.
        if any(problem.code in CODES_OF_A_SILENT_DRIVER for problem in problems):
            learnt = machine.this_machine(host)
        else:
            learnt = query.machine_and_gpus()
        target = learnt._replace(driver=learnt.driver or (target.driver if target else None))

    try:
        return assessment.with_commands(problems, assessment.assess(libraries, target, problems))
    except Exception as error:  # It reads other people's files, and must not hide the problem.
        log(f"no fix could be planned: {error!r}")
        return problems


def _hide_failures_in_context(exception: BaseException | None) -> None:
    """Keep the Failure of a first attempt out of the traceback of what a second attempt raises."""
    while exception is not None:
        if isinstance(exception.__context__, Failure):
            exception.__context__ = None
        exception = exception.__context__
