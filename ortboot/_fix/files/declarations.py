"""Fitting a stack to what a project declares, whose words stand wherever they can.

ortboot narrows a bound by adding a line of its own, as resolvers intersect the two. A project is
shared, so that line has a marker for the platform that it was planned for.
"""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from packaging.requirements import Requirement

from ortboot._advice.wheels import wheels_for
from ortboot._data import nvidia_packages
from ortboot._data.releases import CPU_WHEEL, GPU_WHEEL, WHEELS
from ortboot._fix.plan import Draft, Job, Refusal
from ortboot._system.packages import intersect, overlap

GPU_NAME = re.compile(r"gpu|cuda|cu\d\d")  # An extra or a feature for CUDA is named so.
OVERRULED = "{} rules out every stack for the target, so it is left to other platforms."
NOT_COVERED = "This leaves out Python {}, where all resolves as it did."
PYTHONS = range(8, 15)  # These are the minor versions that ortboot supports.
LEFT = re.compile(r"; (?:\((.*)\) and \()?sys_platform != [^;]*$")
OPPOSITES = {"==": "!=", ">=": "<", "<=": ">", "and": "or"}
WINDOWS_MACHINES = {"x86_64": "AMD64", "aarch64": "ARM64"}


class Scope(NamedTuple):
    """The platform and the minor versions of Python that a fix is for. 0 and "" are no limit."""

    sys_platform: str
    machine: str
    oldest_python: int = 0
    newest_python: int = 0

    @property
    def here(self) -> str:
        if not self.sys_platform:
            return ""
        marker = f"sys_platform == '{self.sys_platform}' and platform_machine == '{self.machine}'"
        for sign, minor in ((">=", self.oldest_python), ("<=", self.newest_python)):
            marker += f" and python_version {sign} '3.{minor}'" if minor else ""
        return marker

    def limit(self, requirement: str) -> str:
        return f"{requirement}; {self.here}" if self.here else requirement

    def remarks(self, pythons: Iterable[int]) -> list[str]:
        """Return a remark on those of some Pythons that are left out, if any are."""
        covered = range(self.oldest_python, (self.newest_python or 99) + 1)
        left = [f"3.{minor}" for minor in sorted({*pythons} - {*covered})]
        return [NOT_COVERED.format(", ".join(left))] if left else []

    def is_named_in(self, marker: object) -> bool:
        """Return whether a marker is for this very platform, however a tool has rewritten it."""
        text = str(marker).replace('"', "'")
        return all(clause in text for clause in self.here.split(" and ")[:2])


def outside(here: str, marker: object = None) -> str:
    """Return a marker that holds where `marker` does, except where a scope's `here` does."""
    elsewhere = " ".join(OPPOSITES.get(word, word) for word in here.split())
    text = str(marker or "").strip().replace('"', "'")
    return f"({text}) and ({elsewhere})" if text else elsewhere


def scope_of(job: Job, apart: Sequence[int] = ()) -> Scope:
    """Return the platform of a job, with the Pythons around its own up to any that are apart."""
    system, machine, own = job.target.system, job.target.processor, job.target.python[1]
    if system == "windows":
        system, machine = "win32", WINDOWS_MACHINES[machine]
    oldest = max((minor + 1 for minor in apart if minor < own), default=0)
    newest = min((minor - 1 for minor in apart if minor > own), default=0)
    return Scope(system, machine, oldest, newest)


def pythons_with_other_lines(declared: Sequence[Requirement], pythons: Iterable[int]) -> list[int]:
    """Return those Pythons for which other lines ask for ONNX Runtime than do for this one."""
    lines = [each for each in declared if each.name in WHEELS]
    return [minor for minor in pythons if any(applies(e, minor) != applies(e) for e in lines)]


def applies(requirement: Requirement, python: int = sys.version_info.minor) -> bool:
    """Return whether a requirement is for this platform, and by default for this Python."""
    values = {"extra": "", "python_version": f"3.{python}"}
    if python != sys.version_info.minor:
        values["python_full_version"] = f"3.{python}.0"
    return not requirement.marker or requirement.marker.evaluate(values)


