"""The records that the parts of a fix hand to each other."""

from __future__ import annotations

from typing import Iterable, Mapping, NamedTuple, Union

from packaging.utils import canonicalize_name

from ortboot._advice.installation import Installation
from ortboot._advice.stacks import Stack
from ortboot._advice.wheels import Wheels
from ortboot._errors import Run, SetVariable
from ortboot._gpu.target import Machine, Target

MARK = "# ortboot:"


class Options(NamedTuple):
    """What the user has asked for with flags."""

    machines: tuple[Machine, ...] = ()
    tensorrt: bool = False
    upgrade: bool = False
    extra: str = ""
    group: str = ""
    requirement_files: tuple[str, ...] = ()


class Job(NamedTuple):
    """An installation, and the stacks that would make it suit a target, best first."""

    target: Target
    installation: Installation
    stacks: tuple[Stack, ...]
    options: Options = Options()

    def installed(self, name: str) -> str:
        """Return the version of a conda package, a wheel or a stand-in, or "" if it is absent."""
        package = self.installation.packages.get(canonicalize_name(name))
        return self.installation.conda_packages.get(name) or (package.version if package else "")

    def changes(self, new: Mapping[str, str], removed: Iterable[str]) -> tuple[Change, ...]:
        """Return the changes of installing some versions, and of removing some packages."""
        names = sorted({*new, *removed})
        return tuple(Change(name, self.installed(name), new.get(name, "")) for name in names)


class Write(NamedTuple):
    """A step that writes a file. If it has a `purpose`, that is shown in place of a diff."""

    path: str
    content: bytes | None  # This is None if the file is to be removed.
    before: bytes | None = None  # This is None for a new file.
    purpose: str = ""


Step = Union[Run, SetVariable, Write]


class Draft(NamedTuple):
    """One way to do a job, which no resolver has seen yet."""

    stack: Stack
    wheels: Wheels
    requirements: tuple[str, ...]  # These are to be installed.
    writes: tuple[Write, ...] = ()
    remarks: tuple[str, ...] = ()
    needs_edits: bool = False  # If so, only resolving it shows which ones.

    @property
    def is_done(self) -> bool:
        return not (self.requirements or self.writes or self.needs_edits)

    @property
    def comment(self) -> str:
        """The comment that marks a line as ortboot's, and gives its reason."""
        return f"{MARK} CUDA {self.stack.cuda} suits the GPU" if self.stack.cuda else f"{MARK} CPU"

    def with_remarks(self, remarks: Iterable[str]) -> Draft:
        return self._replace(remarks=(*self.remarks, *remarks))

    def with_writes(self, writes: Iterable[Write]) -> Draft:
        return self._replace(writes=(*self.writes, *writes))


class Change(NamedTuple):
    """A package whose files will change. A version is empty if the package is absent."""

    name: str
    old: str
    new: str


class Plan(NamedTuple):
    """The whole change. With no steps and no obstacle, there is nothing to do."""

    steps: tuple[Step, ...] = ()
    changes: tuple[Change, ...] = ()
    requirements: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    obstacle: str = ""  # This says why there can be no plan.


class Refusal(Exception):
    """ortboot will change nothing. The message says why, and what the user can do."""


class Unresolved(Exception):
    """An installer cannot resolve one draft. The message is the installer's own."""


class Unproved(Unresolved):
    """One draft cannot be shown to do no harm. The message says which harm."""
