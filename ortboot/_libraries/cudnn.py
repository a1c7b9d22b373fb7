"""What a copy of cuDNN says of itself: its parts, its release and its CUDA."""

from __future__ import annotations

import os
from typing import Iterable, NamedTuple, Sequence

from ortboot import _binary
from ortboot._binary import elf
from ortboot._data import libraries
from ortboot._libraries.needs import Need
from ortboot._libraries.plan import LibraryFile
from ortboot._system import loader_path
from ortboot._system.host import Host, version_numbers

CUDA_MAJOR_DIGITS = 2
# The names lie within a kilobyte of each other, among up to 30 MB of other constants.
NAMES_LIE_WITHIN = 64 * 2**10


class Parts(NamedTuple):
    needed: list[str]  # with the front
    tried: list[str]  # opened if they can be found, though this release was shipped without them
    spare: list[str]  # opened only by calls that inference does not make


def parts(need: Need, files: Sequence[LibraryFile], system: str) -> Parts:
    """What it opens by name. The table stands in for a file that is absent or names nothing."""
    by_name = {file.name: file for file in files}
    names: list[str] = []
    for opener, usual in libraries.cudnn_openers(system, libraries.major_of(need.front)).items():
        names += _names_in(by_name.get(opener), system) or usual

    result = Parts([], [], [])
    for name in dict.fromkeys([*names, *need.linked, need.front]):
        if name in need.linked:
            result.needed.append(name)
        elif libraries.is_spare(name):
            result.spare.append(name)
        elif name not in by_name and _was_shipped_without(name, files):
            result.tried.append(name)
        else:
            result.needed.append(name)
    return result


def stranger_for(part: str, files: Iterable[LibraryFile], host: Host) -> str:
    """The file of another installation that it would get for a part that it lacks, or ""."""
    unversioned = part.rpartition(".")[0]
    for name in (part,) if host.system == "windows" else (part, unversioned):
        for folder, _ in loader_path.loader_folders(host):
            path = os.path.join(folder, name)
            if os.path.isfile(path):
                return path if host.system == "windows" or _links_with(path, files) else ""
    return ""


def linked_releases(files: Sequence[LibraryFile]) -> list[str]:
    """System packages link each part to a file named after its release. One for each release."""
    targets = {}
    for file in files:
        if os.path.islink(file.path):
            target = os.path.basename(os.path.realpath(file.path))
            release = version_numbers(libraries.parse_name(target).version)
            if len(release) == 3:  # major, minor and patch
                targets[release] = target
    return list(targets.values())


def cuda_major(files: Sequence[LibraryFile], system: str) -> int:
    """Which CUDA it is for, or 0. The builds share every file name and SONAME."""
    needle = b"cublasLt64_" if system == "windows" else b"libcublasLt.so."
    for file in files:
        if (
            not file.binary
            or libraries.stem_of(file.name) not in libraries.CUDNN_PARTS_NAMING_CUBLAS
        ):
            continue
        for name in file.needed:
            if libraries.family_of(name) == "cublas":
                return libraries.major_of(name)
        try:
            digits = _binary.find(file.path, file.binary.strings, needle, CUDA_MAJOR_DIGITS)
        except _binary.BinaryError:
            continue
        if digits and digits.isdigit():
            return int(digits)
    return 0


def _names_in(file: LibraryFile | None, system: str) -> list[str]:
    if file is None or file.binary is None:
        return []
    major = libraries.major_of(file.name)
    if system == "windows":
        prefix, ending = b"cudnn_", f"64_{major}.dll".encode()
    else:
        prefix, ending = b"libcudnn_", b".so"
    # Other strings start as a DLL's name does, so those names are found by their end.
    landmark = ending if system == "windows" else prefix
    try:
        text = _binary.around(file.path, file.binary.strings, landmark, NAMES_LIE_WITHIN)
    except _binary.BinaryError:
        return []
    names = []
    for piece in text.split(prefix)[1:]:
        part, has_ending, _ = piece.partition(b"\0")[0].partition(ending)
        if has_ending and part.replace(b"_", b"").isalnum():
            names.append(libraries.file_name(system, f"cudnn_{part.decode()}", major))
    return [name for name in names if name != file.name]


def _was_shipped_without(part: str, files: Sequence[LibraryFile]) -> bool:
    first_shipped = libraries.CUDNN_FIRST_SHIPPED.get(libraries.stem_of(part))
    if first_shipped is None:
        return False
    release = _release(files)
    return bool(release) and release < first_shipped


def _release(files: Iterable[LibraryFile]) -> tuple[int, ...]:
    """Or () if no file tells."""
    for file in files:
        try:
            release = _release_of_dll(file) if file.name.endswith(".dll") else _release_of_elf(file)
        except _binary.BinaryError:
            continue
        if release[:1] == (libraries.major_of(file.name),):
            return release
    return ()


def _release_of_dll(file: LibraryFile) -> tuple[int, ...]:
    from ortboot._binary import pe

    return pe.file_version(file.path)


def _release_of_elf(file: LibraryFile) -> tuple[int, ...]:
    symbol = libraries.CUDNN_RELEASE_SYMBOLS.get(libraries.stem_of(file.name))
    address = elf.symbols(file.path).exported.get(symbol.encode()) if symbol else None
    if address is None:
        return ()
    patch, minor, major = elf.read_at(file.path, address, 3)
    return major, minor, patch


def _links_with(stranger: str, files: Iterable[LibraryFile]) -> bool:
    """One that calls functions which this release lacks fails to load, and so does no harm."""
    try:
        wanted = {name for name in elf.symbols(stranger).imported if b"cudnn" in name}
        linked = _binary.read(stranger).needed
        for file in files:
            if file.name in linked:
                wanted -= elf.symbols(file.path).exported.keys()
    except _binary.BinaryError:
        return False
    return not wanted
