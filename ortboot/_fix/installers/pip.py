"""pip and `uv pip`, which keep no record of their own of what an environment should hold."""

from __future__ import annotations

import os
from typing import Iterator, Sequence

from packaging.requirements import Requirement

from ortboot._data.libraries import SIDE_FOLDER
from ortboot._data.releases import GPU_WHEEL
from ortboot._errors import Run
from ortboot._fix import wheels
from ortboot._fix.choose import Change
from ortboot._fix.files import requirements_txt, stand_in
from ortboot._fix.files.declarations import Revision
from ortboot._fix.files.markers import Scope
from ortboot._fix.installation import Installation
from ortboot._fix.projects import Manifest
from ortboot._fix.steps import Download, Fix, Step, Unreadable, Write
from ortboot._fix.wheels import WheelChange
from ortboot._gpu.target import Target


def fix(change: Change, installation: Installation, target: Target) -> Fix:
    todo, scope = wheels.wheel_change(change, installation, target), Scope(target)
    declared, manifests, remarks = _read_requirement_files(installation, scope)
    stand_ins = _stand_ins(change, todo, installation, declared)

    revision = Revision(
        scope,
        install={wheel.name: wheel for wheel in todo.install},
        drop=frozenset(todo.remove) - frozenset(wheels.RIVALS),
        kept_extra=f"cu{change.cuda}" if change.new_ort else None,
    )
    edits = []
    for manifest in manifests:
        edit = requirements_txt.revised(manifest, revision)
        if edit and _may_be_edited(manifest, installation):
            edits.append(edit)
        elif edit:
            remarks.append(f"Installing from {manifest.path} would undo this; revise that too.")

    steps: list[Step] = [*download(todo, installation), *edits, *stand_ins]
    steps += commands(todo, installation, [each.path for each in stand_ins])
    if not steps:
        return Fix()
    return Fix(steps=tuple(steps), requirements=todo.requirements, remarks=tuple(remarks))


def install_aside(todo: WheelChange, install: tuple[str, ...], prefix: str) -> Iterator[Run]:
    if todo.aside:
        where = ("--target", os.path.join(prefix, SIDE_FOLDER))
        yield Run((*install, "--no-deps", "--upgrade", *where, *map(str, todo.aside)))


def download(todo: WheelChange, installation: Installation) -> Iterator[Download]:
    """None if nothing is removed first: any one install makes its downloads before its changes."""
    program, prefix = installation.installer.command, installation.prefix
    if not todo.remove:
        return
    if installation.installer.kind == "uv pip":
        install = _command("install", installation)
        yield Download((*install, *todo.requirements, "--target"), prefix, is_cached=True)
    else:  # rather than `download`, as TensorRT comes as source that fetches more when it is built
        yield Download((*program, "wheel", *todo.requirements, "--wheel-dir"), prefix)


def commands(
    todo: WheelChange, installation: Installation, files: Sequence[str] = ()
) -> Iterator[Run]:
    uninstall, install = _command("uninstall", installation), _command("install", installation)
    remove = [*todo.remove, *(name for name in todo.afresh if name in installation.packages)]
    if remove:
        yield Run((*uninstall, *remove))
    if todo.repair:
        yield Run((*install, "--force-reinstall", "--no-deps", *map(str, todo.repair)))
    if todo.install or files:
        yield Run((*install, *map(str, todo.install), *files))
    yield from install_aside(todo, install, installation.prefix)


def _command(verb: str, installation: Installation) -> tuple[str, ...]:
    words = (*installation.installer.command, verb)
    if installation.installer.kind == "uv pip":
        return (*words, "--python", installation.executable)
    return (*words, "-y") if verb == "uninstall" else words


def _read_requirement_files(
    installation: Installation, scope: Scope
) -> tuple[list[Requirement], list[Manifest], list[str]]:
    """What they declare for this machine, those that could be read, and remarks on the others."""
    declared, manifests, remarks = [], [], []
    for manifest in installation.project.manifests if installation.project else ():
        try:
            found = requirements_txt.requirements(manifest)
        except Unreadable as reason:
            remarks.append(
                f"{reason}, so it was not read. It may undo this if it names onnxruntime."
            )
            continue
        declared += [each for each in found if scope.includes(each.marker)]
        manifests.append(manifest)
    return declared, manifests, remarks


def _may_be_edited(manifest: Manifest, installation: Installation) -> bool:
    assert installation.project
    return installation.project.may_be_edited and not requirements_txt.is_generated(manifest)


def _stand_ins(
    change: Change, todo: WheelChange, installation: Installation, declared: list[Requirement]
) -> list[Write]:
    if all(wheel.name != GPU_WHEEL for wheel in todo.needed):
        return []
    folder, result = os.path.join(installation.prefix, SIDE_FOLDER), []
    for name in wheels.RIVALS:
        wanted = [*installation.dependents_of(name, declared).values()]
        wanted += [each for each in declared if each.name == name]
        if wanted:
            version = stand_in.version_for(
                wanted, wheels.likely_versions(name, change, installation)
            )
            if version != installation.version_of(name):
                result.append(stand_in.write(folder, name, version))
    return result
