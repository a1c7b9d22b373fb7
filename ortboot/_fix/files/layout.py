"""Finding where a uv or Poetry project wants the GPU build, and what each install is for."""

from __future__ import annotations

import re
from typing import Mapping

from packaging.utils import canonicalize_name

from ortboot._data.releases import CPU_WHEEL, GPU_WHEEL, RIVALS, WHEELS
from ortboot._fix.files import earlier
from ortboot._fix.files.declarations import GPU_NAME
from ortboot._fix.files.lock import Section, Way
from ortboot._fix.files.manifest import CONSTRAINTS, OVERRIDES, Declaration
from ortboot._fix.files.workspace import STACK_GROUP, Workspace
from ortboot._fix.plan import Job
from ortboot._fix.proof import Purpose

CUDA_IN_A_NAME = re.compile(r"cu(?:da)?-?(1\d)")  # Examples are cu128 and cuda-12.


class Layout(Workspace):
    """A workspace as its authors wrote it, with any earlier fix taken out.

    Attributes:
        choices: The extras and groups that may be the one for the GPU. With none, the GPU build is
            for every install that has an ONNX Runtime.
        member: The member that this environment has its ONNX Runtime from.
        in_use: The sections that this environment came from, and the first of the choices.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        has_cuda = bool(job.stacks[0].cuda)  # A machine with no GPU leaves a fix as it is.
        self.earlier = earlier.take_out(self, job) if has_cuda else earlier.EarlierFix()
        optional = [each for each in self.sections() if has_cuda and each.kind != "main"]
        self._for_cuda = {*filter(self._is_for_cuda, optional)}
        self._for_others = {*filter(self._is_for_other_hardware, optional)}
        members = filter(self._has_installed_ort, (self.nearest_member(), *self.manifests))
        self.member = max(members, key=self._can_take_a_line_beside_the_gpu_wheel, default=".")
        self.choices = self._choices(job, optional)
        if self.choices:
            self.member = self.choices[0].member

        self.in_use = frozenset({Section(self.member), *self.choices[:1]})
        alternatives = self._for_others | (self._for_cuda if self.choices else set())
        for section in filter(self.is_installed, self.sections(self.member)):
            wider = self.in_use | {section}
            if section not in alternatives and self.lock.packages(wider, self.here):
                self.in_use = wider

    def binding_lines(self) -> list[tuple[Declaration, bool]]:
        """Return each line that binds this environment, and whether it is published."""
        sections = sorted({*self.in_use, *map(Section, self.manifests)})
        lines = [(each, self.is_published(s)) for s in sections for each in self.declarations(s)]
        limits = self.root.declarations(*CONSTRAINTS) + self.root.declarations(*OVERRIDES)
        return lines + [(each, False) for each in limits if self.tool == "uv"]

    def purpose_of(self, way: Way, place: Section | None, cuda: int) -> Purpose:
        """Return what a way is for, if a stack goes into `place`, or into every way if None."""
        majors = {each: CUDA_IN_A_NAME.findall(each.name) for each in way if cuda}
        for_other_cuda = {each for each in majors if majors[each] not in ([], [str(cuda)])}
        if for_other_cuda:
            return "mixed" if place in way - for_other_cuda else "unrelated"
        if way & self._for_others - {place}:
            return "mixed" if place in way or way & self._for_cuda else "cpu"
        if not place or all(each.member != place.member for each in way):
            return "gpu"
        # Poetry has the lines for an extra in another section.
        holder = self.unpublished_main(".") if self.tool == "poetry" else place
        return "gpu" if way >= {place, holder if place.kind == "extra" else place} else "opt-out"

    def cpu_wheel_in_the_way(
        self, installs: Mapping[Way, Mapping[str, str]], place: Section | None, cuda: int
    ) -> str:
        """Return the version of the CPU wheel if it would meet the GPU wheel, and else ""."""
        for way, got in installs.items():
            if GPU_WHEEL in got:
                would_meet = self.purpose_of(way, place, cuda) != "mixed"
            else:  # A bare `uv run` adds the default way to whatever is installed.
                would_meet = place is None or place in way or way == self.default_way(self.member)
            if cuda and would_meet and CPU_WHEEL in got:
                return got[CPU_WHEEL]
        return ""

    def _choices(self, job: Job, optional: list[Section]) -> list[Section]:
        """Return the section that a flag names or an earlier fix took, or else the likeliest."""
        if job.options.extra or job.options.group:
            name = canonicalize_name(job.options.extra or job.options.group)
            return [Section(self.nearest_member(), "extra" if job.options.extra else "group", name)]
        if self.earlier.exists:
            return [self.earlier.section] if self.earlier.section else []
        if self.brings(Section(self.member), GPU_WHEEL):
            return []
        possible = [each for each in optional if each not in self._for_others]
        found = [each for each in possible if self.brings(each, GPU_WHEEL)]
        found = found or [s for s in possible if s in self._for_cuda and self.is_installed(s)]
        for is_likelier in (self.is_installed, self._is_for_cuda):
            found = list(filter(is_likelier, found)) or found
        return found

    def _has_installed_ort(self, member: str) -> bool:
        return any(self.is_installed(s) and self.brings(s, *WHEELS) for s in self.sections(member))

    def _can_take_a_line_beside_the_gpu_wheel(self, member: str) -> bool:
        return GPU_WHEEL in self.names(Section(member)) and not self.is_published(Section(member))

    def _is_for_cuda(self, section: Section) -> bool:
        has_gpu_wheel = GPU_WHEEL in self.names(section) and section.name != STACK_GROUP
        return has_gpu_wheel or bool(GPU_NAME.search(section.name))

    def _is_for_other_hardware(self, section: Section) -> bool:
        return "cpu" in section.name or bool(self.names(section) & {*RIVALS[1:]})
