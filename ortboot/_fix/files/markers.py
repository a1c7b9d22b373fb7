"""A project is shared, so a fix declares the GPU build only where it has been planned for.

https://packaging.python.org/en/latest/specifications/dependency-specifiers/#environment-markers
"""

from __future__ import annotations

from typing import NamedTuple

from packaging.markers import InvalidMarker, Marker

from ortboot._gpu.target import Target

SYS_PLATFORMS = {"windows": "win32"}
WINDOWS_MACHINES = {"x86_64": "AMD64", "aarch64": "ARM64"}
OLDEST_PYTHON = 8


class Scope(NamedTuple):
    """The target's system and processor, and the Pythons that its build has wheels for."""

    target: Target
    oldest_python: int = 0  # 0 where the project admits no older one anyway
    newest_python: int = 0

    @property
    def here(self) -> str:
        return " and ".join(self._clauses("==", ">=", "<="))

    @property
    def elsewhere(self) -> str:
        return " or ".join(self._clauses("!=", "<", ">"))

    def includes(self, marker: Marker | None) -> bool:
        """Whether a requirement applies to the target."""
        return not marker or marker.evaluate(self._environment(self.target.python[1]))

    def overlaps(self, marker: Marker | None) -> bool:
        """Whether it does with any Python, as a lock has to serve them all."""
        minors = range(OLDEST_PYTHON, self.target.python[1] + 10)
        return not marker or any(marker.evaluate(self._environment(minor)) for minor in minors)

    def _clauses(self, equal: str, at_least: str, at_most: str) -> list[str]:
        values = self._environment(self.oldest_python)
        clauses = [
            f"{name} {equal} '{values[name]}'" for name in ("sys_platform", "platform_machine")
        ]
        if self.oldest_python:
            clauses.append(f"python_version {at_least} '3.{self.oldest_python}'")
        if self.newest_python:
            clauses.append(f"python_version {at_most} '3.{self.newest_python}'")
        return clauses

    def _environment(self, minor: int) -> dict[str, str]:
        system, machine = self.target.system, self.target.processor
        return {
            "sys_platform": SYS_PLATFORMS.get(system, system),
            "platform_system": system.title(),
            "platform_machine": WINDOWS_MACHINES[machine] if system == "windows" else machine,
            "os_name": "nt" if system == "windows" else "posix",
            "python_version": f"3.{minor}",
            "python_full_version": f"3.{minor}.99",
            "extra": "",
        }


def both(one: str, other: str) -> str:
    return f"({one.strip()}) and ({other})" if one.strip() else other


def parse_marker(text: object) -> Marker | None:
    """None for one that is absent or malformed, which the project's own tool will report."""
    try:
        return Marker(str(text))
    except InvalidMarker:
        return None
