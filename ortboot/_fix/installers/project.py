"""What uv and Poetry share: ortboot edits the manifests, and the tool locks and installs."""

from __future__ import annotations

import os
import re
from typing import Callable, Iterator, Mapping, Sequence

from packaging.requirements import Requirement

from ortboot._advice.installation import Installation
from ortboot._data.nvidia_packages import share_paths
from ortboot._data.releases import CPU_WHEEL, GPU_WHEEL, RIVALS, STAND_IN_MARK
from ortboot._errors import Run
from ortboot._fix.files import declarations, stand_in
from ortboot._fix.files.declarations import Scope, applies, rules_out
from ortboot._fix.files.manifest import Declaration, inline
from ortboot._fix.files.workspace import POETRY, Section, Workspace
from ortboot._fix.plan import MARK, Draft, Job, Plan, Refusal, Step, Unresolved, Write
from ortboot._fix.verdict import remember_targets
from ortboot._libraries import builds
from ortboot._system.packages import allows, overlap, torch_pins

STAND_IN_FOLDER = "ortboot-wheels"
STAND_IN_COMMENT = f"{MARK} an empty wheel, as the real one would overwrite the GPU build"
OUTRANKED = "The lock gives {} {}, not {}. See to any source or override-dependencies for it."
COMMIT_IT = (
    f"Commit {STAND_IN_FOLDER}/ with the project. It holds for all installs from this lock, "
    "in every member of a workspace, but not for `pip install` of your own package."
)
ONLY_WITH = "The GPU build is in the {} {}. Name that in every command that installs or runs."
# Format 1 had no comments. Its lines are known by their form, and by coming as a whole set.
FORMAT_1 = re.compile(r"(nvidia|tensorrt)-.*(\.\*|<.*)|numpy<2|onnxruntime-gpu(<[\d.]+,)?>=[\d.]+")

Entry = Mapping[str, str]  # This is a table with the path of a stand-in, and its conditions.
# This declares the stand-in of a name, given what it has to satisfy, and returns its files.
KeepOut = Callable[[Workspace, str, Sequence[str], Scope], Sequence[Write]]


def drafts(job: Job, keep_out: KeepOut) -> Iterator[Draft]:
    """Yield the stacks that the project has locked already, and then each one as an edit."""
    workspace = Workspace(job)
    ours = _our_lines(workspace.chosen, declarations.scope_of(job))
    lines = workspace.declarations()
    declared = [each.requirement for each in lines if each not in ours and not each.is_ours]
    fitted = list(declarations.fitted(job, declared, workspace.required_by_packages(CPU_WHEEL)))

    is_retargeted = remember_targets(workspace.root, job.options.machines)
    is_outdated = job.options.upgrade or any(is_retargeted or not each.is_ours for each in ours)
    for draft in () if is_outdated else fitted:
        if _is_locked(draft, workspace) and not _edits(draft, job, Workspace(job), keep_out):
            yield draft.with_writes(workspace.root.writes())
    for draft in fitted:
        workspace = Workspace(job)  # Editing changes it, so each draft starts from the files.
        if workspace.doubt:
            raise Refusal(workspace.doubt)
        kind, name = workspace.chosen[1:3]
        if kind != "main" and draft.stack.cuda:
            draft = draft.with_remarks([ONLY_WITH.format(kind, name)])
        yield draft.with_writes(_edits(draft, job, workspace, keep_out, add_lines=True))


