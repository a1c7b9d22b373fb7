"""Taking an earlier fix out of a uv or Poetry project, so that the next starts from its own lines.

Format 1 had no comments, and with uv it overrode the CPU wheel. Format 2 marked its lines. Both
wrote into published sections, and left the project's line for the CPU wheel to other platforms.
"""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

from packaging.requirements import Requirement

from ortboot._data.releases import CPU_WHEEL, GPU_WHEEL
from ortboot._fix.files import stand_in
from ortboot._fix.files.declarations import Scope, scope_of, was_left
from ortboot._fix.files.lock import EXTRA, Section
from ortboot._fix.files.manifest import (
    CONSTRAINTS,
    OVERRIDES,
    POETRY,
    UV,
    Declaration,
    Manifest,
    inline_array,
)
from ortboot._fix.files.workspace import STACK_GROUP, Workspace
from ortboot._fix.plan import MARK, Job
from ortboot._system.packages import dependents_of

COMMENT = f"{MARK} for CUDA"  # The lines of today's format have this comment, and the major.
# The lines of format 1 are known by their form, and by coming as a whole set.
FORMAT_1 = re.compile(r"(nvidia|tensorrt)-.*(\.\*|<.*)|numpy<2|onnxruntime-gpu(<[\d.]+,)?>=[\d.]+")
OLD_STAND_IN = re.compile(r"\+ortboot-py3")  # Today's have a build tag.
POETRYS_CONSTRAINTS = (*POETRY, "group", "ortboot", "dependencies")


class EarlierFix(NamedTuple):
    """What an earlier fix had declared for this platform, and in which extra or group, if any."""

    requirements: Sequence[Requirement] = ()
    section: Section | None = None
    exists: bool = False
    is_old: bool = False


def take_out(workspace: Workspace, job: Job) -> EarlierFix:
    """Remove an earlier fix for this platform from the manifests in memory."""
    scope, packages = scope_of(job), job.installation.other_packages
    manifests = list(workspace.manifests.values())
    paths = [path for manifest in manifests for path in _remove_stand_ins(manifest, scope)]
    is_old = any(map(OLD_STAND_IN.search, paths))
    installed = packages.get(CPU_WHEEL)
    required = installed.requirements() if paths and installed and installed.is_stand_in else []
    home = None
    for section in workspace.sections():
        for line in _our_lines(workspace.declarations(section), scope):
            required.append(line.requirement)
            is_old = is_old or not line.comment.startswith(COMMENT)
            extra = EXTRA.search(str(line.requirement.marker))
            if extra or (section.kind != "main" and section.name != STACK_GROUP):
                home = Section(".", "extra", extra[2]) if extra else section
            del line.holder[line.key]

    texts = "".join(manifest.text for manifest in manifests)
    for line in workspace.root.declarations(*CONSTRAINTS):
        if line.is_ours and f"{stand_in.FOLDER}/" not in texts:  # It serves every platform.
            del line.holder[line.key]
    split = workspace.root.array(*UV, "environments")
    if split and split.trivia.comment.startswith(MARK) and scope.is_named_in(split[0]):
        del workspace.root.table(*UV)["environments"]
    if is_old:
        _restore_own_lines(workspace, scope, bool(dependents_of(GPU_WHEEL, packages, ())))
    if is_old and not OLD_STAND_IN.search(texts):  # Otherwise another platform still needs these.
        _remove_what_served_stand_ins(workspace)
    for manifest in manifests:
        for key in ("constraint-dependencies", "override-dependencies", "conflicts"):
            if manifest.get(*UV, key) == []:
                del manifest.table(*UV)[key]
    return EarlierFix(required, home, bool(required or paths), is_old)


def _our_lines(lines: Sequence[Declaration], scope: Scope) -> list[Declaration]:
    """Return those lines that a fix added for this platform."""
    lines = [each for each in lines if scope.is_named_in(each.requirement.marker)]
    bare = [line for line in lines if not line.comment]
    old = [line for line in bare if FORMAT_1.fullmatch(str(line.requirement).partition(";")[0])]
    is_whole = any(each.requirement.name.startswith("nvidia-cublas") for each in old)
    return [each for each in lines if each.is_ours or (is_whole and each in old)]


def _remove_stand_ins(manifest: Manifest, scope: Scope) -> list[str]:
    """Remove this platform's stand-ins and Poetry's constraints, and return the paths."""
    paths = []
    for key in ((*UV, "sources"), POETRYS_CONSTRAINTS):
        for name in list(manifest.table(*key)):
            entries = manifest.entries(*key, name)
            ours = [e for e in entries if scope.is_named_in(e.get("marker") or e.get("markers"))]
            ours = [e for e in ours if "markers" in e or stand_in.FOLDER in e.get("path", "")]
            paths += [each["path"] for each in ours if "path" in each]
            rest = [each for each in entries if each not in ours]
            if key == POETRYS_CONSTRAINTS:
                rest = stand_in.entries_for_poetry(rest) if any("path" in e for e in rest) else []
            if ours and rest:
                manifest.set(*key, name, value=inline_array(rest), comment=stand_in.COMMENT)
            elif ours:
                del manifest.table(*key)[name]
    return paths


def _restore_own_lines(workspace: Workspace, scope: Scope, has_gpu_dependents: bool) -> None:
    """Make the project's own lines for ONNX Runtime hold on this platform again."""
    for line in workspace.root.declarations(*OVERRIDES):
        if line.requirement.name == CPU_WHEEL and was_left(line.requirement, scope):
            del line.holder[line.key]
    for section in workspace.sections():
        # A project that brings the GPU wheel itself may have written such a marker itself.
        has_gpu_wheel = has_gpu_dependents or GPU_WHEEL in workspace.names(section)
        for line in workspace.declarations(section):
            name = line.requirement.name
            if name == GPU_WHEEL or (name == CPU_WHEEL and not has_gpu_wheel):
                line.restore(scope)


def _remove_what_served_stand_ins(workspace: Workspace) -> None:
    """Remove format 2's direct dependencies, its conflicts and its names in Poetry's extras."""
    for section in workspace.sections():
        manifest, names = workspace.manifests[section.member], workspace.names(section)
        listed = manifest.declarations(*POETRY, "extras", section.name)
        unused = [line for line in listed if line.is_ours and line.requirement.name not in names]
        served = [e for e in workspace.declarations(section) if e.comment == stand_in.COMMENT]
        for line in unused + served:
            del line.holder[line.key]
        conflicts = manifest.array(*UV, "conflicts")
        for index in reversed(range(len(conflicts))):
            if any(each.get("extra") == f"not-{section.name}" for each in conflicts[index]):
                del conflicts[index]
