"""The shape of a uv or Poetry project, and the place that it has for the GPU build."""

from __future__ import annotations

import os
from typing import Iterator, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ortboot._advice import locks, projects
from ortboot._data.releases import CPU_WHEEL, GPU_WHEEL, RIVALS, STAND_IN_MARK
from ortboot._fix.files.declarations import GPU_NAME, applies
from ortboot._fix.files.manifest import Declaration, Manifest
from ortboot._fix.plan import Job, Refusal
from ortboot._system.host import absolute_path
from ortboot._system.packages import allows, dependents_of

POETRY = ("tool", "poetry")
IS_IN_MAIN = "{} has the GPU build in its main dependencies. Delete ortboot's lines there first."
UNCLEAR = (
    "{} does not show where the GPU build belongs. Say so with --extra NAME or --group NAME. "
    "The name may be a new one, such as gpu."
)


class Section(NamedTuple):
    """The main dependencies, an extra or a group."""

    manifest: Manifest
    kind: str  # This is "main", "extra" or "group".
    name: str
    key: tuple[str, ...]

    def declarations(self) -> list[Declaration]:
        found = self.manifest.declarations(*self.key)
        if self.key != (*POETRY, "dependencies"):
            return found
        # Poetry keeps the main dependencies and those of every extra in this one table.
        listed = set(map(canonicalize_name, self.manifest.array(*POETRY, "extras", self.name)))
        if self.kind == "extra":
            return [each for each in found if each.requirement.name in listed]
        return [each for each in found if not each.is_optional]

    def requirements(self) -> list[Requirement]:
        """Return what it declares for this platform."""
        return [each.requirement for each in self.declarations() if applies(each.requirement)]

    def names(self) -> set[str]:
        return {each.name for each in self.requirements()}

    def includes(self, other: Section) -> bool:
        if other.kind == "group":
            return {"include-group": other.name} in self.manifest.array(*self.key)
        own = canonicalize_name(str(self.manifest.get("project", "name")))
        return any(each.name == own and other.name in each.extras for each in self.requirements())

    def has_our_stack(self) -> bool:
        return any(
            each.is_ours and each.requirement.name == GPU_WHEEL for each in self.declarations()
        )

    def is_for_cuda(self) -> bool:
        return self.kind != "main" and bool(GPU_NAME.search(self.name) or GPU_WHEEL in self.names())

    def is_for_other_hardware(self) -> bool:
        has_rival = bool(self.names() & set(RIVALS) - {CPU_WHEEL})
        return self.kind != "main" and ("cpu" in self.name or has_rival)


