"""The installed Python packages: their metadata, and specifiers such as ">=1.19,<1.27".

This module is slow to import and to use, so only fixes and reports use it.
"""

from __future__ import annotations

import functools
import re
import sys
from email.parser import HeaderParser
from typing import Iterable, Mapping, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ortboot._data.releases import STAND_IN_MARK, WHEELS
from ortboot._system.host import Host, dotted, version_numbers

if sys.version_info >= (3, 10):
    from importlib.metadata import distributions
else:
    from importlib_metadata import distributions


class Package(NamedTuple):
    """An installed distribution.

    Attributes:
        version: Its version.
        requires: Its Requires-Dist lines, not yet parsed.
        installer: The tool that installed it, such as "pip", "uv" or "conda".
        site: The folder that it is installed in.
        holds_ort: Whether it writes to the folder `onnxruntime`, as several wheels do.
        is_editable: Whether it is installed in place, as the members of a project are.
    """

    version: str
    requires: tuple[str, ...] = ()
    installer: str = ""
    site: str = ""
    holds_ort: bool = False
    is_editable: bool = False

    @property
    def is_stand_in(self) -> bool:
        """Whether this is an empty wheel that `ortboot fix` has put in place of the real one."""
        return self.version.endswith(STAND_IN_MARK)

    def requirements(self, extras: Iterable[str] = ()) -> list[Requirement]:
        """Return the requirements that apply to this Python, with the given extras."""
        result = []
        for requirement in filter(None, map(parse_requirement, self.requires)):
            marker = requirement.marker
            if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                result.append(requirement)
        return result


class Pin(NamedTuple):
    """The versions of a wheel that other packages accept, and one of those packages."""

    owner: str
    versions: str


def read_packages(host: Host) -> dict[str, Package]:
    """Return the packages on the host's sys.path by canonical name. The first of a name wins."""
    packages: dict[str, Package] = {}
    for distribution in distributions(path=list(host.python_path)):
        try:
            # The description that follows the headers is most of the file, and slow to parse.
            text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
            headers = HeaderParser().parsestr(text.partition("\n\n")[0])
            requires = tuple(headers.get_all("Requires-Dist", ()))
            installer = (distribution.read_text("INSTALLER") or "").strip()
            name, version = canonicalize_name(headers["Name"]), headers["Version"].strip()
            # A later release of one of these may be a plugin, with a folder of its own.
            record = distribution.read_text("RECORD") if name in WHEELS else ""
            holds_ort = record is None or "\nonnxruntime/" in f"\n{record}"
            site = str(distribution.locate_file(""))
            origin = distribution.read_text("direct_url.json") or ""
            is_editable = bool(re.search(r'"editable":\s*true', origin))
            package = Package(version, requires, installer, site, holds_ort, is_editable)
            packages.setdefault(name, package)
        except Exception:
            continue  # Half-removed metadata must not hide the error that is being explained.
    return packages


def dependents_of(
    name: str, packages: Mapping[str, Package], declared: Iterable[Requirement]
) -> dict[str, Requirement]:
    """Return the name of each installed package that requires `name`, with that requirement.

    A requirement under an extra counts only if something asks for the extra: either another
    package, or one of the project's own requirements in `declared`.
    """
    declared = list(declared)
    dependents = {}
    for dependent, package in sorted(packages.items()):
        if package.is_stand_in or not _may_require(package, name):
            continue
        for requirement in package.requirements(_requested_extras(dependent, packages, declared)):
            if requirement.name == name:
                dependents[dependent] = requirement
    return dependents


def library_pins(packages: Mapping[str, Package]) -> dict[str, Pin]:
    """Return the NVIDIA wheels that packages such as torch, Paddle or TensorFlow require.

    Nothing records which extras a user has asked for. So a requirement under an extra counts if
    another package asks for that extra, or if a wheel that satisfies it is installed.
    """
    pins: dict[str, Pin] = {}
    for owner, package in sorted(packages.items()):
        is_of_stack = owner in ("ortboot", *WHEELS) or owner.startswith(("nvidia-", "tensorrt"))
        if is_of_stack or not _may_require(package, "nvidia-"):
            continue
        certain = package.requirements(_requested_extras(owner, packages, ()))
        extras = re.findall(r"""extra == ['"]([\w.-]+)""", " ".join(package.requires))
        for each in package.requirements(set(extras)):
            have, versions = packages.get(each.name), str(each.specifier)
            is_wanted = each in certain or (have and allows(versions, have.version))
            if is_wanted and each.name.startswith("nvidia-"):
                first = pins.get(each.name, Pin(owner, versions))
                pins[each.name] = Pin(first.owner, intersect(first.versions, versions))
    return pins


@functools.lru_cache(maxsize=None)
def parse_requirement(text: str) -> Requirement | None:
    """Parse a requirement and make its name canonical. Return None if the text is not one.

    Parsing is slow, so the result is shared and must not be changed.
    """
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def allows(specifier: str, version: str) -> bool:
    """Return whether a specifier allows a version. It allows no empty or malformed one."""
    try:
        return SpecifierSet(specifier).contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def named_in(*specifiers: str) -> list[str]:
    """Return the versions that occur in some specifiers."""
    clauses = sorted(SpecifierSet(",".join(specifiers)), key=str)
    return [clause.version.rstrip(".*") for clause in clauses]


def overlap(*specifiers: str) -> bool:
    """Return whether some version satisfies all the specifiers."""
    joined = ",".join(specifiers)
    return any(allows(joined, version) for version in _versions_to_test(joined))


def intersect(*specifiers: str) -> str:
    """Return a specifier for what all of them allow, without the clauses that add nothing."""
    words = "".join(",".join(specifiers).split())
    clauses = list(dict.fromkeys(filter(None, words.split(","))))
    versions = _versions_to_test(words)
    allowed = [version for version in versions if allows(words, version)]
    for clause in clauses[::-1]:
        others = [each for each in clauses if each != clause]
        if allowed == [version for version in versions if allows(",".join(others), version)]:
            clauses = others
    return ",".join(sorted(clauses, key=lambda clause: ">~=<!".index(clause[0])))


def _requested_extras(
    name: str, packages: Mapping[str, Package], declared: Iterable[Requirement]
) -> list[str]:
    """Return the extras of a package that the project or any other package asks for."""
    requirements = list(declared)
    for package in packages.values():
        if _may_require(package, f"{name}["):
            requirements += package.requirements()
    return [extra for each in requirements if each.name == name for extra in each.extras]


def _may_require(package: Package, name: str) -> bool:
    """Return whether a name occurs in a package's requirements, without the cost of parsing."""
    return any(name in text.lower().replace("_", "-") for text in package.requires)


def _versions_to_test(specifier: str) -> list[str]:
    """Return each named version, one just above it, and those at which its wildcards end.

    `packaging` tests one version at a time, but its answer can only change at one of these.
    """
    versions = ["0", *named_in(specifier)]
    for version in named_in(specifier):
        numbers = version_numbers(version.partition("+")[0])
        ends = [(*numbers[:index], number + 1) for index, number in enumerate(numbers)]
        versions += [dotted(each) for each in (*ends, (*numbers, 0, 0, 1))]
    return versions
