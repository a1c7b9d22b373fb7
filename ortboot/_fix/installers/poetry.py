"""A Poetry 2 project: https://python-poetry.org/docs/dependency-specification/"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Sequence

from packaging.requirements import Requirement

from ortboot._advice.installation import Installer
from ortboot._data.releases import CPU_WHEEL
from ortboot._errors import Run, SetVariable
from ortboot._fix import scratch
from ortboot._fix.files import stand_in
from ortboot._fix.files.declarations import Scope
from ortboot._fix.files.earlier import POETRYS_CONSTRAINTS
from ortboot._fix.files.lock import Section, Way
from ortboot._fix.files.manifest import POETRY, Manifest, inline, inline_array
from ortboot._fix.files.workspace import read_lock
from ortboot._fix.installers import project
from ortboot._fix.installers.project import APART
from ortboot._fix.plan import MARK, Draft, Job, Plan, Write

# Poetry resolves each platform apart only for a name with two entries. This one installs nothing.
NOWHERE = {"version": "*", "markers": "sys_platform == 'none'"}
# Poetry may remove the CPU wheel while or after it unpacks the GPU wheel, which ruins their folder.
# With these settings it goes by name, one at a time.
IN_ORDER = f"{MARK} removes onnxruntime before it installs onnxruntime-gpu"
INSTALLER_SETTINGS = {"parallel": False, "re-resolve": False}
# This matches a stand-in's part of a lock, up to the next heading that is not its own.
LOCKED_STAND_IN = re.compile(
    rb'\[\[package]]\s+name = .*\s+version = .*\+ortboot"(?s:.*?)\n(?=\[(?!package\.))'
)
drafts = project.drafts


def resolve(draft: Draft, job: Job) -> Plan:
    return PoetryPlanner(draft, job).resolve()


class PoetryPlanner(project.ProjectPlanner):
    def __init__(self, draft: Draft, job: Job) -> None:
        super().__init__(draft, job)
        # Poetry 1, whose `lock` would upgrade everything, stops at the flag --project.
        self._poetry = (*job.installation.installer.command, "--project")
        self.pip = Installer("pip", (*self._poetry, self.layout.root.folder, "run", "pip"))
        variables = {"POETRY_INSTALLER_PARALLEL": "false"}
        if job.installation.is_virtual:  # conda's "base" would outrank the other variable.
            variables.update(VIRTUAL_ENV=job.installation.prefix, CONDA_DEFAULT_ENV="")
        self.variables = [SetVariable(*each) for each in variables.items()]

    def run_lock(self, copy: str, upgrades: Sequence[str]) -> None:
        # Poetry would keep a locked stand-in that the manifest no longer names.
        lock = Path(copy, "poetry.lock")
        lock.write_bytes(LOCKED_STAND_IN.sub(b"", lock.read_bytes()))
        scratch.ask([*self._poetry, copy, "lock"], self.variables)
        locked = [name for name in upgrades if read_lock(str(lock)).versions(name)]
        if locked:
            scratch.ask([*self._poetry, copy, "update", "--lock", *locked], self.variables)

    def sync(self, way: Way) -> Run:
        flags = {"main": "--only=main", "extra": "--extras={}", "group": "--only={}"}
        words = [flags[kind].format(name) for _, kind, name in sorted(way)]
        return Run((*self._poetry, self.layout.root.folder, "install", "--no-root", *words))

    def declare(self, section: Section, lines: Sequence[str], comment: str) -> Section:
        root = self.layout.root
        if section.kind == "extra":  # A line in any section can depend on an extra.
            is_standard = root.get("project", "dependencies") is not None
            extras = ("project", "optional-dependencies") if is_standard else (*POETRY, "extras")
            if section not in self.layout.sections():
                root.set(*extras, section.name, value=[], comment=comment)
            marker = f"extra == '{section.name}'"
            lines = [
                f"{line} and {marker}" if ";" in line else f"{line}; {marker}" for line in lines
            ]
            section = self.layout.unpublished_main(".")
        key = self.layout.key_to_write(section)
        if key[:2] != POETRY:
            root.append(*key, items=lines, comment=comment)
            return section
        for each in map(Requirement, lines):
            entry: dict[str, object] = {"version": str(each.specifier) or "*"}
            entry.update({"extras": sorted(each.extras)} if each.extras else {})
            entry.update({"markers": str(each.marker).replace('"', "'")} if each.marker else {})
            for own in root.entries(*POETRY, "dependencies", each.name):
                entry.update({"source": own["source"]} if "source" in own else {})
            # Poetry takes these for one name, so the project's own entry can stay as it is.
            spellings = (each.name, each.name.replace("-", "_"), each.name.title())
            name = next(name for name in spellings if name not in root.table(*key))
            root.set(*key, name, value=inline(entry), comment=comment)
        return section

    def resolve_apart(self, name: str, versions: str, scope: Scope) -> None:
        if not any(name in self.layout.names(each) for each in self.layout.sections()):
            self._constrain(name, [{"version": versions, "markers": scope.here}, NOWHERE], APART)

    def replace_cpu_wheel(self, path: str, scope: Scope) -> list[Write]:
        entries = self.layout.root.entries(*POETRYS_CONSTRAINTS, CPU_WHEEL)
        entries = stand_in.entries_for_poetry([*entries, {"path": path, "markers": scope.here}])
        self._constrain(CPU_WHEEL, entries, stand_in.COMMENT)
        settings = Manifest(os.path.join(self.layout.root.folder, "poetry.toml"), may_be_new=True)
        for name, value in INSTALLER_SETTINGS.items():
            if settings.get("installer", name) != value:
                settings.set("installer", name, value=value, comment=IN_ORDER)
        return settings.writes()

    def _constrain(self, name: str, entries: list[dict[str, str]], comment: str) -> None:
        """Write into a group that nobody installs. All are resolved together, so it binds."""
        root = self.layout.root
        root.set(*POETRYS_CONSTRAINTS[:-1], "optional", value=True)
        root.set(*POETRYS_CONSTRAINTS, name, value=inline_array(entries), comment=comment)