class Workspace:
    """A project's manifests and its lock.

    Attributes:
        chosen: The section that the stack goes into.
        doubt: Why no line may be added there after all, if that is so.
        beside: The sections that may be installed with it, unlike an extra named cpu.
        in_use: The chosen section, and those beside it that this environment came from.
    """

    def __init__(self, job: Job) -> None:
        project = job.installation.project
        assert project, "Only a project has a workspace."
        self._packages, self.tool = job.installation.packages, project.tool
        self.locked = locks.entries(project.lock)
        self.members = {entry.name: entry.member for entry in self.locked if entry.member}
        self.root = Manifest(project.manifest)
        folders = [folder for folder in self.members.values() if folder != "."]
        paths = [os.path.join(project.folder, folder, "pyproject.toml") for folder in folders]
        self.manifests = [self.root, *(Manifest(os.path.normpath(path)) for path in paths)]
        self.sections = [each for one in self.manifests for each in self._sections_of(one)]
        if not self.sections:
            raise Refusal(f"{project.manifest} has no [project] table and no dependencies.")
        choices = self._choices(job.options.extra, job.options.group, bool(job.stacks[0].cuda))
        self.chosen = choices[0]
        self.doubt = UNCLEAR.format(project.manifest) if len(choices) > 1 else ""
        main = self._section(self.chosen.manifest, "main", "")
        if self.chosen != main and main.has_our_stack():
            self.doubt = IS_IN_MAIN.format(self.chosen.manifest.path)
        others = [each for each in self.sections if each != self.chosen]
        apart = list(filter(self._is_alternative, others))
        self.beside = [each for each in others if each not in apart]
        self.in_use = [self.chosen, *filter(self._is_installed, self.beside)]
        # These bind a package without asking for it.
        kinds = ("constraint-dependencies", "override-dependencies") if self.tool == "uv" else ()
        self._limits = [Section(self.root, "main", "", ("tool", "uv", kind)) for kind in kinds]
        binding = (self.chosen, *self.beside, *self._limits)
        self._declared = [each for section in binding for each in section.requirements()]
        only_apart = {name for section in apart for name in section.names()}
        self._ignored = {*self.members, *(only_apart - {each.name for each in self._declared})}

    def declarations(self) -> list[Declaration]:
        """Return all that binds this environment."""
        return [each for section in self.in_use + self._limits for each in section.declarations()]

    def locked_versions(self, name: str, specifier: str = "") -> list[str]:
        versions = [entry.version for entry in self.locked if entry.name == name]
        return [version for version in versions if allows(specifier, version)]

    def requires(self, section: Section, name: str) -> bool:
        """Return whether a section names a wheel, or a package that leads to it."""
        users = {*dependents_of(name, self._packages, section.requirements())} - {*self.members}
        between = [each for each in self.locked if not each.member]
        absent = [each for each in between if each.name not in {*self._packages, *RIVALS}]
        users |= {each.name for each in absent if name in each.requires}
        while True:
            more = {each.name for each in between if each.requires & users} - users - {*RIVALS}
            if not more:
                return bool(section.names() & {name, *users})
            users |= more

    def with_those_including(self, section: Section) -> list[Section]:
        """Return a section, and every other that includes it, as `all = ["app[gpu]"]` does."""
        found = [section]
        optional = [s for s in self.sections if s.manifest is section.manifest and s.kind != "main"]
        for inner in found:  # The list grows meanwhile.
            found += [outer for outer in optional if outer not in found and outer.includes(inner)]
        return found

    def required_by_packages(self, name: str) -> dict[str, Requirement]:
        """Return each installed package that would bring a wheel along, with its requirement."""
        users = dependents_of(name, self._packages, self._declared)
        return {user: each for user, each in users.items() if user not in self._ignored}

    def required_of_stand_in(self, name: str) -> list[str]:
        """Return the specifiers for a stand-in, or none if only the chosen section needs one."""
        required = [str(each.specifier) for each in self.required_by_packages(name).values()]
        # The lock does not say what a package that is not installed accepts, beyond its choice.
        known = {*self._packages, *self._ignored}
        if any(name in entry.requires for entry in self.locked if entry.name not in known):
            locked = sorted(self.locked_versions(name), key=lambda each: STAND_IN_MARK in each)
            required += [f"=={version}" for version in locked[-1:]]
        if required or any(name in section.names() for section in self.beside):
            required += [str(each.specifier) for each in self._declared if each.name == name]
        return required

    def _choices(self, extra: str, group: str, has_cuda: bool) -> list[Section]:
        """Return the section that a flag names, or else those that have ONNX Runtime now."""
        around = [m for m in self.manifests if projects.is_inside(absolute_path("."), m.folder)]
        manifest = max(around, key=lambda each: len(each.path), default=self.root)
        if extra or group:
            wanted = (manifest, "extra" if extra else "group", canonicalize_name(extra or group))
            found = (s for s in self.sections if (*s[:2], canonicalize_name(s.name)) == wanted)
            return [next(found, self._section(*wanted))]

        ordered = sorted(self.sections, key=lambda s: (s.kind != "main", s.manifest != manifest))
        installed = list(filter(self._is_installed, ordered))
        with_cpu = [each for each in installed + ordered if self.requires(each, CPU_WHEEL)]
        if not has_cuda:
            return (with_cpu or ordered)[:1]
        for_cuda = [each for each in ordered if not each.is_for_other_hardware()]
        with_gpu = [each for each in for_cuda if self.requires(each, GPU_WHEEL)]
        with_gpu = [each for each in with_gpu if each in installed] or with_gpu
        surest = [each for each in with_gpu if each.kind == "main" or each.has_our_stack()]
        choices = surest[:1] or with_gpu or list(filter(Section.is_for_cuda, installed))
        if not choices and (for_cuda != ordered or not installed):
            raise Refusal(UNCLEAR.format(manifest.path))
        return choices or ([each for each in with_cpu if each in installed] or installed)[:1]

    def _is_installed(self, section: Section) -> bool:
        """Return whether the environment seems to have been installed with a section."""
        wanted = [each for each in section.requirements() if each.name not in self.members]
        found = [(each, self._packages.get(each.name)) for each in wanted]
        fit = [have for each, have in found if have and allows(str(each.specifier), have.version)]
        is_whole = len(fit) == len(wanted) and not all(have.is_stand_in for have in fit)
        return section.kind == "main" or is_whole

    def _is_alternative(self, section: Section) -> bool:
        """Return whether a section is never installed along with the chosen one."""
        pair = [{each.kind: each.name} for each in (section, self.chosen)]
        conflicts = section.manifest.array("tool", "uv", "conflicts")
        is_conflicting = any(pair[0] in each and pair[1] in each for each in conflicts)
        return is_conflicting or section.is_for_cuda() or section.is_for_other_hardware()

    def _sections_of(self, manifest: Manifest) -> Iterator[Section]:
        if manifest.table("project") or self.tool == "poetry":
            yield self._section(manifest, "main", "")
        extras = {**manifest.table("project", "optional-dependencies")}
        groups = {**manifest.table("dependency-groups")}
        if self.tool == "poetry":
            extras.update(manifest.table(*POETRY, "extras"))
            groups.update(manifest.table(*POETRY, "group"))
            groups.pop("ortboot", None)  # This one holds the stand-ins.
        yield from (self._section(manifest, "extra", name) for name in extras)
        yield from (self._section(manifest, "group", name) for name in groups)
        if manifest.get("tool", self.tool, "dev-dependencies"):
            yield Section(manifest, "group", "dev", ("tool", self.tool, "dev-dependencies"))

    def _section(self, manifest: Manifest, kind: str, name: str) -> Section:
        """Return a section, which need not exist yet. Poetry has its own tables for each kind."""
        key = {
            "main": ("project", "dependencies"),
            "extra": ("project", "optional-dependencies", name),
            "group": ("dependency-groups", name),
        }[kind]
        if self.tool == "poetry" and manifest.get(*key) is None:
            if kind == "group":
                key = (*POETRY, "group", name, "dependencies")
            elif manifest.get("project", "dependencies") is None:
                key = (*POETRY, "dependencies")
        return Section(manifest, kind, name, key)
