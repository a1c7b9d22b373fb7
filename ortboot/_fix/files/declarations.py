"""Revising one declared dependency so that it no longer contradicts a fix."""

from __future__ import annotations

import re
from typing import Iterable, Mapping, NamedTuple

from ortboot._data.nvidia_packages import Wheel
from ortboot._fix.files.markers import Scope, both
from ortboot._system.packages import parse_requirement

OUR_NAME = "ortboot"
CUDA_EXTRA = re.compile(r"cu1\d", re.IGNORECASE)
EXTRAS = re.compile(r"\[([^\[\]]*)\]")
NAME_AND_EXTRAS = re.compile(r"\s*[\w.-]+(\s*\[[^\]]*\])?")
EXACT_VERSION = re.compile(r"(?:==)?\s*([\w.+]+)")


class Revision(NamedTuple):
    scope: Scope
    install: Mapping[str, Wheel]  # by name
    drop: frozenset[str] = frozenset()
    only_elsewhere: frozenset[str] = frozenset()  # to stay for machines outside the scope
    # What becomes of ortboot's extra for CUDA: None leaves it, and "" takes it out.
    kept_extra: str | None = None

    def of_requirement(self, text: str) -> str:
        """Returns "" for one that is to go."""
        wanted = parse_requirement(text)
        if wanted is None or wanted.name == OUR_NAME:  # which is often a path or a URL
            return self._with_our_extras_revised(text) if OUR_NAME in text.lower() else text
        if not self.scope.overlaps(wanted.marker):
            return text
        if wanted.name in self.drop:
            return ""
        declared, semicolon, marker = _split_marker(text, has_url=bool(wanted.url))
        if wanted.name in self.only_elsewhere and self.scope.includes(wanted.marker):
            space = " " if wanted.url else ""
            return f"{declared.rstrip()}{space}; {both(marker, self.scope.elsewhere)}"
        versions = self.of_versions(wanted.name, str(wanted.specifier))
        if versions is None:
            return text
        start = NAME_AND_EXTRAS.match(text)
        assert start  # as it was parsed
        return f"{start.group()}{versions}{semicolon}{marker}"

    def of_versions(self, name: str, declared: str) -> str | None:
        """None if what is declared can stay."""
        wheel = self.install.get(name)
        if wheel is None or not wheel.versions or _agree(declared, wheel.versions):
            return None
        return wheel.versions

    def of_our_extras(self, extras: Iterable[str]) -> list[str]:
        revised = [self.kept_extra if self._is_outdated(extra) else extra for extra in extras]
        return list(dict.fromkeys(filter(None, revised)))

    def _is_outdated(self, extra: str) -> bool:
        is_for_cuda = bool(CUDA_EXTRA.fullmatch(extra))
        return is_for_cuda and self.kept_extra not in (None, extra.lower())

    def _with_our_extras_revised(self, text: str) -> str:
        def revise(match: re.Match[str]) -> str:
            extras = [extra.strip() for extra in match[1].split(",")]
            if not any(map(self._is_outdated, extras)):
                return match[0]
            kept = self.of_our_extras(extras)
            return f"[{','.join(kept)}]" if kept else ""

        return EXTRAS.sub(revise, text)


def _split_marker(text: str, has_url: bool) -> tuple[str, str, str]:
    return text.partition(" ;" if has_url else ";")  # a URL may have a semicolon of its own


def _agree(declared: str, planned: str) -> bool:
    """Whether one is a single version that the other allows, or they are the same."""
    ranges = [parse_requirement(f"name{versions}") for versions in (declared, planned)]
    for exact, other in ((declared, ranges[1]), (planned, ranges[0])):
        version = EXACT_VERSION.fullmatch(exact)
        if version and other and other.specifier.contains(version[1], prereleases=True):
            return True
    return bool(ranges[0] and ranges[1] and ranges[0].specifier == ranges[1].specifier)