def plan(
    draft: Draft,
    job: Job,
    new: Mapping[str, str],
    start: Sequence[Step],
    sync: Sequence[str],
    with_pip: Installation,
) -> Plan:
    """Return the plan that syncs an environment, in which the tool would install `new`."""
    installation, wheels = job.installation, draft.wheels
    for name, specifier in wheels.needed.items():
        version = new.get(name) or installation.version_of(name)
        if not allows(specifier, version):
            raise Unresolved(OUTRANKED.format(name, version or "no version", specifier))
    to_uninstall = [*wheels.remove, *wheels.reinstall]
    steps = [*start, Run(tuple(sync))] if new else [*start]
    if to_uninstall:  # The first sync has made every download, so this gap is brief.
        steps += [Run((*with_pip.pip("uninstall"), *to_uninstall)), Run(tuple(sync))]
    steps += wheels.install_aside(with_pip)
    new = {**{name: installation.version_of(name) for name in wheels.reinstall}, **new}
    remarks = [
        f"A lock cannot hold {each} beside torch's, so fix each new environment too."
        for each in wheels.aside
    ]
    if any(STAND_IN_FOLDER in write.path for write in draft.writes):
        remarks.append(COMMIT_IT)
    return Plan(tuple(steps), job.changes(new, wheels.remove), remarks=tuple(remarks))


def section_flags(workspace: Workspace, flags: Mapping[str, str]) -> list[str]:
    """Return a flag, such as --extra=gpu, for each extra or group that is to be installed."""
    sections = [each for each in workspace.in_use if each.manifest is workspace.chosen.manifest]
    return [f"{flags[each.kind]}={each.name}" for each in sections if each.kind != "main"]


def stand_in_for(
    folder: str, name: str, required: Sequence[str], old: Sequence[Entry], requires: str = ""
) -> tuple[str, list[Write]]:
    """Return the relative path of a stand-in that fits, and any step that has to write it."""
    for path in (entry["path"] for entry in old):
        version = os.path.basename(path).partition("-")[2].partition("-")[0]
        if allows(",".join(required), version) and os.path.isfile(f"{folder}/{path}"):
            return path, []
    where = os.path.join(folder, STAND_IN_FOLDER)
    write = stand_in.write(where, name, stand_in.version_for(required), requires)
    path = f"{STAND_IN_FOLDER}/{os.path.basename(write.path)}"
    return path, [] if os.path.isfile(write.path) else [write]


def where_it_exists(name: str, scope: Scope) -> str:
    """Return a marker for the real wheel behind a stand-in. The CPU wheel exists everywhere."""
    return "" if name == CPU_WHEEL else f"sys_platform == '{scope.sys_platform}'"


def _is_locked(draft: Draft, workspace: Workspace) -> bool:
    """Return whether the lock has all of a draft's wheels, in the right place."""
    if GPU_WHEEL in draft.wheels.needed and not workspace.requires(workspace.chosen, GPU_WHEEL):
        return False
    return all(workspace.locked_versions(*each) for each in draft.wheels.needed.items())


def _edits(
    draft: Draft, job: Job, workspace: Workspace, keep_out: KeepOut, add_lines: bool = False
) -> list[Write]:
    """Edit a workspace so that nothing in it goes against a draft, and return the writes."""
    scope, chosen = _scope(draft, job, workspace), workspace.chosen
    pins = torch_pins(job.installation.packages)
    rivals = RIVALS if GPU_WHEEL in draft.wheels.needed else ()
    required = {name: workspace.required_of_stand_in(name) for name in rivals}
    required.update({name: [pins[name]] for name in draft.wheels.remove if name in pins})
    for line in _our_lines(chosen, scope) if add_lines else ():
        if declarations.is_replaced(line.requirement, draft, scope):
            _refuse_to_strand_torch(line.requirement.name, draft, pins)
            _remove(chosen, line)
    for line in workspace.declarations():
        each = line.requirement
        is_rival = each.name in rivals and not required[each.name]
        if applies(each) and not line.is_ours and (is_rival or rules_out(each, draft)):
            line.leave_to_others(scope)
        if add_lines:
            line.follow_to_new_cuda(draft)
    if add_lines:
        _add(chosen, draft, job, scope)
    writes: list[Write] = []
    for name in filter(required.get, required):
        fitting = workspace.locked_versions(name, ",".join(required[name]))
        if add_lines or not any(each.endswith(STAND_IN_MARK) for each in fitting):
            writes += keep_out(workspace, name, required[name], scope)
    if add_lines:
        remember_targets(workspace.root, job.options.machines)
    return [write for manifest in workspace.manifests for write in manifest.writes()] + writes


