"""What ONNX Runtime logs to stderr, which is often the only place that has its reason."""

from __future__ import annotations

import re

from ortboot._errors import Problem
from ortboot._system import limits

ENTRY_PREFIX = re.compile(r"\[([VIWEF]):onnxruntime")  # with the severity
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
LINES_QUOTED = 8
# A message starts with C++ signatures and ends with the cause, so only its middle is ever cut.
LONGEST_QUOTED_LINE = 4000


def decode(stderr: bytes) -> str:
    text = stderr.replace(b"\0", b"").decode(errors="replace")  # on Windows, its lines are UTF-16
    return COLOUR.sub("", text)


def with_logged_reason(problem: Problem, stderr: str) -> Problem:
    """For a provider that was dropped."""
    errors = last_lines("\n".join(_errors(stderr)))
    if problem.code != "cpu-fallback" or not errors:
        return problem
    cause = limits.from_message("\n".join(errors)) or problem
    return cause.with_evidence(*errors)._replace(referral="")


def last_lines(stderr: str) -> list[str]:
    lines = [line for line in stderr.splitlines() if line.strip() and _severity(line) != "V"]
    return [_shortened(line) for line in lines[-LINES_QUOTED:]]


def _errors(stderr: str) -> list[str]:
    """With the lines that continue them."""
    lines, severity = [], ""
    for line in stderr.splitlines():
        severity = _severity(line) or severity
        if severity == "E":
            lines.append(line)
    return lines


def _severity(line: str) -> str:
    entry = ENTRY_PREFIX.search(line)
    return entry[1] if entry else ""


def _shortened(line: str) -> str:
    half = LONGEST_QUOTED_LINE // 2
    return line if len(line) <= LONGEST_QUOTED_LINE else f"{line[:half]} [...] {line[-half:]}"
