"""The Python packages that are installed. Slow to read, so only for fixes."""

from __future__ import annotations

import sys
from email.parser import HeaderParser
from typing import Iterable, Mapping, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ortboot._data.releases import STAND_IN_MARK
from ortboot._system.host import Host

if sys.version_info >= (3, 10):
    from importlib.metadata import distributions
else:
    from importlib_metadata import distributions


class Package(NamedTuple):
    version: str
    requires: tuple[str, ...] = ()
    installer: str = ""

    @property
    def is_stand_in(self) -> bool:
        return self.version.endswith(STAND_IN_MARK)

    def requirements(self, extras: Iterable[str] = ()) -> list[Requirement]:
        """Those that apply to this Python."""
        result = []
        for wanted in filter(None, map(parse_requirement, self.requires)):
            marker = wanted.marker
            if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                result.append(wanted)
        return result


def parse_requirement(text: str) -> Requirement | None:
    """Under its canonical name. None for a path, an option or anything else."""
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def read_packages(host: Host) -> dict[str, Package]:
    packages: dict[str, Package] = {}
    for found in distributions(path=list(host.python_path)):
        try:
            # The description that follows the headers is most of the file, and slow to parse.
            text = found.read_text("METADATA") or found.read_text("PKG-INFO") or ""
            headers = HeaderParser().parsestr(text.partition("\n\n")[0])
            requires = tuple(headers.get_all("Requires-Dist", ()))
            installer = (found.read_text("INSTALLER") or "").strip()
            package = Package(headers["Version"].strip(), requires, installer)
            packages.setdefault(canonicalize_name(headers["Name"]), package)
        except Exception:
            continue  # half-removed metadata must not hide the error that we came to explain
    return packages


def dependents_of(
    name: str, packages: Mapping[str, Package], declared: Iterable[Requirement]
) -> dict[str, Requirement]:
    """The packages that require one, and how. `declared` may ask for extras of theirs that do."""
    users, declared = {}, list(declared)
    for user, package in sorted(packages.items()):
        if _mentions(package, name):
            askers = [other for other in packages.values() if _mentions(other, f"{user}[")]
            asked = [*declared, *(each for other in askers for each in other.requirements())]
            extras = [extra for each in asked if each.name == user for extra in each.extras]
            for each in package.requirements(extras):
                if each.name == name:
                    users[user] = each
    return users


def torch_pins(packages: Mapping[str, Package]) -> dict[str, str]:
    """The NVIDIA wheels that torch requires, each with its version specifier."""
    if "torch" not in packages:
        return {}
    direct = packages["torch"].requirements()
    indirect = []
    for wanted in direct:
        if wanted.name == "cuda-toolkit" and wanted.name in packages:
            indirect += packages[wanted.name].requirements(wanted.extras)
    return {
        wanted.name: str(wanted.specifier)
        for wanted in direct + indirect
        if wanted.name.startswith("nvidia-")
    }


def _mentions(package: Package, name: str) -> bool:
    """A sieve, as parsing is the slow part."""
    return any(name in text.lower().replace("_", "-") for text in package.requires)
