"""Reading what a lock of uv or Poetry installs, for any way of installing and any platform."""

from __future__ import annotations

import functools
import re
from typing import Any, FrozenSet, NamedTuple

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from ortboot._data.releases import STAND_IN_MARK
from ortboot._fix.files.manifest import parse_toml

# These lines name the files of a package. They are nine tenths of a lock, and slow to parse.
FILES = re.compile(r"^(?:sdist =|    \{ ?(?:url|file|filename) =).*\n", re.MULTILINE)
# Both tools let a marker depend on a set of extras, which the standard does not provide for.
EXTRA = re.compile(r"""\bextra ([=!])= ['"](.*?)['"]""")
UVS_TABLES = {"extra": "optional-dependencies", "group": "dev-dependencies"}
SYSTEMS = {"linux": "Linux", "win32": "Windows", "darwin": "Darwin"}


class Section(NamedTuple):
    """The main dependencies, an extra or a group, of the member of a workspace in some folder."""

    member: str
    kind: str = "main"  # This is "main", "extra" or "group".
    name: str = ""


Way = FrozenSet[Section]  # A way of installing is the sections that it asks for.


class Platform(NamedTuple):
    sys_platform: str
    machine: str
    python: str  # This is a full version, such as "3.12.4".

    @property
    def minor(self) -> int:
        return int(self.python.split(".")[1])

    def __str__(self) -> str:
        return f"{self.sys_platform} {self.machine} with Python 3.{self.minor}"


@functools.lru_cache(maxsize=None)
def holds(marker: str, platform: Platform, extras: frozenset[str] = frozenset()) -> bool:
    """Return whether a marker holds on a platform. An empty one always does."""
    if marker in ("", "<empty>"):  # The second is Poetry's for a marker that never holds.
        return not marker
    for test in EXTRA.finditer(marker):
        is_true = (test[2] in extras) == (test[1] == "=")
        marker = marker.replace(test[0], "os_name != ''" if is_true else "os_name == ''")
    values = {
        "sys_platform": platform.sys_platform,
        "platform_system": SYSTEMS.get(platform.sys_platform, ""),
        "platform_machine": platform.machine,
        "platform_release": "99.0",
        "os_name": "nt" if platform.sys_platform == "win32" else "posix",
        "python_version": f"3.{platform.minor}",
        "python_full_version": platform.python,
    }
    return Marker(marker).evaluate(values)


class Lock:
    """The graph of a lock.

    Attributes:
        members: The name of each member of the workspace, by its folder. The root's is ".".
        pythons: The versions of Python that the project admits, as its tool writes them.
        environments: A marker for the platforms that the project admits.
    """

    def __init__(self, name: str, text: str) -> None:
        document = parse_toml(FILES.sub("", text), f"{name} cannot be parsed").unwrap()
        self.members = {".": ""}
        self.pythons = document.get("requires-python", "")
        self.environments = " or ".join(document.get("supported-markers", ()))
        self._conflicts: list[set[str]] = []
        self._packages: dict[str, list[Any]] = {}
        self._roots: dict[Section, list[Any]] = {}
        self._reach = functools.lru_cache(maxsize=None)(self._walk)
        if name == "poetry.lock":
            self._read_poetrys(document)
        else:
            self._read_uvs(document)

    def versions(self, name: str) -> list[str]:
        """Return the versions of a package that some install gets."""
        return [each["version"] for each in self._packages.get(name, ())]

    def packages(
        self, way: Way, platform: Platform, with_stand_ins: bool = False
    ) -> dict[str, str]:
        """Return the version of each package that a way installs, or none if it conflicts."""
        labels = {self._label(self.members[each.member], *each[1:]) for each in way}
        while True:
            asked = frozenset(labels.intersection(self._labels))
            found = set().union(*(self._reach(section, platform, asked) for section in way))
            # A section may ask for an extra in turn, as `all = ["app[gpu]"]` does.
            labels |= {self._label(name, "extra", extra) for name, _, extra in found if extra}
            if labels.intersection(self._labels) == asked:
                break
        if any(len(asked.intersection(each)) > 1 for each in self._conflicts):
            return {}
        return {
            name: version
            for name, version, _ in found
            if name not in self.members.values()
            and (with_stand_ins or not version.endswith(STAND_IN_MARK))
        }

    def _read_uvs(self, document: Any) -> None:
        manifest = document.get("manifest", {})
        # A root with no [project] table installs all its members.
        self._roots[Section(".")] = [{"name": name} for name in manifest.get("members", ())]
        for name, edges in manifest.get("dependency-groups", {}).items():
            self._roots[Section(".", "group", name)] = edges
        for package in document.get("package", ()):
            self._packages.setdefault(package["name"], []).append(package)
            folder = next(iter(package["source"].values()), "")  # For others it is an index.
            if folder == "." or package["name"] in manifest.get("members", ()):
                self.members[folder] = package["name"]
                self._roots[Section(folder)] = package.get("dependencies", [])
                for kind, key in UVS_TABLES.items():
                    for name, edges in package.get(key, {}).items():
                        self._roots[Section(folder, kind, name)] = edges
        self._conflicts = [
            {self._label(e["package"], k, e[k]) for e in each for k in UVS_TABLES if k in e}
            for each in document.get("conflicts", ())
        ]
        self._labels = set().union(*self._conflicts)

    def _read_poetrys(self, document: Any) -> None:
        """Poetry has walked the graph already, and gives each package a marker for each group."""
        self.pythons = document.get("metadata", {}).get("python-versions", "")
        self._labels = set(map(canonicalize_name, document.get("extras", ())))
        for package in document.get("package", ()):
            entry = {"name": canonicalize_name(package["name"]), "version": package["version"]}
            self._packages.setdefault(entry["name"], []).append(entry)
            markers = package.get("markers", "")
            for group in package.get("groups", ["main"]):
                marker = markers.get(group, "") if isinstance(markers, dict) else markers
                section = Section(".") if group == "main" else Section(".", "group", group)
                self._roots.setdefault(section, []).append({**entry, "marker": marker})

    @staticmethod
    def _label(member: str, kind: str, name: str) -> str:
        """Return what a marker calls an extra or a group. Only uv's members have a name here."""
        if member:
            return f"{kind}-{len(member)}-{member}-{name}"
        return name if kind == "extra" else ""

    def _walk(
        self, section: Section, platform: Platform, asked: frozenset[str]
    ) -> set[tuple[str, str, str]]:
        """Return the name, the version and any extra of each package that a section leads to."""
        found, edges = set(), list(self._roots.get(section, ()))
        for edge in edges:  # The list grows meanwhile.
            if not holds(edge.get("marker", ""), platform, asked):
                continue
            # An edge says which package it means only if there are several of that name. In a
            # group of a root with no [project] table it never does, and their markers decide.
            for package in self._packages.get(edge["name"], ()):
                forks = () if "version" in edge else package.get("resolution-markers", ())
                is_meant = all(edge[key] == package[key] for key in {"version", "source"} & {*edge})
                if not is_meant or not holds(" or ".join(forks), platform, asked):
                    continue
                extras = package.get("optional-dependencies", {})
                for extra in ("", *edge.get("extra", ()), *edge.get("extras", ())):
                    node = (package["name"], package.get("version", ""), extra)
                    if node not in found:
                        found.add(node)
                        edges += extras.get(extra, ()) if extra else package.get("dependencies", ())
        return found
