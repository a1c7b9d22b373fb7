"""An environment of conda, mamba or micromamba, which no project owns."""

from __future__ import annotations

import json
from typing import Iterator

from ortboot._advice.wheels import assumed_driver, conda_commands, conda_packages_for
from ortboot._fix import scratch
from ortboot._fix.plan import Draft, Job, Plan


def drafts(job: Job) -> Iterator[Draft]:
    for stack in job.stacks:
        packages = conda_packages_for(stack, job.installation)
        yield Draft(stack, packages, (*packages.specifiers, *packages.reinstall))


def resolve(draft: Draft, job: Job) -> Plan:
    """Ask the solver what the draft's commands would do."""
    variables = assumed_driver(draft.stack, job.target)
    commands = conda_commands(draft.wheels, job.installation)
    new = {name: job.installed(name) for name in draft.wheels.reinstall}
    removed = []
    for command in commands:
        answer = scratch.ask([*command.words, "--dry-run", "--json"], variables)
        actions = json.loads(answer.stdout).get("actions", {})
        new.update((each["name"], each["version"]) for each in actions.get("LINK", ()))
        removed += [each["name"] for each in actions.get("UNLINK", ())]
    return Plan((*variables, *commands), job.changes(new, removed))
