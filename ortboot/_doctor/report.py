"""What `diagnose` returns."""

from __future__ import annotations

import dataclasses
from typing import Any

from ortboot._doctor import text
from ortboot._doctor.findings import CpuOperator, Facts
from ortboot._errors import OrtbootError
from ortboot._output import json_heading, problems_to_json


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Facts):
    """What the doctor found. Its attributes are the keys of `to_dict()`, with types."""

    problems: tuple[OrtbootError, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the smoke model ran on the GPU and there is no problem."""
        return self.smoke == "gpu" and not self.problems

    @property
    def costly_operators(self) -> tuple[CpuOperator, ...]:
        """Those of `cpu_operators` that slow the model down, and fail `ortboot doctor --strict`."""
        return tuple(operator for operator in self.cpu_operators if operator.costly)

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `ortboot doctor --json`."""
        facts = {
            field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(Facts)
        }
        return {**json_heading(self.ok), **facts, "problems": problems_to_json(self.problems)}

    def __str__(self) -> str:
        return text.render(self)

    def __repr__(self) -> str:
        return f"<Report ok={self.ok} problems={[problem.code for problem in self.problems]}>"


def _plain(value: Any) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(type(value)):
        return dataclasses.asdict(value)
    return value
