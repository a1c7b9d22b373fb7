"""Putting into words the needs for which no sound copy was found."""

from __future__ import annotations

import os
from typing import Mapping, Sequence

from ortboot._data import libraries
from ortboot._errors import ErrorCode, Problem
from ortboot._libraries.candidates import Flaw
from ortboot._libraries.needs import Need
from ortboot._libraries.search import GIVEN_SOURCES, Folder
from ortboot._system import limits
from ortboot._system.host import list_folder
from ortboot._system.ort_install import OrtInstall

VERDICTS = {
    "library-missing": "no copy was found",
    "library-mismatch": "what was found is for another version",
    "library-broken": "what was found cannot be loaded",
    "process-limit": "this process is kept from it",
}
DOCTOR_LISTS_ALL = "`ortboot doctor -v` lists every folder."
NVIDIAS_FOLDERS = ("nvidia", "cuda", "cudnn", "libcudnn", "tensorrt")  # how their names start
LIBRARY_FOLDERS = ("lib", "lib64", "bin")
# What major_of() gives for libcudart.so, and for the 32-bit cudart32_110.dll.
NOT_A_VERSION = (0, 32)


def problems(
    ort: OrtInstall,
    unmet: Mapping[Need, Sequence[Flaw]],
    folders: Sequence[Folder],
    closed: Sequence[Folder],
) -> list[Problem]:
    """One for each kind of fault, naming every library that has it."""
    unmet = {need: [*_shut_out(need, closed, flaws), *flaws] for need, flaws in unmet.items()}
    required = [need for need in unmet if need.required]
    optional = [need for need in unmet if not need.required]
    other_versions = {need: _other_version(need, folders) for need in required if not unmet[need]}
    if_absent: ErrorCode = (
        "library-mismatch" if _is_another_stack(other_versions) else "library-missing"
    )

    by_code: dict[ErrorCode, list[Need]] = {}
    for need in required:
        code = unmet[need][0].code if unmet[need] else if_absent
        by_code.setdefault(code, []).append(need)

    result = []
    for code, needs in by_code.items():
        names = [name for need in needs for name in _names_to_give(need, unmet[need])]
        evidence = [f"{flaw.path} {flaw.reason}." for need in needs for flaw in unmet[need]]
        for need in needs:
            if other_versions.get(need):
                evidence.append(f"{other_versions[need]} is another version.")
        if code == "library-missing":
            sources = dict.fromkeys(["wheel", *(folder.source for folder in folders)])
            evidence.append(f"Looked in: {', '.join(sources)}.")
        evidence += [flaw.remedy for need in needs for flaw in unmet[need] if flaw.remedy]
        problem = Problem(
            code,
            f"{ort} needs {', '.join(names)}, but {VERDICTS[code]}.",
            tuple(dict.fromkeys(evidence)),
            culprits=tuple(need.family for need in needs + optional),  # one fix can bring them all
            predicted=all(unmet[need][0].waivable for need in needs if unmet[need]),
            referral=DOCTOR_LISTS_ALL if code == "library-missing" else "",
        )
        result.append(problem)
    return result


def _shut_out(need: Need, closed: Sequence[Folder], flaws: Sequence[Flaw]) -> list[Flaw]:
    """A library is not called missing while a folder that may well hold it cannot be read."""
    reason = "may not be read by this user"
    result = []
    for folder in closed:
        is_given = folder.source in GIVEN_SOURCES
        is_preferred = is_given or folder.source == "wheel"  # to whichever copy has those flaws
        if (is_given or _may_hold(folder.path, need.family)) and (is_preferred or not flaws):
            result.append(Flaw("process-limit", folder.path, reason, remedy=limits.GRANT_ACCESS))
    return result


def _may_hold(folder: str, family: str) -> bool:
    *_, parent, name = ["", "", *(part for part in folder.lower().split(os.sep) if part)]
    if name in LIBRARY_FOLDERS:
        return _may_hold(os.path.dirname(folder), family)
    if parent == "nvidia":  # one wheel's folder, or the one that CUDA 13's wheels share
        is_shared = name[len("cu") :].isdecimal()
        return is_shared or name.endswith("runtime" if family == "cudart" else family)
    return name.startswith(NVIDIAS_FOLDERS)


def _names_to_give(need: Need, flaws: Sequence[Flaw]) -> tuple[str, ...]:
    if flaws and flaws[0].absent:
        return flaws[0].absent
    return need.headline


def _is_another_stack(other_versions: Mapping[Need, str]) -> bool:
    # A stray CUDA runtime, which many programs bring along, is not a stack of another major.
    has_a_large_library = any(need.family in ("cublas", "cudnn") for need in other_versions)
    return has_a_large_library and all(other_versions.values())


def _other_version(need: Need, folders: Sequence[Folder]) -> str:
    """The path of the same library at another major, or ""."""
    stem, major = libraries.stem_of(need.front), libraries.major_of(need.front)
    for folder in folders:
        for name in list_folder(folder.path):
            if libraries.stem_of(name) != stem:
                continue
            if libraries.major_of(name) not in (major, *NOT_A_VERSION):
                return os.path.join(folder.path, name)
    return ""
