"""A verdict and a plan, as text and as JSON. Neither shows a password or a token."""

from __future__ import annotations

import base64
import difflib
import re
from typing import Any, Iterator, Sequence

from ortboot._advice import projects
from ortboot._errors import Run, printable
from ortboot._fix.files.text import decode
from ortboot._fix.plan import Plan, Step, Write
from ortboot._fix.verdict import Verdict
from ortboot._system.host import current_host
from ortboot._system.output import json_heading, labelled_lines, problem_lines, problems_to_json
from ortboot._system.shell import detect_shell, format_command

# uv and Poetry list a package by its name and version, and pixi by its file.
LOCKED = re.compile(rf"{projects.LOCKED.pattern}|^- (?:conda|pypi): .*/(\S*)", re.MULTILINE)
# Each of these matches what comes before a secret, and then the secret.
SECRETS = (
    r"(://)(?!git@)[^\s/\"']+(?=@)",  # This is the login of a URL.
    r"([?&][\w-]*(?:token|key|secret|password|sig|signature|credential|auth)=)[^\s&\"'#]+",
    r"(://[^\s/]+/t/)[\w-]+",  # This is the token of a conda channel.
    # This is a setting, unless its value is a version.
    r"((?<![a-z])(?:token|secret|password|passwd|(?:api|access|secret)[_-]?key)[\"']?\s*[=:]\s*"
    r"[\"']?)(?![*^~<>=!{\[]|\d+\.[\d.*]+[\"'])[^\s\"']+",
)


def findings(verdict: Verdict, with_commands: bool = True) -> str:
    """Return the target, the installed ONNX Runtime and its problems."""
    sections = [("For", [str(verdict.job.target)]), ("ONNX Runtime", [verdict.ort])]
    lines = labelled_lines([*sections, ("Notes", list(verdict.notes))])
    if with_commands:
        return "\n".join([*lines, *problem_lines(verdict.problems)])
    return "\n".join([*lines, *(f"\n[{each.code}] {each.message}" for each in verdict.problems)])


def plan_text(plan: Plan, verdict: Verdict) -> str:
    """Return the steps with a diff of each file, the packages that change, and the remarks."""
    lines = ["", "Plan:"] if plan.steps else []
    for step in plan.steps:
        lines.append(f"  {in_a_line(step)}")
        if isinstance(step, Write) and step.content and (step.before or not step.purpose):
            diff = _diff(step.path, step.before or b"", step.content)
            lines += [f"    {line}".expandtabs() for line in diff]
    lines += ["", "Packages:"] if plan.changes else []
    for name, old_version, new_version in plan.changes:
        again = "is installed again" if old_version == new_version else ""
        change = again or f"{old_version or '(none)'} -> {new_version or '(none)'}"
        lines.append(f"  {name} {change}")
    for remark in filter(None, (*plan.remarks, plan.obstacle)):
        if not any(printable(remark) in problem.message for problem in verdict.problems):
            lines += ["", *remark.splitlines()]
    return redact("\n".join(map(printable, lines)))


def in_a_line(step: Step) -> str:
    if not isinstance(step, Write):
        return redact(format_command(step, detect_shell(current_host(loaded=()))))
    verb = "Remove" if step.content is None else "Edit" if step.before else "Write"
    return printable(
        f"Write {step.path}, {step.purpose}" if step.purpose else f"{verb} {step.path}"
    )


def verdict_json(verdict: Verdict, ok: bool) -> dict[str, Any]:
    """Return the keys that `check` and `fix` share."""
    target, driver = verdict.job.target, verdict.job.target.driver
    cuda = "{}.{}".format(*driver.cuda) if driver and driver.cuda else None
    return {
        **json_heading(ok),
        "target": {
            "gpus": [{"name": g.name, "compute_capability": g.capability} for g in target.gpus],
            "driver": {"version": driver.release or None, "cuda": cuda} if driver else None,
        },
        "notes": list(verdict.notes),
        "problems": problems_to_json(verdict.problems),
    }


def plan_json(plan: Plan, done: Sequence[Step]) -> dict[str, Any]:
    return {
        "remarks": [redact(each) for each in (plan.obstacle, *plan.remarks) if each],
        "requirements": list(plan.requirements),
        "packages": [
            {"name": n, "old": old or None, "new": new or None} for n, old, new in plan.changes
        ],
        "steps": list(map(_step_json, plan.steps)),
        "steps_done": len(done),
    }


def redact(text: str) -> str:
    """Replace the passwords and tokens in a text with asterisks."""
    for pattern in SECRETS:
        text = re.sub(pattern, r"\1****", text, flags=re.IGNORECASE | re.MULTILINE)
    return text


def _diff(path: str, before: bytes, after: bytes) -> Iterator[str]:
    """Return a unified diff. That of a lock has only its packages, and not their many hashes."""
    texts = [decode(before), decode(after)]
    old, new = (text.splitlines() for text in texts)
    if path.endswith(".lock"):
        old, new = ([" ".join(each).strip() for each in LOCKED.findall(text)] for text in texts)
    return difflib.unified_diff(old, new, path, path, n=2, lineterm="")


def _step_json(step: Step) -> dict[str, Any]:
    if isinstance(step, Write):
        if step.content is None:
            return {"kind": "remove", "path": step.path}
        text = "" if step.path.endswith(".whl") else decode(step.content)
        content = base64.b64encode(step.content).decode() if redact(text) == text else None
        return {"kind": "write", "path": step.path, "base64": content}
    if isinstance(step, Run):
        return {"kind": "run", "words": list(step.words), "command": in_a_line(step)}
    return {"kind": "set", "name": step.name, "value": step.value, "command": in_a_line(step)}
