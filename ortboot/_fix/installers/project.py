"""What uv and Poetry share: ortboot edits the manifests, the tool locks, and the lock is proved.

Each edit is locked in a scratch copy, and compared with the lock of the project's own lines.
"""

from __future__ import annotations

import itertools
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Iterator, Sequence

from ortboot._advice.installation import Installer
from ortboot._data import nvidia_packages
from ortboot._data.releases import CPU_WHEEL, GPU_WHEEL, RIVALS
from ortboot._errors import Run, SetVariable
from ortboot._fix import proof, scratch
from ortboot._fix.files import declarations, earlier, stand_in
from ortboot._fix.files.declarations import Scope, applies, rules_out
from ortboot._fix.files.layout import Layout
from ortboot._fix.files.lock import Lock, Section, Way, holds
from ortboot._fix.files.manifest import Manifest
from ortboot._fix.files.workspace import STACK_GROUP, in_words, read_lock
from ortboot._fix.plan import MARK, Draft, Job, Plan, Refusal, Step, Unproved, Unresolved, Write
from ortboot._fix.verdict import remember_targets
from ortboot._libraries import builds
from ortboot._system.packages import allows, dependents_of, overlap

UNCLEAR = "{} has several extras or groups for the GPU. Choose with --extra NAME or --group NAME."
PUBLISHED = "{} rules out every stack, and ortboot edits nothing that a project publishes."
PINNED = "{} pins {}, which {} would overwrite. Its build for CUDA {} may not."
NAME_IT = "The GPU's libraries are in the {} {}. Name that in every command that installs or runs."
WITHOUT_IT = "Without the {} {}, an install gets the GPU build alone, which runs on the CPU."
BY_DEFAULT = f"The stack is in the default group {STACK_GROUP}. Name it if you leave those out."
COMMIT = "Commit {} too. The fix holds for installs from the lock, and not for `pip install`."
APART = f"{MARK} resolves other platforms as they were"
ASIDE = "A lock cannot hold {}, so fix each new environment too."


@dataclass
class Edit:
    """The files that declare a draft, and the way of installing that then gets it."""

    target: Way
    writes: list[Write] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def drafts(job: Job) -> Iterator[Draft]:
    """Yield the stacks that the project has locked already, and then each one as an edit."""
    layout = Layout(job)
    declared = [line.requirement for line, _ in layout.binding_lines()]
    users = dependents_of(CPU_WHEEL, job.installation.other_packages, declared)
    fitted = [
        _with_earlier_wheels(each, layout) for each in declarations.fitted(job, declared, users)
    ]

    root = Manifest(layout.root.path)
    is_retargeted = remember_targets(root, job.options.machines)
    for draft in fitted:
        if _is_locked(draft, layout) and not job.options.upgrade:
            if layout.earlier.is_old or (layout.earlier.exists and is_retargeted):
                yield draft._replace(needs_edits=True)
            yield draft.with_writes(root.writes())
    yield from (draft._replace(needs_edits=True) for draft in fitted)


def _with_earlier_wheels(draft: Draft, layout: Layout) -> Draft:
    """Add what an earlier fix declared and the draft does not replace, such as TensorRT."""
    needed = dict(draft.wheels.needed)
    for each in layout.earlier.requirements:
        if not declarations.is_replaced(each, draft):
            needed.setdefault(each.name, str(each.specifier))
    return draft._replace(wheels=replace(draft.wheels, needed=needed))


def _is_locked(draft: Draft, layout: Layout) -> bool:
    """Return whether the lock gives this environment a draft, and the next install keeps that."""
    ways = (layout.in_use, layout.default_way(layout.member))
    got, by_default = (layout.lock.packages(way, layout.here) for way in ways)
    if GPU_WHEEL in draft.wheels.needed and {*got, *by_default} & {*RIVALS}:
        return False
    return all(allows(each, got.get(name, "")) for name, each in draft.wheels.needed.items())


