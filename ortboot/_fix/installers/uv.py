"""A uv project: https://docs.astral.sh/uv/concepts/projects/"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Sequence

from ortboot._advice.installation import Installer
from ortboot._data.releases import CPU_WHEEL
from ortboot._errors import Run, SetVariable
from ortboot._fix import scratch
from ortboot._fix.files import stand_in
from ortboot._fix.files.declarations import Scope, outside
from ortboot._fix.files.lock import Section, Way
from ortboot._fix.files.manifest import CONSTRAINTS, UV, inline, inline_array
from ortboot._fix.files.workspace import STACK_GROUP
from ortboot._fix.installers import project
from ortboot._fix.installers.project import APART
from ortboot._fix.plan import MARK, Draft, Job, Plan, Refusal, Write

# With one of these, uv would not write the lock, or would not install from it alone.
LOCK_VARIABLES = ("UV_FROZEN", "UV_LOCKED")
INDEX_VARIABLES = ("UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
PYPI = "https://pypi.org/simple"
FOR_ALL = f"{MARK} makes its source hold for other packages too"
BY_DEFAULT = f"{MARK} installed by default"
NO_SOURCES = (
    "uv ignores the source that keeps a second ONNX Runtime out. Turn off its setting no-sources, "
    "or UV_NO_SOURCES."
)
drafts = project.drafts


def resolve(draft: Draft, job: Job) -> Plan:
    return UvPlanner(draft, job).resolve()


class UvPlanner(project.ProjectPlanner):
    def __init__(self, draft: Draft, job: Job) -> None:
        super().__init__(draft, job)
        self._uv = job.installation.installer.command
        # Without --python, uv would replace an environment whose Python it does not expect.
        self._python = ("--python", job.installation.executable)
        self.pip = Installer("uv pip", (*self._uv, "pip"))
        unset = [SetVariable(name, "") for name in LOCK_VARIABLES if name in os.environ]
        self.variables = [*unset, SetVariable("UV_PROJECT_ENVIRONMENT", job.installation.prefix)]

    def run_lock(self, copy: str, upgrades: Sequence[str]) -> None:
        """Run `uv lock`, but keep out any index that only this user's settings name."""
        words = [*self._uv, "lock", *self._python, "--project", copy]
        words += [f"--upgrade-package={name}" for name in upgrades]
        lock, old = Path(copy, "uv.lock"), Path(self.layout.lock_path).read_bytes()
        manifests = "".join(each.text for each in self.layout.manifests.values())
        known = _indexes(old) or {PYPI}
        default = [url for url in sorted(known) if url not in manifests][:1]
        without_settings = [SetVariable(name, "") for name in INDEX_VARIABLES]
        without_settings.append(SetVariable("UV_DEFAULT_INDEX", "".join(default)))
        for more in ([], without_settings):
            lock.write_bytes(old)
            scratch.ask(words, [*self.variables, *more])
            personal = [url for url in _indexes(lock.read_bytes()) - known if url not in manifests]
            if not personal:
                break
        else:
            raise Refusal(f"Your settings for uv would write the index {personal[0]} into uv.lock.")
        sources = str(self.layout.root.get(*UV, "sources", CPU_WHEEL))
        if stand_in.FOLDER in sources and stand_in.FOLDER.encode() not in lock.read_bytes():
            raise Refusal(NO_SOURCES)

    def sync(self, way: Way) -> Run:
        # The flags keep the sync from adding or removing what this environment's user has left out.
        words = [*self._uv, "sync", *self._python, "--frozen", "--inexact"]
        words += ["--no-install-workspace", "--no-default-groups"]
        words += [f"--{kind}={name}" for _, kind, name in sorted(way) if kind != "main"]
        if self.layout.member != ".":
            words.append(f"--package={self.layout.lock.members[self.layout.member]}")
        return Run((*words, "--project", self.layout.root.folder))

    def declare(self, section: Section, lines: Sequence[str], comment: str) -> Section:
        manifest = self.layout.manifests[section.member]
        manifest.append(*self.layout.key_to_write(section), items=lines, comment=comment)
        if section.name == STACK_GROUP and section not in self.layout.default_way(section.member):
            # A list takes the place of uv's default, which is "dev", and may only name what exists.
            has_list = manifest.get(*UV, "default-groups") is not None
            names = [STACK_GROUP] if has_list else ["dev", STACK_GROUP]
            manifest.add(*UV, "default-groups", items=names, comment=BY_DEFAULT)
            if not has_list and section._replace(name="dev") not in self.layout.sections():
                manifest.set("dependency-groups", "dev", value=[], comment=BY_DEFAULT)
        return section

    def resolve_apart(self, name: str, versions: str, scope: Scope) -> None:
        if self.layout.root.get(*UV, "environments") is None:
            both = [scope.here, outside(scope.here)]
            self.layout.root.set(*UV, "environments", value=both, comment=APART)

    def replace_cpu_wheel(self, path: str, scope: Scope) -> list[Write]:
        root = self.layout.root
        # A source counts only for a name that the project itself has, and a constraint is enough.
        if CPU_WHEEL not in (*self.layout.names(Section(".")), *root.array(*CONSTRAINTS)):
            root.add(*CONSTRAINTS, items=[CPU_WHEEL], comment=FOR_ALL)
        sources = root.entries(*UV, "sources", CPU_WHEEL)
        for each in sources:  # Sources may not overlap.
            if "path" not in each and outside(scope.here) not in each.get("marker", ""):
                each["marker"] = outside(scope.here, each.get("marker"))
        ours = {"path": path, "marker": scope.here}
        value = inline_array([*sources, ours]) if sources else inline(ours)
        root.set(*UV, "sources", CPU_WHEEL, value=value, comment=stand_in.COMMENT)
        return []


def _indexes(lock: bytes) -> set[str]:
    found = re.findall(r'^source = \{ registry = "(.*)"', lock.decode("utf-8", "replace"), re.M)
    return {url.rstrip("/") for url in found}
