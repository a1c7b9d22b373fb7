"""What the commands' output has in common: problems as text and as JSON, and labelled rows."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from ortboot._errors import OrtbootError, Problem, Run, SetVariable, printable
from ortboot._system.host import current_host
from ortboot._system.shell import detect_shell, format_command
from ortboot._version import __version__

SCHEMA_VERSION = 1
LABEL_WIDTH = 14
RED, GREEN, BOLD, RESET = "\033[31m", "\033[32m", "\033[1m", "\033[0m"  # These are ECMA-48's.


def errors_with_commands(
    problems: Sequence[Problem], cause: BaseException | None = None
) -> tuple[OrtbootError, ...]:
    """Turn problems into exceptions, with the steps of each fix quoted for the user's shell."""
    return tuple(
        problem.to_error([*map(for_this_shell, problem.steps)], cause) for problem in problems
    )


def for_this_shell(step: Run | SetVariable) -> str:
    """Return a step as it can be pasted into the user's shell."""
    return format_command(step, detect_shell(current_host(loaded=())))


def json_heading(ok: bool) -> dict[str, object]:
    """Return the keys with which the JSON of every command starts."""
    return {"schema_version": SCHEMA_VERSION, "ok": ok, "ortboot": __version__}


def problems_to_json(errors: Iterable[OrtbootError]) -> list[dict[str, object]]:
    """Return the value of the key "problems"."""
    return [{"code": each.code, "message": each.message, "fix": list(each.fix)} for each in errors]


def paint(text: str, style: str, colour: bool) -> str:
    """Return text in a style if `colour` is true, and otherwise as it is."""
    return f"{style}{text}{RESET}" if colour else text


def labelled_lines(sections: Iterable[tuple[str, list[str]]]) -> list[str]:
    """Lay out rows in two columns, with each section's label beside its first row."""
    lines = []
    for label, rows in sections:
        for index, row in enumerate(rows):
            lines.append(f"{'' if index else label:<{LABEL_WIDTH}}{printable(row)}".rstrip())
    return lines


def problem_lines(errors: Iterable[OrtbootError], colour: bool = False) -> Iterator[str]:
    """Lay out each problem with its fix. Commands that have been shown are not repeated."""
    commands_shown: set[str] = set()
    for error in errors:
        yield ""
        yield f"{paint(f'[{error.code}]', RED, colour)} {error.message}"
        if not error.fix:
            continue
        if commands_shown.issuperset(error.fix):
            yield "Fix: as above."
        else:
            yield "Fix:"
            yield from (f"  {paint(command, BOLD, colour)}" for command in error.fix)
            commands_shown.update(error.fix)


def describe_build(version: str, cuda: int | None, path: str) -> str:
    """Describe an installed ONNX Runtime in one line."""
    build = f"for CUDA {cuda}" if cuda else "without CUDA"
    return f"{version} {build}  {path}".lstrip()
