"""The one place where a problem becomes an OrtbootError."""

from __future__ import annotations

from ortboot._errors import BadOptionError, OrtbootError
from ortboot._fixes.shell import Shell, command
from ortboot._problem import Problem


def to_error(problem: Problem, shell: Shell, cause: BaseException | None = None) -> OrtbootError:
    kind = BadOptionError if problem.code == "bad-option" else OrtbootError
    error = kind(problem.code, problem.message, [command(step, shell) for step in problem.steps])
    error.__cause__ = cause or problem.loader_error  # which also hides the Failure from tracebacks
    return error
