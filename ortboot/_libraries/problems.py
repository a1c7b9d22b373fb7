"""Explaining why no usable copy of a required library was found."""

from __future__ import annotations

import os
from typing import Mapping, NamedTuple, Sequence

from ortboot._data import libraries
from ortboot._errors import ErrorCode, Problem
from ortboot._libraries.candidates import Flaw
from ortboot._libraries.plan import Need
from ortboot._libraries.search import Folder
from ortboot._system.host import list_folder
from ortboot._system.ort_install import OrtInstall

# Each of these ends the sentence "ONNX Runtime needs ..., but".
SUMMARY_ENDINGS: Mapping[ErrorCode, str] = {
    "library-missing": "no copy was found",
    "library-mismatch": "what was found is for another version",
    "library-broken": "what was found cannot be loaded",
    "process-limit": "this process is kept from it",
}
DOCTOR_REFERRAL = "`ortboot doctor -v` lists every folder."
# `major_of` returns these for libcudart.so and for the 32-bit cudart32_110.dll.
FALSE_MAJORS = (0, 32)


class _UnmetNeed(NamedTuple):
    """A required family, with what the search found in place of a usable copy."""

    need: Need
    flaws: Sequence[Flaw]
    # If there was no copy at all, this may be the path of the same library at another major.
    other_version: str


def explain_unmet_needs(
    ort: OrtInstall, flaws_by_need: Mapping[Need, Sequence[Flaw]], searched: Sequence[Folder]
) -> list[Problem]:
    """Return one problem for each error code, which names every library with that fault.

    Args:
        ort: The ONNX Runtime that needs the libraries.
        flaws_by_need: For each need that was not met, the flaw of each copy that was found.
        searched: The folders that the search looked in.
    """
    unmet = []
    for need, flaws in flaws_by_need.items():
        if need.required:
            other_version = "" if flaws else _find_other_version(need, searched)
            unmet.append(_UnmetNeed(need, flaws, other_version))

    absent = [each for each in unmet if not each.flaws]
    code_if_absent: ErrorCode = "library-mismatch" if _is_other_cuda(absent) else "library-missing"
    by_code: dict[ErrorCode, list[_UnmetNeed]] = {}
    for each in unmet:
        code = each.flaws[0].code if each.flaws else code_if_absent
        by_code.setdefault(code, []).append(each)

    # Optional families are listed as culprits too, so that one fix can install them all.
    optional = [need.family for need in flaws_by_need if not need.required]
    return [_problem(ort, code, group, optional, searched) for code, group in by_code.items()]


def _problem(
    ort: OrtInstall,
    code: ErrorCode,
    unmet: Sequence[_UnmetNeed],
    optional_families: Sequence[str],
    searched: Sequence[Folder],
) -> Problem:
    """Return the problem for all the needs that have failed with the same code."""
    names = [name for each in unmet for name in _names_to_report(each)]
    flaws = [flaw for each in unmet for flaw in each.flaws]

    evidence = [f"{flaw.path} {flaw.reason}." for flaw in flaws]
    for each in unmet:
        if each.other_version:
            evidence.append(f"{each.other_version} is another version.")
    if code == "library-missing":
        sources = dict.fromkeys(["wheel", *(folder.source for folder in searched)])
        evidence.append(f"Looked in: {', '.join(sources)}.")
    evidence += [flaw.remedy for flaw in flaws if flaw.remedy]

    return Problem(
        code,
        f"{ort} needs {', '.join(names)}, but {SUMMARY_ENDINGS[code]}.",
        tuple(dict.fromkeys(evidence)),
        culprits=(*(each.need.family for each in unmet), *optional_families),
        predicted=all(each.flaws[0].waivable for each in unmet if each.flaws),
        referral=DOCTOR_REFERRAL if code == "library-missing" else "",
    )


def _names_to_report(unmet: _UnmetNeed) -> tuple[str, ...]:
    """Return the file names by which the summary refers to a need."""
    if unmet.flaws and unmet.flaws[0].missing:
        return unmet.flaws[0].missing
    if unmet.need.family == "cudnn":
        return (unmet.need.main_name,)  # Its many parts would crowd out the other libraries.
    return unmet.need.names


def _is_other_cuda(absent: Sequence[_UnmetNeed]) -> bool:
    """Return whether the libraries that are absent are all installed for another CUDA major."""
    # Many programs bring a CUDA runtime along, so that alone does not show an installation.
    has_a_large_library = any(each.need.family in ("cublas", "cudnn") for each in absent)
    return has_a_large_library and all(each.other_version for each in absent)


def _find_other_version(need: Need, folders: Sequence[Folder]) -> str:
    """Return the path of the needed library at another major version, or "" if there is none."""
    stem, major = libraries.stem_of(need.main_name), libraries.major_of(need.main_name)
    for folder in folders:
        for name in list_folder(folder.path):
            if libraries.stem_of(name) != stem:
                continue
            if libraries.major_of(name) not in (major, *FALSE_MAJORS):
                return os.path.join(folder.path, name)
    return ""
