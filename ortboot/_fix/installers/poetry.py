"""A Poetry 2 project: https://python-poetry.org/docs/dependency-specification/"""

from __future__ import annotations

import os
from typing import Iterator

from packaging.requirements import Requirement

from ortboot._errors import Run, SetVariable
from ortboot._fix import wheels
from ortboot._fix.choose import Change
from ortboot._fix.files import stand_in
from ortboot._fix.files.markers import Scope, both, parse_marker
from ortboot._fix.files.pyproject import MAIN, Pyproject, inline_tables
from ortboot._fix.installation import Installation, Installer
from ortboot._fix.installers import pip
from ortboot._fix.installers.project import (
    Declared,
    ProjectChange,
    project_change,
    where_it_was_wanted,
)
from ortboot._fix.steps import Fix, Step, Write
from ortboot._gpu.target import Target

MAIN_TABLE = ("tool", "poetry", "dependencies")
OLD_DEV_TABLE = ("tool", "poetry", "dev-dependencies")
GROUPS = ("tool", "poetry", "group")
# A group, so that the path stays relative and out of the project's own wheel.
STAND_INS = (*GROUPS, "ortboot", "dependencies")
STAND_IN_FOLDER = "ortboot-wheels"


def fix(change: Change, installation: Installation, target: Target) -> Fix:
    project = installation.project
    assert project
    [manifest] = project.manifests
    document, folder = Pyproject(manifest), os.path.dirname(manifest.path)
    groups = [(*GROUPS, name, "dependencies") for name in document.table(*GROUPS)]
    tables = [path for path in (MAIN_TABLE, OLD_DEV_TABLE, *groups) if path != STAND_INS]
    in_tables = [each for path in tables for each in document.requirements_in_table(path)]
    declared = Declared(
        names=frozenset([document.name]),
        main=document.requirements(*MAIN) or document.requirements_in_table(MAIN_TABLE),
        every=[*document.every_requirement(), *in_tables],
        pythons=document.text("project", "requires-python"),
    )
    planned = project_change(change, installation, target, declared)

    document.revise(planned.revision)
    for path in tables:
        document.revise_table(path, planned.revision, marker_key="markers")
    stand_ins = []
    for name, wanted in planned.keep_out.items():
        if not _has_stand_in(document, name, planned.revision.scope):
            likely = wheels.likely_versions(name, change, installation)
            where = os.path.join(folder, STAND_IN_FOLDER)
            stand_ins.append(stand_in.write(where, name, stand_in.version_for(wanted, likely)))
            _declare(stand_ins[-1], wanted[0], document, planned.revision.scope)
    if planned.add:
        document.one_item_a_line(*MAIN)
    edits = document.writes()
    if not (edits or planned.requirements):
        return Fix()

    remarks = [f"Commit {STAND_IN_FOLDER}/ with the project."] if stand_ins else []
    return Fix(
        steps=(*edits, *stand_ins, *_commands(planned, installation, folder, bool(edits))),
        requirements=planned.requirements,
        remarks=(*planned.remarks, *remarks),
        variables=tuple(_hold_to_this_environment(installation)),
        project_files=(manifest.path, project.lock),
    )


def _has_stand_in(document: Pyproject, name: str, scope: Scope) -> bool:
    return any(
        "path" in entry and scope.includes(parse_marker(entry.get("markers", "")))
        for entry in document.entries(*STAND_INS, name)
    )


def _declare(wheel: Write, wanted: Requirement, document: Pyproject, scope: Scope) -> None:
    """Poetry has no overrides. With no second entry, every platform would get the empty wheel."""
    entries = [dict(entry) for entry in document.entries(*STAND_INS, wanted.name)]
    paths = [entry for entry in entries if "path" in entry]
    others = [entry.get("markers", "") for entry in entries if "path" not in entry]
    so_far = others[0] if others else where_it_was_wanted(wanted)
    path = f"{STAND_IN_FOLDER}/{os.path.basename(wheel.path)}"
    ours = {"path": path, "markers": scope.here}
    real = {"version": "*", "markers": both(so_far, scope.elsewhere)}
    document.set(*STAND_INS, wanted.name, value=inline_tables([*paths, ours, real]))


def _commands(
    planned: ProjectChange, installation: Installation, folder: str, is_edited: bool
) -> Iterator[Step]:
    poetry, todo = (*installation.installer.command, "-C", folder), planned.todo
    if planned.add:
        marker = ("--markers", planned.marker) if planned.marker else ()
        yield Run((*poetry, "add", "--lock", *marker, *map(str, planned.add)))
    if is_edited:  # `add` leaves the lock stale beside a group that it has not made
        yield Run((*poetry, "lock"))

    # Poetry removes one wheel while it unpacks another, which ruins a folder that they share, and
    # it repairs nothing. So that part is left to the pip that it carries.
    if not todo.remove:
        todo = wheels.WheelChange(repair=todo.repair, aside=todo.aside)
    with_pip = installation._replace(installer=Installer("pip", (*poetry, "run", "pip")))
    yield from pip.download(todo, with_pip)
    yield from pip.commands(todo, with_pip)
    yield Run((*poetry, "install", "--no-root"))


def _hold_to_this_environment(installation: Installation) -> Iterator[SetVariable]:
    if installation.is_virtual:
        yield SetVariable("VIRTUAL_ENV", installation.prefix)
        yield SetVariable("CONDA_DEFAULT_ENV", "")  # as "base", it has Poetry ignore the other
