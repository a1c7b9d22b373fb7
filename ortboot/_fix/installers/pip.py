"""pip and `uv pip`, which keep no lock. What is to last is in requirement files, if anywhere."""

from __future__ import annotations

import json
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from ortboot._advice.installation import Installation
from ortboot._advice.wheels import objections
from ortboot._data.libraries import SIDE_FOLDER
from ortboot._data.releases import CPU_WHEEL, GPU_WHEEL, RIVALS
from ortboot._errors import Run, SetVariable
from ortboot._fix import scratch, undo
from ortboot._fix.files import declarations, requirements_txt, stand_in
from ortboot._fix.files.requirements_txt import RequirementFile
from ortboot._fix.plan import Draft, Job, Plan, Step, Unresolved, Write
from ortboot._system.packages import allows, dependents_of

PIP_WITH_REPORT = ">=22.2"


def drafts(job: Job) -> Iterator[Draft]:
    """Yield each stack, with the edits and stand-ins that keep the next install from undoing it."""
    installation, files = job.installation, requirements_txt.read_all(job)
    declared = [requirement for file in files for requirement in file.requirements()]
    dependents = dependents_of(CPU_WHEEL, installation.packages, declared)
    for draft in declarations.fitted(job, declared, dependents):
        if installation.other_tool and draft.requirements:
            raise declarations.by_hand(draft, job, f"This is {installation.other_tool}. With it")
        if GPU_WHEEL in draft.wheels.needed and not installation.other_tool:
            draft, staying = requirements_txt.with_edits(draft, job, files, bool(dependents))
            draft = draft.with_writes(_stand_ins(draft, installation, staying))
        yield draft


def resolve(draft: Draft, job: Job) -> Plan:
    """Resolve a draft beside all that is installed, and plan to install exactly the result."""
    installation, files = job.installation, requirements_txt.read_all(job)
    options = (each for file in files for each in file.options(requirements_txt.SOURCES))
    sources = "".join(f"{name} {value and shlex.quote(value)}\n" for name, value in options)
    try:
        new = _dry_run(draft, job, sources, _constraints(draft, installation, files))
    except Unresolved as error:  # The installer knows of these only as nameless constraints.
        found = objections(draft.stack, draft.wheels, installation)
        named = [f"{user} requires {each}." for user, each in found if each.name in str(error)]
        raise Unresolved("\n".join([str(error), *named])) from None
    new = {**{name: installation.version_of(name) for name in draft.wheels.reinstall}, **new}
    pins = [f"{name}=={version}" for name, version in new.items()]
    stand_ins = [write.path for write in draft.writes if write.purpose]
    to_uninstall = draft.wheels.to_uninstall(installation)
    for name, release, *_ in map(parse_wheel_filename, map(os.path.basename, stand_ins)):
        new[name] = str(release)
        if name in installation.packages and name not in to_uninstall:
            to_uninstall.append(name)

    steps: list[Step] = [*draft.writes]
    install, work = installation.pip("install"), undo.folder_of(installation)
    index: tuple[str, ...] = ()
    if sources and (draft.requirements or pins):
        index = ("-r", os.path.join(work, "index.txt"))  # A command would show its password.
        steps.append(Write(index[1], sources.encode(), purpose="which names the project's index"))
    source = index
    if to_uninstall and pins:  # The download comes first, so that the gap is brief.
        downloads = os.path.join(work, "wheels")
        fetch = (*install, "--target", downloads)  # This fills uv's cache.
        if installation.installer.kind == "pip":
            fetch = (*installation.installer.command, "wheel", "--wheel-dir", downloads)
            source = ("--no-index", "--find-links", downloads)
        steps.append(Run((*fetch, "--no-deps", *index, *pins)))
    if to_uninstall:
        steps.append(Run((*installation.pip("uninstall"), *to_uninstall)))
    if pins or stand_ins:
        steps.append(Run((*install, "--no-deps", *source, *pins, *stand_ins)))
    steps += draft.wheels.install_aside(installation, *index)
    return Plan(tuple(steps), job.changes(new, to_uninstall))


def _stand_ins(draft: Draft, installation: Installation, lines: list[Requirement]) -> list[Write]:
    """Return a stand-in for each rival that is asked for, and for a CPU wheel that goes."""
    folder, writes = os.path.join(installation.home, SIDE_FOLDER), []
    # Through this, upgrading some other package keeps the GPU wheel within its range.
    requires = GPU_WHEEL + draft.wheels.needed[GPU_WHEEL]
    for name in RIVALS:
        wanted = [*dependents_of(name, installation.packages, lines).values()]
        wanted += [each for each in lines if each.name == name]
        have, specifiers = installation.packages.get(name), [str(e.specifier) for e in wanted]
        # A stand-in of format 1 requires nothing.
        is_ours = have and have.is_stand_in and have.requires and not draft.requirements
        if have and is_ours and allows(",".join(specifiers), have.version):
            continue
        if wanted or (have and name == CPU_WHEEL):
            writes.append(
                stand_in.write(folder, name, stand_in.version_for(specifiers), [requires])
            )
    return writes


def _constraints(draft: Draft, installation: Installation, files: list[RequirementFile]) -> str:
    """Return what the files and the installed packages require, unless it is violated already."""
    changing = {*draft.wheels.needed, *draft.wheels.remove}
    required = [each for file in files for each in file.requirements()]
    required = [each for each in required if not declarations.rules_out(each, draft)]
    for name, package in installation.packages.items():
        if name not in changing and not package.is_stand_in:
            required += package.requirements()
    lines = []
    for each in filter(declarations.applies, required):
        have = "" if each.name in changing else installation.version_of(each.name)
        if each.name not in RIVALS and (not have or allows(str(each.specifier), have)):
            lines.append(f"{each.name}{each.specifier}")
    return "\n".join(sorted(set(lines)))


def _dry_run(draft: Draft, job: Job, sources: str, constraints: str) -> dict[str, str]:
    """Return the version of each package that the installer would install."""
    installation, needed, upgrade = job.installation, draft.wheels.needed, job.options.upgrade
    if not needed or not (draft.requirements or upgrade):
        return {}
    with tempfile.TemporaryDirectory(prefix="ortboot-") as folder:
        index, limits, report = (Path(folder, name) for name in ("index", "limits", "report"))
        index.write_text(sources, "utf-8")
        limits.write_text(constraints, "utf-8")
        install = (*installation.pip("install"), "-r", str(index))
        words = [*install, "--dry-run", "-c", str(limits), *draft.wheels.specifiers]
        if installation.installer.kind != "pip":
            upgrades = [f"--upgrade-package={name}" for name in needed if upgrade]
            listing = scratch.ask([*words, *upgrades]).stderr
            return dict(re.findall(r"^ \+ ([\w.-]+)==(\S+)", listing, re.MULTILINE))

        variables = []
        if not allows(PIP_WITH_REPORT, installation.version_of("pip")):
            scratch.ask([*install, "--target", folder, f"pip{PIP_WITH_REPORT}"])
            variables.append(SetVariable("PYTHONPATH", folder))
        scratch.ask([*words, "--report", str(report), *["--upgrade"] * upgrade], variables)
        found = (each["metadata"] for each in json.loads(report.read_bytes())["install"])
        return {canonicalize_name(each["name"]): each["version"] for each in found}
