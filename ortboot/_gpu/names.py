"""From a GPU's name and a driver's version, as people and the kernel write them, to facts."""

from __future__ import annotations

import difflib
import re
from typing import Mapping

from ortboot._data import gpus
from ortboot._gpu.target import DriverInfo

MAX_NAME_LENGTH = 100
CAPABILITY = re.compile(r"(?:sm|compute)?[_-]?(\d{1,2})[.,]?(\d)[af]?", re.ASCII)
DRIVER_RELEASE = re.compile(r"[rv]?((\d{3})(?:\.\d{1,3}){0,2})", re.ASCII)


def parse_arch(text: str) -> int | None:
    """86 for "8.6", "sm_86" or "NVIDIA GeForce RTX 3080 Ti"; None for what is not known."""
    if len(text) > MAX_NAME_LENGTH:
        return None
    words, known = _words(text), _arch_by_key()
    arch, rest = _leading_name(words, known)
    if arch:  # What follows is the model's size or its socket, and must not be a second GPU.
        has_another = any(_leading_name(rest[start:], known)[0] for start in range(len(rest)))
        return None if has_another else arch
    number = CAPABILITY.fullmatch(text.strip().lower())
    if not number:
        return None
    arch = int(number[1] + number[2])
    # A later one is let through if it is spelt out, whereas 535 may be a driver in the wrong place.
    is_spelt_out = not text.strip().isdecimal()
    return arch if arch in gpus.NAMES or (is_spelt_out and arch >= min(gpus.NAMES)) else None


def similar_names(text: str) -> list[str]:
    names = {"".join(_words(name)): name for name, _ in _names()}
    typed = "".join(_words(text[:MAX_NAME_LENGTH]))
    return [names[key] for key in difflib.get_close_matches(typed, names, n=5, cutoff=0.3)]


def parse_driver(text: str) -> DriverInfo | None:
    """For "535" or "535.104.05"; None for anything else."""
    release = DRIVER_RELEASE.fullmatch(text.strip().lower())
    cuda = newest_cuda(int(release[2]), gpus.CUDA_OF_DRIVER) if release else None
    return DriverInfo(cuda, release=release[1]) if release and cuda else None


def newest_cuda(number: int, table: Mapping[int, tuple[int, int]]) -> tuple[int, int] | None:
    return max((cuda for first, cuda in table.items() if first <= number), default=None)


def _leading_name(words: list[str], known: Mapping[str, int]) -> tuple[int | None, list[str]]:
    """The GPU of the longest start that is a name, and the other words."""
    for length in range(len(words), 0, -1):
        key = "".join(words[:length])
        if key in known:
            return known[key], words[length:]
    return None, words


def _names() -> list[tuple[str, int]]:
    return [(name, arch) for arch, names in gpus.NAMES.items() for name in names.split(", ")]


def _arch_by_key() -> dict[str, int]:
    known = {}
    for name, arch in _names():
        series, *rest = words = _words(name)
        known["".join(words)] = arch
        if series in gpus.SERIES:
            known.setdefault("".join(rest), arch)
    return known


def _words(name: str) -> list[str]:
    """Split so that "RTX4090Ti" and "rtx-4090 ti" come out the same."""
    words = re.findall(r"[a-z]+|[0-9]+", name.lower())
    return [word for word in words if word not in gpus.BRANDS]
