"""Proving that a plan does no harm, by comparing what each install gets before and after it.

This knows nothing of tools or of a project's layout.
"""

from __future__ import annotations

import itertools
from typing import Iterable, Literal, Mapping, NamedTuple, Sequence

from ortboot._data.nvidia_packages import share_paths
from ortboot._data.releases import GPU_WHEEL, WHEELS
from ortboot._system.packages import allows

LIBRARIES = ("nvidia-", "tensorrt")
Purpose = Literal[
    "target",  # This is the install that is being fixed.
    "gpu",  # It may gain the GPU wheel, but only with its libraries.
    "opt-out",  # It leaves out the extra or group that has the libraries.
    "cpu",  # It asks for the CPU, or for other hardware.
    "mixed",  # It asks for two kinds of hardware at once, as --all-extras can.
    "unrelated",  # It is for another platform, Python or CUDA.
]


class Install(NamedTuple):
    """One way of installing on one platform, and the version of each real package that it gets."""

    way: str
    platform: str
    purpose: Purpose
    before: Mapping[str, str]
    after: Mapping[str, str]


def first_flaw(installs: Sequence[Install], stack: Mapping[str, str]) -> str:
    """Return the first harm that a plan would do, or "" if it does none.

    `stack` has a version specifier for each wheel that the plan is meant to bring.
    """
    for install in installs:
        flaw = _flaw_in(install, stack)
        if flaw:
            return f"On {install.platform}, {install.way} would {flaw}."

    # An install that only adds packages, as `uv run` does, puts one of these wheels over the other.
    # The next one that removes either takes the files of both.
    related = [each for each in installs if each.purpose != "unrelated"]
    unlike = {
        (each.platform, _sharing(each.before), _sharing(each.after)): each for each in related
    }
    for one, other in itertools.combinations(unlike.values(), 2):
        swaps = _swaps(one.after, other.after) - _swaps(one.before, other.before)
        if swaps and one.platform == other.platform:
            return (
                f"On {one.platform}, going from {one.way} to {other.way} would swap "
                f"{' and '.join(min(swaps))}, which share a folder."
            )
    return ""


def _flaw_in(install: Install, stack: Mapping[str, str]) -> str:
    """Return what would go wrong in one install, in words that follow "would"."""
    _, _, purpose, before, after = install
    if purpose == "unrelated":
        changed = [
            name for name in sorted({*before, *after}) if before.get(name) != after.get(name)
        ]
        return f"resolve {changed[0]} otherwise, though the fix is not for it" if changed else ""

    orts_before, orts = ({*WHEELS}.intersection(each) for each in (before, after))
    if len(orts) > 1 and not (purpose == "mixed" and orts == orts_before):
        return f"get both {' and '.join(sorted(orts))}, which share a folder"
    if orts_before and not orts:
        return "lose its ONNX Runtime"
    for pair in sorted(_clashes(after, after) - _clashes(before, before)):
        return f"get both {' and '.join(pair)}, so that a package loses a library that it needs"

    gained = {*after} - {*before}
    if purpose == "cpu" and any(name.startswith(LIBRARIES) for name in gained):
        return "gain NVIDIA's libraries, though it is not for the GPU"
    if purpose == "target" or (purpose == "gpu" and GPU_WHEEL in gained):
        for name, versions in stack.items():
            if not allows(versions, after.get(name, "")):
                return f"not get {name}{versions}"
    return ""


def _sharing(names: Iterable[str]) -> frozenset[str]:
    """Return those wheels that may share a folder with another."""
    return frozenset(n for n in names if n in WHEELS or n.startswith(LIBRARIES))


def _clashes(some: Iterable[str], others: Iterable[str]) -> set[tuple[str, ...]]:
    """Return the pairs of wheels, one from each side, that overwrite each other's files."""
    pairs = itertools.product(_sharing(some), _sharing(others))
    return {
        tuple(sorted((one, other)))
        for one, other in pairs
        if share_paths(one, other) or (one != other and one in WHEELS and other in WHEELS)
    }


def _swaps(one: Iterable[str], other: Iterable[str]) -> set[tuple[str, ...]]:
    return _clashes({*one} - {*other}, {*other} - {*one})
