"""Parsing the names of GPUs and the versions of drivers, as people and the kernel write them."""

from __future__ import annotations

import difflib
import functools
import re
from typing import Mapping

from ortboot._data import gpus
from ortboot._gpu.target import Driver, Gpu
from ortboot._system.host import version_numbers

MAX_NAME_LENGTH = 100
CAPABILITY = re.compile(r"(?:sm|compute)?[_-]?(?P<major>\d{1,2})[.,]?(?P<minor>\d)[af]?", re.ASCII)
# This is the number of GPUs in "8xH100", "2 x 4090" and "4 A100".
LEADING_COUNT = r"^\d\d?( ?x ?| (?=[a-z]))"
# Only these may follow a name such as "RTX 4000", which is also short for later generations.
QUADRO_DETAILS = (
    r"( ?({memory} ?gb?|gddr6|turing|7\.5|pcie|passive|x ?\d"
    r"|mobile|laptop|gpu|with|max ?q|design|refresh))*"
)

MAX_DRIVER_LENGTH = 200
DRIVER_VERSION = r"(?P<version>(?P<branch>\d{3})(\.\d{1,3}){0,2})"
LABELLED_DRIVER = rf"(driver|kmd)[ _]version\s*:?\s*{DRIVER_VERSION}(?![\d.,])"
BARE_DRIVER = (
    rf"((nvidia|smi|cuda|drivers?|version)[\s:-]+)*[rv]?{DRIVER_VERSION}"
    r"(\.xx?|-(open|server)|-\d(ubuntu[\d.]+)?)*"
)


def read_gpu(text: str) -> Gpu:
    """Return the GPU that a user has named, or raise a ValueError that says what would do."""
    arch = parse_arch(text)
    if arch:
        return Gpu(0, text.strip(), arch)
    similar = similar_names(text)
    hint = f" The nearest are {', '.join(similar)}." if similar else ""
    raise ValueError(
        f"{text[:MAX_NAME_LENGTH]!r} is not a GPU that ortboot knows.{hint} "
        "Give one name, or a compute capability such as 8.6, for each GPU."
    )


def read_driver(text: str) -> Driver:
    """Return the driver that a user has named, or raise a ValueError that says what would do."""
    driver = parse_driver(text)
    if driver:
        return driver
    raise ValueError(
        f"{text[:MAX_NAME_LENGTH]!r} is not a driver's version, such as 535 or 535.104.05. "
        "nvidia-smi shows it as Driver Version or KMD Version."
    )


def parse_arch(text: str) -> int | None:
    """Return the compute capability that a text stands for, or None if it is not known.

    "8.6", "sm_86" and "NVIDIA GeForce RTX 3080 Ti" all give 86. A name is a known model, followed
    only by details that cannot make it another GPU.
    """
    if len(text) > MAX_NAME_LENGTH:
        return None
    return _parse_capability(text) or _parse_name(text)


def similar_names(text: str) -> list[str]:
    """Return the known GPU names that are closest to a misspelt one."""
    names = {_spelling(name): name for name, _ in _known_names()}
    typed = _spelling(text[:MAX_NAME_LENGTH])
    return [names[key] for key in difflib.get_close_matches(typed, names, n=5, cutoff=0.3)]


def parse_driver(text: str) -> Driver | None:
    """Return the driver that a text names, or None if it names none.

    The text is a version such as "535.104.05" or "R535", a package such as "nvidia-driver-535", or
    a piece of nvidia-smi's first line, such as "KMD Version: 610.43.03".
    """
    text = text.lower()
    if len(text) > MAX_DRIVER_LENGTH:
        return None
    labelled = re.search(LABELLED_DRIVER, text, re.ASCII)
    match = labelled or re.fullmatch(BARE_DRIVER, text.strip(), re.ASCII)
    if not match:
        return None
    cuda = _newest_cuda(int(match["branch"]), gpus.CUDA_OF_DRIVER)
    return Driver(cuda, release=match["version"]) if cuda else None


def parse_jetson_release(text: str) -> Driver | None:
    """Return the driver that goes with the content of /etc/nv_tegra_release, or None if unknown."""
    release = version_numbers(text)
    cuda = _newest_cuda(release[0], gpus.CUDA_OF_JETSON_LINUX) if release else None
    return Driver(cuda) if cuda else None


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


def _parse_name(text: str) -> int | None:
    """Return the compute capability of the GPU that a text names, or None if that is in doubt."""
    if re.search(gpus.MISLEADING_NAMES, _separate_words(text)):
        return None
    name = re.sub(LEADING_COUNT, "", _drop_brands(text))
    # The longest model wins, so that "RTX 4000 Ada" is not taken for "RTX 4000".
    for word in reversed(list(re.finditer(r"[a-z]+|\d+", name))):
        model, rest = _spelling(name[: word.end()]), name[word.end() :]
        arch = _arch_of_model(model)
        if not arch:
            continue
        memory = gpus.QUADRO_RTX_MEMORY.get(model.replace("rtx", ""))
        if memory and "grid" not in text.lower():
            return arch if re.fullmatch(QUADRO_DETAILS.format(memory=memory), rest) else None
        return arch if _are_only_details(rest, arch) else None
    return None


def _arch_of_model(model: str) -> int | None:
    """Return the compute capability of a model that is spelt like "rtx4090", or None."""
    for pattern, arch in gpus.WORKSTATION_MODELS.items():
        if re.fullmatch(pattern, model):
            return arch
    return _arch_by_spelling().get(model)


def _are_only_details(rest: str, arch: int) -> bool:
    """Return whether all that follows a model in a name leaves its compute capability the same."""
    if not rest:
        return True
    if arch >= gpus.FIRST_ARCH_WITH_VARIANTS:
        rest = re.sub(gpus.VARIANT, "", rest)
    generations = [name for name, archs in gpus.GENERATIONS.items() if arch in archs]
    own_capability = r"\b{}\.{}\b".format(*divmod(arch, 10))
    rest = re.sub("|".join([own_capability, *generations]), " ", rest)
    return not re.sub("|".join(gpus.DETAILS), "", rest).strip()


def _known_names() -> list[tuple[str, int]]:
    """Return each GPU name in the table, with its compute capability."""
    return [(name, arch) for arch, names in gpus.NAMES.items() for name in names.split(", ")]


@functools.lru_cache(maxsize=None)
def _arch_by_spelling() -> dict[str, int]:
    """Return the compute capability for each accepted spelling, such as "rtx4090" and "4090"."""
    known = {}
    for name, arch in _known_names():
        spelling = _spelling(name)
        known[spelling] = arch
        known.setdefault(re.sub(f"^({gpus.SERIES})", "", spelling), arch)
    return known


def _spelling(name: str) -> str:
    """Return "rtx4090" for "NVIDIA RTX-4090". Only two numbers in a row keep their space."""
    return re.sub(r"(?<!\d) | (?!\d)", "", _drop_brands(name))


def _drop_brands(name: str) -> str:
    """Return "rtx 4090ti" for "NVIDIA GeForce RTX-4090Ti"."""
    return _separate_words(re.sub(f"(?<![a-z])({gpus.BRANDS})(?![a-z])", " ", name.lower()))


def _separate_words(name: str) -> str:
    """Return a name in lower case, with a space for any punctuation but a decimal point."""
    return " ".join(re.findall(r"(?:[0-9]\.(?=[0-9])|[a-z0-9])+", name.lower()))