def _refuse_to_strand_torch(name: str, draft: Draft, pins: Mapping[str, str]) -> None:
    """Refuse to drop a wheel that an earlier fix has put in the place of one that torch pins."""
    for pin in pins:
        if share_paths(name, pin) and name not in draft.wheels.needed:
            raise Refusal(
                f"An earlier fix put {name} in the place of torch's {pin}. Delete the project's "
                "lines for both, install into a new environment, and run this again."
            )


def _our_lines(section: Section, scope: Scope) -> list[Declaration]:
    """Return the lines that an earlier fix added for this platform."""
    lines = [each for each in section.declarations() if scope.is_named_in(each.requirement.marker)]
    bare = [line for line in lines if not line.comment]
    old = [line for line in bare if FORMAT_1.fullmatch(str(line.requirement).partition(";")[0])]
    is_whole = any(each.requirement.name.startswith("nvidia-cublas") for each in old)
    return [each for each in lines if each.is_ours or (is_whole and each in old)]


def _remove(section: Section, line: Declaration) -> None:
    del line.holder[line.key]
    extra = section.manifest.array(*POETRY, "extras", section.name)
    if line.requirement.name in extra and line.requirement.name not in section.names():
        extra.remove(line.requirement.name)


def _add(section: Section, draft: Draft, job: Job, scope: Scope) -> None:
    """Declare a draft's wheels in a section."""
    manifest, lines = section.manifest, declarations.lines_of(draft, job, scope)
    if section.key[0] == "project" and section.key[1] in manifest.array("project", "dynamic"):
        where = f"{manifest.path} has dynamic {section.key[1]}. Where those come from"
        raise declarations.by_hand(draft, job, where)
    if section.key[:2] != POETRY:
        manifest.append(*section.key, items=lines, comment=draft.comment)
        return
    for each in map(Requirement, lines):
        entry: dict[str, object] = {"version": str(each.specifier) or "*"}
        entry.update({"markers": scope.here} if each.marker else {})
        entry.update({"optional": True} if section.kind == "extra" else {})
        # Poetry takes these for one name, so the project's own entry can stay as it is.
        spellings = (each.name, each.name.replace("-", "_"), each.name.title(), each.name.upper())
        key = next(name for name in spellings if name not in manifest.table(*section.key))
        manifest.set(*section.key, key, value=inline(entry), comment=draft.comment)
        extra = (*POETRY, "extras", section.name)
        if section.kind == "extra" and each.name not in manifest.array(*extra):
            manifest.append(*extra, items=[each.name], comment=draft.comment)


def _scope(draft: Draft, job: Job, workspace: Workspace) -> Scope:
    """Return where a draft is to hold. A lock must serve every Python that the project admits."""
    theirs = [each.requirement for each in workspace.declarations() if not each.is_ours]
    scope, wanted = declarations.scope_of(job, theirs), draft.wheels.needed.get(GPU_WHEEL, "")
    if scope.newest_python:
        return scope
    rows = builds.ort_rows(job.target, on_conda=False)
    ranges = [builds.Releases((row,), False).versions for row in rows]
    fitting = [row for row, each in zip(rows, ranges) if overlap(wanted, each)]
    oldest = min((row.pythons[0] for row in fitting), default=0)
    in_poetry = [str(each.specifier) for each in theirs if each.name == "python"]
    pythons = workspace.root.get("project", "requires-python") or "".join(in_poetry)
    admits_older = overlap(str(pythons), f">=3.8,<3.{oldest}")
    # On later Pythons, other packages need NumPy 2.
    newest = job.target.python[1] if draft.stack.numpy_1 else 0
    return scope._replace(oldest_python=oldest if admits_older else 0, newest_python=newest)
