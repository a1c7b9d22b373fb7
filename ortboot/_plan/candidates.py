"""Judging one copy of a library family, from its files alone."""

from __future__ import annotations

import os
from typing import Dict, Iterable, Iterator, NamedTuple, Sequence

from ortboot import _binary
from ortboot._facts import libraries
from ortboot._machine.host import Host, list_folder, numbers
from ortboot._plan.needs import Need
from ortboot._plan.resolution import ALREADY_LOADED, LibraryFile
from ortboot._plan.search import Folder

CUDA_MAJOR_DIGITS = 2


class Place(NamedTuple):
    path: str
    folder: Folder


Copy = Dict[str, Place]  # where each member of a family was found, by its name


class Flaw(NamedTuple):
    code: str
    path: str
    reason: str  # completes a sentence that starts with the path
    absent: tuple[str, ...] = ()

    @property
    def waivable(self) -> bool:
        return self.code != "library-broken"  # loading such a file would kill the process


class Candidate(NamedTuple):
    files: tuple[LibraryFile, ...]
    flaw: Flaw | None  # the worst one
    notes: tuple[str, ...]
    cured_by: tuple[str, ...]  # other libraries with which the flaw is no flaw


def loaded_copy(name: str, host: Host) -> str:
    """The path of the library of this name that is in the process, or ""."""
    name = name.lower()
    for path in host.loaded:
        if name in path.lower():  # a quick sieve, as a process may have hundreds
            known_as = os.path.basename(path).lower()
            # The process knows libcudnn.so.9 by the name of the link's target, libcudnn.so.9.1.0.
            if known_as == name or known_as.startswith(name + "."):
                return path
    return ""


def gather(need: Need, folders: Iterable[Folder]) -> Copy:
    """Each member and companion that is in these folders, the first folder winning."""
    copy: Copy = {}
    for folder in folders:
        members = [name for name in need.names if os.path.exists(os.path.join(folder.path, name))]
        for name in members + _companions(need, members, folder):
            copy.setdefault(name, Place(os.path.join(folder.path, name), folder))
    return copy


def is_stray(need: Need, folder: Folder, cuda: int) -> bool:
    """cuRAND has one name in every CUDA major. Only its neighbours show whose it is."""
    if need.family != "curand" or folder.torch:
        return False
    runtimes = [name for name in list_folder(folder.path) if libraries.family_of(name) == "cudart"]
    majors = {libraries.major_of(name) for name in runtimes} - {0}
    return bool(majors) and cuda not in majors


def judge(need: Need, copy: Copy, host: Host, cuda: int) -> Candidate:
    files, flaws, notes = _read_files(need, copy, host)
    home = next(iter(copy.values())).folder

    absent = tuple(name for name in need.names if name not in copy)
    if absent:
        flaws.append(Flaw("library-missing", home.path, f"lacks {', '.join(absent)}", absent))

    cured_by: tuple[str, ...] = ()
    if need.family == "cudnn":
        flaws += _mixed_releases(files)
        for name in _training_parts(need, host):
            if name not in copy:
                notes.append(f"{name} was not found; only training needs it.")
        built_for = _cuda_major_of_cudnn(files, host.system)
        if cuda and built_for and built_for != cuda:
            path = copy[need.front].path if need.front in copy else home.path
            reason = f"is for CUDA {built_for}, not CUDA {cuda}"
            # There can be only one cuDNN 9 in a process, and these two have the better claim.
            if home.torch or any(file.source == ALREADY_LOADED for file in files):
                notes.append(f"{path} {reason}. It is used because it is torch's or is loaded.")
                if not flaws:
                    cured_by = (libraries.file_name(host.system, "cublasLt", built_for),)
            flaws.append(Flaw("library-mismatch", path, reason))

    worst_first = [flaw for flaw in flaws if not flaw.waivable] or flaws
    return Candidate(tuple(files), worst_first[0] if flaws else None, tuple(notes), cured_by)


def _companions(need: Need, members: list[str], folder: Folder) -> list[str]:
    if not members or need.family not in libraries.HAVE_COMPANIONS:
        return []
    others = [name for name in list_folder(folder.path) if name not in members]
    return [name for name in others if any(libraries.is_companion(name, m) for m in members)]


def _read_files(
    need: Need, copy: Copy, host: Host
) -> tuple[list[LibraryFile], list[Flaw], list[str]]:
    """The files that can be used, the flaws of those that matter, and notes on the others."""
    files, flaws, notes = [], [], []
    companions = [name for name in copy if name not in need.names]
    # Companions go before the front, which opens them.
    for name in (*need.names[:-1], *companions, need.front):
        if name not in copy:
            continue
        path, folder = copy[name]
        required = need.required and name in need.names
        loaded = loaded_copy(name, host)
        binary, flaw = _read(name, path, host)
        if loaded and not _same_file(loaded, path):
            flaws.append(Flaw("library-mismatch", path, f"conflicts with {loaded}, already loaded"))
        elif loaded:
            files.append(LibraryFile(name, path, ALREADY_LOADED, required, binary))
        elif not flaw:
            files.append(LibraryFile(name, path, folder.source, required, binary))
        elif name in need.names:
            flaws.append(flaw)
        elif need.family == "cudnn" and name not in _training_parts(need, host):
            flaws.append(flaw)  # cuDNN would open the damaged part by itself
        else:
            notes.append(f"{flaw.path} {flaw.reason}; it is left out.")
    return files, flaws, notes


def _read(name: str, path: str, host: Host) -> tuple[_binary.Binary | None, Flaw | None]:
    try:
        binary = _binary.read(path)
    except _binary.BinaryError as cause:
        return None, Flaw("library-broken", path, str(cause))
    if (binary.system, binary.processor) != (host.system, host.processor):
        reason = f"is for another processor or system ({binary.processor} {binary.system})"
        return None, Flaw("library-broken", path, reason)
    if binary.soname and libraries.major_of(binary.soname) != libraries.major_of(name):
        return binary, Flaw("library-mismatch", path, f"is really {binary.soname}")
    return binary, None


def _same_file(one: str, other: str) -> bool:
    try:
        return one == other or os.path.samefile(one, other)
    except OSError:
        return False


def _training_parts(cudnn: Need, host: Host) -> tuple[str, ...]:
    return libraries.cudnn_training_names(host.system, libraries.major_of(cudnn.front))


def _mixed_releases(cudnn: Sequence[LibraryFile]) -> Iterator[Flaw]:
    """System packages link each part to a file named after its release, so a mix shows."""
    releases = {}
    for file in cudnn:
        if os.path.islink(file.path):
            target = os.path.basename(os.path.realpath(file.path))
            release = numbers(libraries.split(target).version)
            if len(release) == 3:  # major, minor and patch
                releases[release] = target
    if len(releases) > 1:
        reason = f"mixes releases of cuDNN ({', '.join(releases.values())})"
        yield Flaw("library-mismatch", os.path.dirname(cudnn[0].path), reason)


def _cuda_major_of_cudnn(files: Sequence[LibraryFile], system: str) -> int:
    """Which CUDA a cuDNN is for, or 0. The builds share every file name and SONAME."""
    needle = b"cublasLt64_" if system == "windows" else b"libcublasLt.so."
    for file in files:
        if not file.binary or libraries.stem_of(file.name) not in libraries.CUDNN_TELLTALES:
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
