"""The sections of a uv or Poetry project, and the ways in which it can be installed."""

from __future__ import annotations

import functools
import os
import platform
import sys
from pathlib import Path
from typing import Iterator

from packaging.utils import canonicalize_name

from ortboot._advice import projects
from ortboot._fix.files import stand_in
from ortboot._fix.files.declarations import PYTHONS, applies
from ortboot._fix.files.lock import Lock, Platform, Section, Way, holds
from ortboot._fix.files.manifest import POETRY, UV, Declaration, Key, Manifest, specifier_of
from ortboot._fix.plan import Job, Write
from ortboot._system.host import absolute_path
from ortboot._system.packages import allows

STACK_GROUP = "ortboot-stack"  # It takes the lines that would otherwise be published.
MACHINES = {
    "linux": ("x86_64", "aarch64"),
    "win32": ("AMD64", "ARM64"),
    "darwin": ("arm64", "x86_64"),
}
_parse_lock = functools.lru_cache(maxsize=4)(Lock)


def read_lock(path: str) -> Lock:
    return _parse_lock(os.path.basename(path), Path(path).read_text("utf-8", "replace"))


class Workspace:
    """A project's manifests, which can be edited in memory, and its lock.

    Attributes:
        manifests: The manifest of each member, by its folder.
        here: The platform that this runs on.
    """

    def __init__(self, job: Job) -> None:
        project = job.installation.project
        assert project, "Only a project has a workspace."
        self.tool, self.lock_path, self.lock = project.tool, project.lock, read_lock(project.lock)
        self.manifests = {
            member: Manifest(os.path.normpath(Path(project.folder, member, "pyproject.toml")))
            for member in self.lock.members
        }
        self.root = self.manifests["."]
        self.here = Platform(sys.platform, platform.machine(), platform.python_version())
        self._installed = job.installation.packages

    def sections(self, member: str = "") -> Iterator[Section]:
        """Yield the sections of one member, or of all."""
        for folder in [member] if member else self.manifests:
            table = self.manifests[folder].table
            extras = [*table("project", "optional-dependencies")]
            groups = [*table("dependency-groups")]
            groups += ["dev"] if table("tool", self.tool).get("dev-dependencies") else []
            if self.tool == "poetry":  # Its group "ortboot" only has constraints.
                extras += table(*POETRY, "extras")
                groups += [name for name in table(*POETRY, "group") if name != "ortboot"]
            yield Section(folder)
            for kind, names in (("extra", extras), ("group", groups)):
                for name in dict.fromkeys(map(canonicalize_name, names)):
                    yield Section(folder, kind, name)

    def keys(self, section: Section) -> list[Key]:
        """Return where a section may be written: first by the standard, then as its tool allows."""
        key_of, name = self.manifests[section.member].as_spelt, section.name
        standard, poetrys = {
            "main": (("project", "dependencies"), POETRY),
            "extra": (key_of("project", "optional-dependencies", name), POETRY),
            "group": (key_of("dependency-groups", name), key_of(*POETRY, "group", name)),
        }[section.kind]
        keys = [standard, (*poetrys, "dependencies")] if self.tool == "poetry" else [standard]
        is_dev = section[1:] == ("group", "dev")
        return [*keys, ("tool", self.tool, "dev-dependencies")] if is_dev else keys

    def key_to_write(self, section: Section) -> Key:
        """Return where a section is written, or else where its tool would put it."""
        manifest, keys = self.manifests[section.member], self.keys(section)
        written = (key for key in keys if manifest.get(*key) is not None)
        return next(written, keys[1 if self.tool == "poetry" else 0])

    def declarations(self, section: Section) -> list[Declaration]:
        """Return what a section declares, for any platform."""
        manifest = self.manifests[section.member]
        found = [each for key in self.keys(section) for each in manifest.declarations(*key)]
        if section.kind != "extra":
            return [each for each in found if not each.is_optional]
        # Poetry keeps the main dependencies and those of every extra in one table.
        listed = manifest.array(*manifest.as_spelt(*POETRY, "extras", section.name))
        names = set(map(canonicalize_name, listed))
        return [e for e in found if isinstance(e.holder, list) or e.requirement.name in names]

    def names(self, section: Section) -> set[str]:
        """Return the packages that a section names for this platform."""
        return {e.requirement.name for e in self.declarations(section) if applies(e.requirement)}

    def is_published(self, section: Section) -> bool:
        """Return whether a section goes into the metadata of a package that the project builds."""
        manifest = self.manifests[section.member]
        if self.tool == "poetry":
            builds = manifest.get(*POETRY, "package-mode") is not False
        else:
            builds = manifest.builds_a_package() or bool(manifest.get(*UV, "package"))
        return builds and section.kind != "group"

    def unpublished_main(self, member: str) -> Section:
        """Return a section that a member installs by default, and does not publish."""
        has_main = self.tool == "poetry" or self.lock.members[member]
        if has_main and not self.is_published(Section(member)):
            return Section(member)
        return Section(member, "group", STACK_GROUP)

    def is_installed(self, section: Section) -> bool:
        """Return whether the environment has all that a section names, and that it includes."""
        folders = {name: folder for folder, name in self.lock.members.items()}
        sections = [section]
        for one in sections:  # The list grows meanwhile.
            entries = self.manifests[one.member].entries(*self.keys(one)[0])
            more = [(one.member, "group", each.get("include-group", "")) for each in entries]
            for each in filter(applies, (line.requirement for line in self.declarations(one))):
                have = self._installed.get(each.name)
                if each.name in folders:
                    more += [(folders[each.name], "extra", extra) for extra in each.extras]
                elif not (have and allows(str(each.specifier), have.version)):
                    return section.kind == "main"
            included = {Section(member, kind, canonicalize_name(n)) for member, kind, n in more}
            sections += included.difference(sections)
        return True

    def brings(self, section: Section, *names: str) -> bool:
        """Return whether a section leads to one of some wheels, together with the main one."""
        way = frozenset({Section(section.member), section})
        return any(name in self.lock.packages(way, self.here) for name in names)

    def nearest_member(self) -> str:
        """Return the member that the working directory is in."""
        cwd = absolute_path(".")
        around = [k for k, each in self.manifests.items() if projects.is_inside(cwd, each.folder)]
        return max(around, key=lambda member: len(self.manifests[member].path), default=".")

    def default_way(self, member: str) -> Way:
        """Return the sections that are installed when no flag names any."""
        manifest = self.manifests[member]
        groups = [each for each in self.sections(member) if each.kind == "group"]
        if self.tool == "poetry":
            tables = manifest.table(*POETRY, "group")
            optional = [name for name in tables if manifest.get(*POETRY, "group", name, "optional")]
            left_out = {*map(canonicalize_name, optional)}
            groups = [each for each in groups if each.name not in left_out]
        elif manifest.get(*UV, "default-groups") != "all":
            listed = manifest.get(*UV, "default-groups", kind=list)
            names = {"dev"} if listed is None else {*map(canonicalize_name, listed)}
            groups = [each for each in groups if each.name in names]
        return frozenset({Section(member), *groups})

    def ways(self, target: Way) -> list[Way]:
        """Return the ways of installing, starting with the one that is being fixed.

        Each section is taken with the target, with and without the default groups, and with all
        the others. A group can also be installed without the main dependencies.
        """
        ways, member_of_target = [target], min(target).member
        for member in self.manifests:
            sections, default = list(self.sections(member)), self.default_way(member)
            for section in sections:
                ways += [default | {section}, frozenset({Section(member), section})]
                ways += [frozenset({section})] if section.kind == "group" else []
                ways += [target | {section}] if member == member_of_target else []
            ways.append(frozenset(sections))
        ways.append(frozenset(s for member in self.manifests for s in self.default_way(member)))
        return list(dict.fromkeys(ways))

    def platforms(self) -> list[Platform]:
        """Return the platforms that the project admits, starting with this one."""
        # Poetry's `a || b` has no specifier, and so admits every Python here.
        admitted = specifier_of(self.lock.pythons)
        pythons = [f"3.{minor}.99" for minor in PYTHONS if minor != self.here.minor]
        pythons = [self.here.python, *(each for each in pythons if allows(admitted, each))]
        machines = [self.here[:2], *((s, m) for s in MACHINES for m in MACHINES[s])]
        found = dict.fromkeys(Platform(s, m, python) for s, m in machines for python in pythons)
        return [each for each in found if holds(self.lock.environments, each)]

    def paths(self) -> list[str]:
        return [self.lock_path, *(each.path for each in self.manifests.values())]

    def unused_stand_ins(self) -> list[Write]:
        """Return a step that removes each stand-in that no manifest names any longer."""
        texts = "".join(each.text for each in self.manifests.values())
        folders = [Path(each.folder, stand_in.FOLDER) for each in self.manifests.values()]
        wheels = [path for folder in folders for path in sorted(folder.glob("*+ortboot-*.whl"))]
        return [Write(str(w), None, w.read_bytes()) for w in wheels if w.name not in texts]

    def writes(self) -> list[Write]:
        return [write for manifest in self.manifests.values() for write in manifest.writes()]


def in_words(way: Way) -> str:
    """Return a name for a way of installing, such as "an install with the extra gpu"."""
    members = sorted({each.member for each in way} - {"."})
    parts = [f"the {kind} {name}" for _, kind, name in sorted(way) if kind != "main"]
    start = f"an install of {', '.join(members)}" if members else "an install"
    link = "with" if any(each.kind == "main" for each in way) else "of only"
    return f"{start} {link} {' and '.join(parts) or 'no extra or group'}"