class ProjectPlanner(ABC):
    """Turns one draft into a plan. The abstract methods are what differs between uv and Poetry.

    Attributes:
        variables: What the tool needs in order to work on this environment.
        pip: The installer that takes a package out of this environment.
    """

    variables: Sequence[SetVariable]
    pip: Installer

    def __init__(self, draft: Draft, job: Job) -> None:
        self.draft, self.job, self.layout = draft, job, Layout(job)

    @abstractmethod
    def run_lock(self, copy: str, upgrades: Sequence[str]) -> None:
        """Lock a scratch copy of the project, in which some packages may move to newer releases."""

    @abstractmethod
    def sync(self, way: Way) -> Run:
        """Return the command that adds what a way of installing lacks, and removes nothing."""

    @abstractmethod
    def declare(self, section: Section, lines: Sequence[str], comment: str) -> Section:
        """Add some requirements for a section, and return the section that holds them."""

    @abstractmethod
    def resolve_apart(self, name: str, versions: str, scope: Scope) -> None:
        """Keep a scope's versions of a package from holding other platforms back too."""

    @abstractmethod
    def replace_cpu_wheel(self, path: str, scope: Scope) -> list[Write]:
        """Give a stand-in to all that asks for the CPU wheel. Return any other file's edit."""

    def resolve(self) -> Plan:
        """Return the plan for the first edit that locks and is proved to do no harm."""
        draft, pins = self.draft, self.job.installation.pins
        if not draft.needs_edits:
            return self._plan(Edit(self.layout.in_use, [*draft.writes]), *self._lock(draft.writes))
        if len(self.layout.choices) > 1:
            raise Refusal(UNCLEAR.format(self.layout.root.path))
        for wheel, name in itertools.product(draft.wheels.aside, pins):
            if name == wheel.name or nvidia_packages.share_paths(name, wheel.name):
                pin = name + pins[name].versions
                raise Unproved(PINNED.format(pins[name].owner, pin, wheel, draft.stack.cuda))

        before, _ = self._lock(self.layout.writes())
        scope = self._scope(before)
        failure, tried = Unresolved(), []
        for place, is_short in itertools.product(self._places(), (True, False)):
            self.layout = Layout(self.job)  # Editing changes it, so each starts from the files.
            edit = self._edit(before, place, scope, is_short)
            if edit not in tried:
                tried.append(edit)
                try:
                    after, lock_writes = self._lock(edit.writes)
                    self._prove(before, after, edit.target, place, scope)
                    return self._plan(edit, after, lock_writes)
                except Unresolved as error:
                    failure = error
        raise failure

    def _places(self) -> list[Section | None]:
        """Return the sections to try for the libraries. None stands for every install."""
        layout, earlier = self.layout, self.layout.earlier
        if not layout.choices:
            return [None]
        [chosen] = layout.choices
        was_asked_for = self.job.options.extra or (earlier.exists and not earlier.is_old)
        # With Poetry, a line that is not published can depend on an extra.
        if was_asked_for or layout.tool == "poetry" or not layout.is_published(chosen):
            return [chosen]
        return [None, chosen._replace(kind="group")] if earlier.is_old else [None]

    def _scope(self, before: Lock) -> Scope:
        """Return the Pythons that the draft suits, and that have ONNX Runtime as this one has."""
        layout, needed, here = self.layout, self.draft.wheels.needed, self.layout.here
        if not self.draft.stack.cuda:
            return Scope("", "")
        rows, wanted = builds.ort_rows(self.job.target, on_conda=False), needed.get(GPU_WHEEL, "")
        rows = [row for row in rows if overlap(wanted, builds.Releases((row,), False).versions)]
        oldest = min((row.pythons[0] for row in rows), default=0)
        newest = here.minor if "numpy" in needed else 99  # Later, other packages need NumPy 2.
        # A stand-in has one version, which would move whatever needs another.
        alike = [each for each in layout.platforms() if each[:2] == here[:2]]
        locked = {each.minor: before.packages(layout.in_use, each).get(CPU_WHEEL) for each in alike}
        apart = [minor for minor in locked if locked[minor] != locked.get(here.minor)]
        apart += [minor for minor in locked if not oldest <= minor <= newest]
        declared = [line.requirement for line, _ in layout.binding_lines()]
        apart += declarations.pythons_with_other_lines(declared, locked)
        return declarations.scope_of(self.job, apart)

    def _edit(self, before: Lock, place: Section | None, scope: Scope, is_short: bool) -> Edit:
        """Declare the draft: by a stand-in where the CPU wheel is in the way, and else by lines."""
        draft, layout = self.draft, self.layout
        for line, is_published in layout.binding_lines():
            each = line.requirement
            if each.name == GPU_WHEEL and applies(each) and rules_out(each, draft):
                if is_published:
                    raise Unproved(PUBLISHED.format(each))
                line.leave_to_others(scope)

        edit = Edit(layout.in_use | {place} if place else layout.in_use)
        edit.remarks += scope.remarks(each.minor for each in layout.platforms())
        installs = {way: before.packages(way, layout.here) for way in layout.ways(edit.target)}
        required = declarations.requirements_of(draft, self.job)
        cpu_version = layout.cpu_wheel_in_the_way(installs, place, draft.stack.cuda)
        if cpu_version:
            # Every install must have the same wheel, or a bare `uv run` would swap the two.
            self._add_stand_in(edit, cpu_version, required[:1] if place else required, scope)
            edit.remarks += [WITHOUT_IT.format(*place[1:])] if place else []

        # A stand-in brings the libraries only to those installs that asked for the CPU wheel.
        wanting = [got for way, got in installs.items() if way == edit.target or GPU_WHEEL in got]
        if place or not cpu_version or not all(CPU_WHEEL in got for got in wanting):
            section = place or layout.unpublished_main(layout.member)
            for name, versions in draft.wheels.needed.items():
                would_move = not all(allows(versions, each) for each in before.versions(name))
                if would_move and name not in layout.names(section):
                    self.resolve_apart(name, versions, scope)
            lines = declarations.shortened(required, draft) if is_short else required
            self._add_lines(edit, section, list(map(scope.limit, lines)))

        remember_targets(layout.root, self.job.options.machines)
        edit.writes = [*layout.writes(), *edit.writes, *layout.unused_stand_ins()]
        return edit

    def _add_stand_in(self, edit: Edit, version: str, requires: list[str], scope: Scope) -> None:
        root = self.layout.root.folder
        wheel = stand_in.write(os.path.join(root, stand_in.FOLDER), CPU_WHEEL, version, requires)
        edit.writes += [] if os.path.isfile(wheel.path) else [wheel]
        path = f"{stand_in.FOLDER}/{os.path.basename(wheel.path)}"
        edit.writes += self.replace_cpu_wheel(path, scope)
        files = " and ".join(os.path.relpath(each.path, root) for each in edit.writes)
        edit.remarks += [COMMIT.format(files)] if files else []

    def _add_lines(self, edit: Edit, section: Section, lines: list[str]) -> None:
        cuda = self.draft.stack.cuda
        comment = f"{earlier.COMMENT} {cuda}" if cuda else self.draft.comment
        written = self.declare(section, lines, comment)
        edit.target |= {section, written}
        if section not in self.layout.default_way(section.member):
            edit.remarks.append(NAME_IT.format(*section[1:]))
        elif written.name == STACK_GROUP:
            edit.remarks.append(BY_DEFAULT)

    def _lock(self, writes: Sequence[Write]) -> tuple[Lock, list[Write]]:
        """Lock a scratch copy that has some edits. Return the lock, and the step that keeps it."""
        path, pins = self.layout.lock_path, self.job.installation.pins
        movable = [name for name in self.draft.wheels.needed if name not in pins]
        old = scratch.read(path)
        with scratch.copy_of(self.layout.root.folder, self.layout.paths(), writes) as copy:
            self.run_lock(copy, movable if self.job.options.upgrade else [])
            lock = read_lock(os.path.join(copy, os.path.basename(path)))
            return lock, scratch.lock_from(copy, path, old)

    def _prove(
        self, before: Lock, after: Lock, target: Way, place: Section | None, scope: Scope
    ) -> None:
        """Raise Unproved if going from one lock to the other would harm any install."""
        installs = []
        for way, platform in itertools.product(self.layout.ways(target), self.layout.platforms()):
            purpose = self.layout.purpose_of(way, place, self.draft.stack.cuda)
            if not holds(scope.here, platform):
                purpose = "unrelated"
            elif way == target and purpose != "unrelated":
                purpose = "target"
            got = (before.packages(way, platform), after.packages(way, platform))
            installs.append(proof.Install(in_words(way), str(platform), purpose, *got))
        flaw = proof.first_flaw(installs, self.draft.wheels.needed)
        if flaw:
            raise Unproved(flaw)

    def _plan(self, edit: Edit, lock: Lock, lock_writes: Sequence[Write]) -> Plan:
        """Return the plan that makes an edit, and syncs the environment with its lock."""
        job, wheels = self.job, self.draft.wheels
        locked = lock.packages(edit.target, self.layout.here, with_stand_ins=True)
        has_new_stand_in = any(each.path.endswith(".whl") for each in edit.writes)
        again = [*wheels.reinstall, *([CPU_WHEEL] if has_new_stand_in else [])]
        new = {n: each for n, each in locked.items() if n in again or each != job.installed(n)}

        writes = [each for each in edit.writes if each.content is not None]
        sync, with_pip = self.sync(edit.target), job.installation._replace(installer=self.pip)
        steps: list[Step] = [*self.variables, *writes, *lock_writes, *([sync] if new else [])]
        to_uninstall = [*wheels.remove, *wheels.reinstall]
        if to_uninstall:  # The first sync has made every download, so this gap is brief.
            steps += [Run((*with_pip.pip("uninstall"), *to_uninstall)), sync]
        steps += [*wheels.install_aside(with_pip), *(e for e in edit.writes if e not in writes)]
        remarks = (*edit.remarks, *map(ASIDE.format, wheels.aside))
        return Plan(tuple(steps), job.changes(new, wheels.remove), remarks=remarks)
