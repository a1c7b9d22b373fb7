"""Parsing the names of GPUs and the versions of drivers, as people and the kernel write them."""

from __future__ import annotations

import difflib
import re
from typing import Mapping

from ortboot._data import gpus
from ortboot._gpu.target import DriverInfo
from ortboot._system.host import version_numbers

MAX_NAME_LENGTH = 100
CAPABILITY = re.compile(r"(?:sm|compute)?[_-]?(?P<major>\d{1,2})[.,]?(?P<minor>\d)[af]?", re.ASCII)
DRIVER_RELEASE = re.compile(r"[rv]?(?P<version>(?P<branch>\d{3})(?:\.\d{1,3}){0,2})", re.ASCII)


def parse_arch(text: str) -> int | None:
    """Return the compute capability that a text stands for, or None if it is not known.

    "8.6", "sm_86" and "NVIDIA GeForce RTX 3080 Ti" all give 86.
    """
    if len(text) > MAX_NAME_LENGTH:
        return None
    known = _arch_by_spelling()
    arch, rest = _match_longest_name(_split_words(text), known)
    if not arch:
        return _parse_capability(text)
    # The words after a name give the model's size or its socket. They must not name a second GPU.
    has_another = any(_match_longest_name(rest[start:], known)[0] for start in range(len(rest)))
    return None if has_another else arch


def similar_names(text: str) -> list[str]:
    """Return the known GPU names that are closest to a misspelt one."""
    names = {"".join(_split_words(name)): name for name, _ in _known_names()}
    typed = "".join(_split_words(text[:MAX_NAME_LENGTH]))
    return [names[key] for key in difflib.get_close_matches(typed, names, n=5, cutoff=0.3)]


def parse_driver(text: str) -> DriverInfo | None:
    """Return the driver for a version such as "535" or "535.104.05", or None for other text."""
    release = DRIVER_RELEASE.fullmatch(text.strip().lower())
    if not release:
        return None
    cuda = _newest_cuda(int(release["branch"]), gpus.CUDA_OF_DRIVER)
    return DriverInfo(cuda, release=release["version"]) if cuda else None


def parse_jetson_release(text: str) -> DriverInfo | None:
    """Return the driver that goes with the content of /etc/nv_tegra_release, or None if unknown."""
    release = version_numbers(text)
    cuda = _newest_cuda(release[0], gpus.CUDA_OF_JETSON_LINUX) if release else None
    return DriverInfo(cuda) if cuda else None


def _parse_capability(text: str) -> int | None:
    """Return 86 for a compute capability such as "8.6", "86" or "sm_86", or None for other text."""
    text = text.strip().lower()
    match = CAPABILITY.fullmatch(text)
    if not match:
        return None
    arch = int(match["major"] + match["minor"])
    if arch in gpus.NAMES:
        return arch
    # A capability that is not in the table is accepted only if it is spelt as one. A bare number
    # such as 535 is more likely a driver's version in the wrong place.
    return arch if not text.isdecimal() and arch >= min(gpus.NAMES) else None


def _newest_cuda(number: int, table: Mapping[int, tuple[int, int]]) -> tuple[int, int] | None:
    """Return the newest CUDA in a table whose first driver release is not above `number`."""
    return max((cuda for first, cuda in table.items() if first <= number), default=None)


def _match_longest_name(words: list[str], known: Mapping[str, int]) -> tuple[int | None, list[str]]:
    """Match a known name at the start of some words. Return its arch or None, and the rest."""
    for length in range(len(words), 0, -1):
        key = "".join(words[:length])
        if key in known:
            return known[key], words[length:]
    return None, words


def _known_names() -> list[tuple[str, int]]:
    """Return each GPU name in the table, with its compute capability."""
    return [(name, arch) for arch, names in gpus.NAMES.items() for name in names.split(", ")]


def _arch_by_spelling() -> dict[str, int]:
    """Return the compute capability for each accepted spelling, such as "rtx4090" and "4090"."""
    known = {}
    for name, arch in _known_names():
        words = _split_words(name)
        known["".join(words)] = arch
        if words[0] in gpus.SERIES:
            known.setdefault("".join(words[1:]), arch)
    return known


def _split_words(name: str) -> list[str]:
    """Split a name into lower-case words and numbers, and drop the brand.

    "RTX4090Ti" and "NVIDIA rtx-4090 ti" both give ["rtx", "4090", "ti"].
    """
    words = re.findall(r"[a-z]+|[0-9]+", name.lower())
    return [word for word in words if word not in gpus.BRANDS]