def fitted(
    job: Job, declared: Sequence[Requirement], users: Mapping[str, Requirement]
) -> Iterator[Draft]:
    """Yield a draft for each stack, starting with those that go against the fewest declarations.

    `users` are the packages that require the CPU wheel. The GPU wheel will take its place, so it
    always has to satisfy them. It keeps to the project's own pins of that wheel if it can.
    """
    # A line that an earlier fix has left to other platforms still holds the project's pin.
    # That is not so if the installed GPU wheel has moved past it.
    have = job.installation.version_of(GPU_WHEEL).partition("+")[0]
    left = [each for each in declared if was_left(each, scope_of(job))]
    left = [each for each in left if not have or overlap(str(each.specifier), f">={have}")]
    declared = list(filter(applies, declared))
    pins = [str(each.specifier) for each in declared + left if each.name == CPU_WHEEL]
    drafts = []
    for stack in job.stacks:
        wheels = wheels_for(stack, job.installation, job.target)
        drafts.append(Draft(stack, wheels, wheels.to_install(job.installation)))
    drafts = _narrowed(drafts, [str(each.specifier) for each in users.values()], job)
    if not drafts:
        bounds = [f"{name} requires {each}" for name, each in users.items() if each.specifier]
        raise Refusal(f"{'; '.join(bounds)}. No such release runs on {job.target}.")

    agreeable = [draft for draft in drafts if not any(rules_out(each, draft) for each in declared)]
    drafts = agreeable or drafts
    pinned = _narrowed(drafts, pins, job)
    for draft in (*pinned, *(each for each in drafts if each not in pinned)):
        overruled = [each for each in declared if rules_out(each, draft)]
        if any(each.url for each in overruled):
            raise by_hand(draft, job, f"{overruled[0].name} comes from a URL. In its place")
        remarks = [OVERRULED.format(each) for each in overruled]
        if draft not in pinned:
            remarks.append(f"The GPU build cannot keep to {CPU_WHEEL}{intersect(*pins)}.")
        yield draft._replace(remarks=tuple(remarks))


def rules_out(requirement: Requirement, draft: Draft) -> bool:
    """Return whether a declaration and a draft cannot both be installed."""
    needed, name = draft.wheels.needed, requirement.name
    if name not in needed:
        return any(nvidia_packages.share_paths(name, each) for each in needed)
    if requirement.url and draft.stack.releases:
        return True
    return not overlap(needed[name], str(requirement.specifier))


def left_to_others(text: str, requirement: Requirement, scope: Scope) -> str:
    """Return the text of a requirement, changed so that it holds only outside a scope."""
    separator = " ;" if requirement.url else ";"  # A URL may have a semicolon of its own.
    declared, _, marker = text.partition(separator)
    return f"{declared.rstrip()}{separator} {outside(scope.here, marker)}"


def restored(text: str) -> str:
    """Return the text of a requirement as it was before `left_to_others`."""
    return LEFT.sub(lambda match: f"; {match[1]}" if match[1] else "", text).rstrip()


def requirements_of(draft: Draft, job: Job) -> list[str]:
    """Return what declares a draft. A wheel that a package pins may move with that package."""
    pins = {name: pin.versions for name, pin in job.installation.pins.items()}
    needed = draft.wheels.needed
    return [name if pins.get(name) == needed[name] else name + needed[name] for name in needed]


def shortened(requirements: Sequence[str], draft: Draft) -> Sequence[str]:
    """Return requirements in which the GPU wheel's own extras bring the usual libraries."""
    wheels = [nvidia_packages.wheel(family, draft.stack.cuda) for family in nvidia_packages.STACK]
    usual = {text for wheel in wheels if wheel for text in (wheel.name, str(wheel))}
    rest = [each for each in requirements if each not in usual]
    if len(requirements) - len(rest) < 3:
        return requirements
    return [each.replace(GPU_WHEEL, f"{GPU_WHEEL}[cuda,cudnn]") for each in rest]


def is_replaced(ours: Requirement, draft: Draft) -> bool:
    """Return whether the lines of a draft replace a line of an earlier fix."""
    is_outdated = bool(draft.stack.releases) and not ours.name.startswith("tensorrt")
    return is_outdated or ours.name in draft.wheels.needed or rules_out(ours, draft)


def by_hand(draft: Draft, job: Job, where: str) -> Refusal:
    """Return the refusal to edit a project, with the lines that its authors can add."""
    # Lines with `==12.*` and no comment would be taken for those of format 1, and be replaced.
    required = [re.sub(r"==(\d+)\.\*$", r"~=\1.0", each) for each in requirements_of(draft, job)]
    lines = [f"  {scope_of(job).limit(each)}" for each in required]
    last = f"Then keep {CPU_WHEEL} out of the same install, as the two wheels share a folder."
    return Refusal("\n".join([f"{where}, declare these:", *lines, last]))


def was_left(requirement: Requirement, scope: Scope) -> bool:
    """Return whether an earlier fix has left a line to the other platforms."""
    return outside(scope.here) in str(requirement.marker).replace('"', "'")


def _narrowed(drafts: Sequence[Draft], specifiers: Sequence[str], job: Job) -> list[Draft]:
    """Return those drafts whose GPU wheel can satisfy some specifiers, held to them."""
    result = []
    for draft in drafts:
        needed = draft.wheels.needed
        if GPU_WHEEL not in needed:
            result.append(draft)
        elif overlap(needed[GPU_WHEEL], *specifiers):
            narrower = intersect(needed[GPU_WHEEL], *specifiers)
            wheels = replace(draft.wheels, needed={**needed, GPU_WHEEL: narrower})
            result.append(Draft(draft.stack, wheels, wheels.to_install(job.installation)))
    return result
