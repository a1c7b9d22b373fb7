"""Reading a copy of cuDNN to learn its parts, its release and the CUDA that it was built for.

cuDNN is a small main library and several parts, which it opens by name at run time. The list of
parts changes between releases, and a missing one aborts the process.
"""

from __future__ import annotations

import os
from typing import Iterable, NamedTuple, Sequence

from ortboot import _binary
from ortboot._binary import elf
from ortboot._data import libraries
from ortboot._libraries.plan import LibraryFile, Need
from ortboot._system import loader_path
from ortboot._system.host import Host, version_numbers

CUDA_MAJOR_DIGITS = 2
# The names of the parts lie within a kilobyte of each other, among up to 30 MB of other constants.
# So only this many bytes are read on either side of the first one.
PART_NAMES_DISTANCE = 64 * 2**10


class Parts(NamedTuple):
    """The file names of a copy's parts, by how much it matters that they are there.

    Attributes:
        needed: The parts that inference needs, and the main library.
        unshipped: The parts that this release was shipped without, but opens if it can find them.
        optional: The parts that are opened only by calls that inference does not make.
    """

    needed: list[str]
    unshipped: list[str]
    optional: list[str]


def find_parts(need: Need, files: Sequence[LibraryFile], system: str) -> Parts:
    """Return the parts that a copy of cuDNN opens, as its own files name them.

    Where such a file is absent or names nothing, the table of the usual parts is used instead.
    """
    by_name = {file.name: file for file in files}
    usual_parts = libraries.usual_cudnn_parts(system, libraries.major_of(need.main_name))
    names: list[str] = []
    for opener, usual in usual_parts.items():
        names += _parts_named_in(by_name.get(opener), system) or usual

    parts = Parts([], [], [])
    for name in dict.fromkeys([*names, *need.linked, need.main_name]):
        if name in need.linked:
            parts.needed.append(name)
        elif libraries.is_optional_cudnn_part(name):
            parts.optional.append(name)
        elif name not in by_name and _was_shipped_without(name, files):
            parts.unshipped.append(name)
        else:
            parts.needed.append(name)
    return parts


def find_foreign_part(part: str, files: Iterable[LibraryFile], host: Host) -> str:
    """Return the file of another installation that cuDNN would load for a part it lacks, or ""."""
    is_windows = host.system == "windows"
    # On Linux, cuDNN tries the name without its version too.
    names = [part] if is_windows else [part, part.rpartition(".")[0]]
    for name in names:
        for folder, _ in loader_path.loader_folders(host):
            path = os.path.join(folder, name)
            if os.path.isfile(path):
                return path if is_windows or _can_link_with(path, files) else ""
    return ""


def link_targets_by_release(files: Sequence[LibraryFile]) -> dict[tuple[int, ...], str]:
    """Return the name of one file for each release that the copy's symbolic links point at.

    System packages link each part to a file named after its release, such as libcudnn.so.9.1.0.
    """
    targets: dict[tuple[int, ...], str] = {}
    for file in files:
        if os.path.islink(file.path):
            target = os.path.basename(os.path.realpath(file.path))
            release = version_numbers(libraries.parse_name(target).version)
            if len(release) == 3:  # A release has a major, a minor and a patch number.
                targets[release] = target
    return targets


def cuda_major(files: Sequence[LibraryFile], system: str) -> int:
    """Return the CUDA major that a copy of cuDNN was built for, or 0 if that is unknown.

    The builds for different majors have the same file names and SONAMEs. They differ only in the
    cuBLASLt that they link or open.
    """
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
            digits = _binary.read_after(file.path, file.binary.strings, needle, CUDA_MAJOR_DIGITS)
        except _binary.BinaryError:
            continue
        if digits and digits.isdigit():
            return int(digits)
    return 0


def _parts_named_in(file: LibraryFile | None, system: str) -> list[str]:
    """Return the file names of the other parts that appear among a file's string constants."""
    if file is None or file.binary is None:
        return []
    major = libraries.major_of(file.name)
    if system == "windows":
        prefix, ending = b"cudnn_", f"64_{major}.dll".encode()
    else:
        prefix, ending = b"libcudnn_", b".so"
    # On Windows many other strings start with the prefix, so the names are found by their ending.
    marker = ending if system == "windows" else prefix
    try:
        text = _binary.read_around(file.path, file.binary.strings, marker, PART_NAMES_DISTANCE)
    except _binary.BinaryError:
        return []
    names = []
    for piece in text.split(prefix)[1:]:
        part, has_ending, _ = piece.partition(b"\0")[0].partition(ending)
        if has_ending and part.replace(b"_", b"").isalnum():
            names.append(libraries.file_name(system, f"cudnn_{part.decode()}", major))
    return [name for name in names if name != file.name]


def _was_shipped_without(part: str, files: Sequence[LibraryFile]) -> bool:
    """Return whether the copy is of a release that did not yet come with this part."""
    first_shipped = libraries.CUDNN_FIRST_SHIPPED.get(libraries.stem_of(part))
    if first_shipped is None:
        return False
    release = _read_release(files)
    return bool(release) and release < first_shipped


def _read_release(files: Iterable[LibraryFile]) -> tuple[int, ...]:
    """Return the copy's release, such as (9, 1, 0), or () if none of its files tells."""
    for file in files:
        read = _read_dll_release if file.name.endswith(".dll") else _read_elf_release
        try:
            release = read(file)
        except _binary.BinaryError:
            continue
        if release[:1] == (libraries.major_of(file.name),):
            return release
    return ()


def _read_dll_release(file: LibraryFile) -> tuple[int, ...]:
    from ortboot._binary import pe

    return pe.file_version(file.path)


def _read_elf_release(file: LibraryFile) -> tuple[int, ...]:
    """Return the release in a part's exported version bytes, or () if it has none."""
    symbol = libraries.CUDNN_RELEASE_SYMBOLS.get(libraries.stem_of(file.name))
    address = elf.symbols(file.path).exported.get(symbol.encode()) if symbol else None
    if address is None:
        return ()
    patch, minor, major = elf.read_at(file.path, address, 3)
    return major, minor, patch


def _can_link_with(foreign_part: str, files: Iterable[LibraryFile]) -> bool:
    """Return whether a copy exports all the cuDNN functions that a foreign part calls.

    If it does not, the foreign part fails to load, and so does no harm.
    """
    try:
        wanted = {name for name in elf.symbols(foreign_part).imported if b"cudnn" in name}
        linked = _binary.read(foreign_part).needed
        for file in files:
            if file.name in linked:
                wanted -= elf.symbols(file.path).exported.keys()
    except _binary.BinaryError:
        return False
    return not wanted
