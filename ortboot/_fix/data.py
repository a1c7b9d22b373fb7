"""A verdict and a plan as JSON."""

from __future__ import annotations

import base64
from typing import Any, Sequence

from ortboot._errors import Run, SetVariable
from ortboot._fix.steps import Download, Step, Write
from ortboot._fix.verdict import Verdict
from ortboot._gpu.target import Target
from ortboot._output import json_heading, problems_to_json
from ortboot._system.shell import Shell, format_command


def of_verdict(verdict: Verdict, ok: bool) -> dict[str, Any]:
    return {
        **json_heading(ok),
        "target": _of_target(verdict.target),
        "notes": list(verdict.notes),
        "problems": problems_to_json(verdict.problems),
    }


def of_steps(steps: Sequence[Step], shell: Shell) -> list[dict[str, Any]]:
    """A download is left out, as it only guards the steps that follow."""
    return [_of_step(step, shell) for step in steps if not isinstance(step, Download)]


def _of_step(step: Run | SetVariable | Write, shell: Shell) -> dict[str, Any]:
    if isinstance(step, Write):
        content = base64.b64encode(step.content).decode()
        return {"kind": "write", "path": step.path, "base64": content}
    if isinstance(step, Run):
        return {"kind": "run", "words": list(step.words), "command": format_command(step, shell)}
    return {
        "kind": "set",
        "name": step.name,
        "value": step.value,
        "command": format_command(step, shell),
    }


def _of_target(target: Target) -> dict[str, Any]:
    driver = target.driver
    cuda = "{}.{}".format(*driver.cuda) if driver and driver.cuda else None
    return {
        "gpus": [{"name": gpu.name, "compute_capability": gpu.capability} for gpu in target.gpus],
        "driver": {"version": driver.release or None, "cuda": cuda} if driver else None,
    }
