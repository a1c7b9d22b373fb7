"""A uv project: https://docs.astral.sh/uv/concepts/projects/"""

from __future__ import annotations

import os
from typing import Iterator

from packaging.requirements import Requirement

from ortboot._errors import Run, SetVariable
from ortboot._fix.choose import Change
from ortboot._fix.files.markers import Scope, both
from ortboot._fix.files.pyproject import MAIN, Pyproject
from ortboot._fix.installation import Installation
from ortboot._fix.installers.pip import install_aside
from ortboot._fix.installers.project import (
    Declared,
    ProjectChange,
    project_change,
    where_it_was_wanted,
)
from ortboot._fix.steps import Fix
from ortboot._fix.wheels import RIVALS
from ortboot._gpu.target import Target

OVERRIDES = ("tool", "uv", "override-dependencies")
EXCLUSIONS = ("tool", "uv", "exclude-dependencies")
DEV = ("dependency-groups", "dev")  # all that the root of a workspace may have


def fix(change: Change, installation: Installation, target: Target) -> Fix:
    project = installation.project
    assert project
    documents = [Pyproject(manifest) for manifest in project.manifests]
    root, own = documents[0], documents[-1]
    declared = Declared(
        names=frozenset(document.name for document in documents),
        main=own.requirements(*(MAIN if own.name else DEV)),
        every=[each for document in documents for each in document.every_requirement()],
        pythons=root.text("project", "requires-python"),
    )
    planned = project_change(change, installation, target, declared)

    for document in documents:
        document.revise(planned.revision)
    for wanted in planned.keep_out.values():
        _keep_out(wanted[0], root, planned.revision.scope)
    edits = [write for document in documents for write in document.writes()]
    if not (edits or planned.requirements):
        return Fix()

    folder = os.path.dirname(project.manifests[-1].path)
    commands = _commands(planned, installation, folder, is_a_package=bool(own.name))
    return Fix(
        steps=(*edits, *commands),
        requirements=planned.requirements,
        remarks=planned.remarks,
        variables=(SetVariable("UV_PROJECT_ENVIRONMENT", installation.prefix),),
        project_files=(*(manifest.path for manifest in project.manifests), project.lock),
    )


def _keep_out(wanted: Requirement, root: Pyproject, scope: Scope) -> None:
    """An override, unlike an exclusion, leaves the wheel to other machines. No command sets one."""
    known = [*root.requirements(*OVERRIDES), *root.requirements(*EXCLUSIONS)]
    if any(each.name == wanted.name for each in known):  # an override has been revised already
        return
    # It takes the place of every requirement of that name, and so of torch's pin too.
    versions = "" if wanted.name in RIVALS else wanted.specifier
    override = f"{wanted.name}{versions}; {both(where_it_was_wanted(wanted), scope.elsewhere)}"
    if root.array(*OVERRIDES):
        root.one_item_a_line(*OVERRIDES)
        root.array(*OVERRIDES).append(override)
    else:
        root.set(*OVERRIDES, value=[override])


def _commands(
    planned: ProjectChange, installation: Installation, folder: str, is_a_package: bool
) -> Iterator[Run]:
    uv, todo = installation.installer.command, planned.todo
    in_project, in_environment = ("--project", folder), ("--python", installation.executable)
    if planned.add:
        options = ["--no-sync"] if is_a_package else ["--no-sync", "--dev"]
        if planned.marker:
            options += ["--marker", planned.marker]
        yield Run((*uv, "add", *in_project, *options, *map(str, planned.add)))

    # An exact sync would also take away the user's extras and groups.
    sync = (*uv, "sync", *in_project, "--inexact")
    # The first one makes every download, so that nothing is removed unless they succeed.
    again = [wheel.name for wheel in todo.repair]
    again += [name for name in todo.afresh if name in installation.packages]
    yield Run((*sync, *(f"--reinstall-package={name}" for name in again)))
    if todo.remove:
        yield Run((*uv, "pip", "uninstall", *in_environment, *todo.remove, *todo.afresh))
        yield Run(sync)
    yield from install_aside(todo, (*uv, "pip", "install", *in_environment), installation.prefix)
