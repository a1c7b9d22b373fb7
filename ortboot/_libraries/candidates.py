"""Judging one copy of a library family, from its files alone."""

from __future__ import annotations

import os
from typing import Dict, Iterable, Iterator, NamedTuple

from ortboot import _binary
from ortboot._data import libraries
from ortboot._errors import ErrorCode
from ortboot._libraries import cudnn
from ortboot._libraries.needs import Need
from ortboot._libraries.plan import ALREADY_LOADED, LibraryFile
from ortboot._libraries.search import Folder
from ortboot._system import limits
from ortboot._system.host import Host, list_folder


class Place(NamedTuple):
    path: str
    folder: Folder


Copy = Dict[str, Place]  # where each member of a family was found, by its name


class Flaw(NamedTuple):
    code: ErrorCode
    path: str
    reason: str  # completes a sentence that starts with the path
    absent: tuple[str, ...] = ()
    remedy: str = ""  # where installing is none

    @property
    def waivable(self) -> bool:
        # Loading any other would fail, or kill the process.
        return self.code in ("library-missing", "library-mismatch")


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

    absent = [name for name in need.names if name not in copy]
    cured_by: tuple[str, ...] = ()
    if need.family == "cudnn":
        parts = cudnn.parts(need, files, host.system)
        absent = [name for name in parts.needed if name not in copy]
        files = [_required(file, need) if file.name in parts.needed else file for file in files]
        flaws += _mixed_releases(files, [name for name in parts.tried if name not in copy], host)
        spare = [name for name in parts.spare if name not in copy]
        notes += [f"{name} was not found; inference does not need it." for name in spare]
    if absent:
        lack = Flaw("library-missing", home.path, f"lacks {', '.join(absent)}", tuple(absent))
        flaws.append(lack)

    built_for = cudnn.cuda_major(files, host.system) if need.family == "cudnn" else 0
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


def _required(file: LibraryFile, need: Need) -> LibraryFile:
    return file._replace(required=need.required)


def _mixed_releases(files: list[LibraryFile], sought: list[str], host: Host) -> Iterator[Flaw]:
    """`sought` are parts that this cuDNN will look for on the loader's path."""
    if not files:
        return
    folder, releases = os.path.dirname(files[0].path), cudnn.linked_releases(files)
    if len(releases) > 1:
        yield Flaw("library-mismatch", folder, f"mixes releases of cuDNN ({', '.join(releases)})")
    for name in sought:
        stranger = cudnn.stranger_for(name, files, host)
        if stranger:
            reason = f"has no {name}, and would take {stranger}, which is of another release"
            yield Flaw("library-mismatch", folder, reason)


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
        elif need.family == "cudnn" and not libraries.is_spare(name):
            flaws.append(flaw)  # cuDNN would open the damaged part by itself
        else:
            notes.append(f"{flaw.path} {flaw.reason}; it is left out.")
    return files, flaws, notes


def _read(name: str, path: str, host: Host) -> tuple[_binary.Binary | None, Flaw | None]:
    try:
        binary = _binary.read(path)
    except _binary.Forbidden as cause:
        return None, Flaw("process-limit", path, str(cause), remedy=limits.GRANT_ACCESS)
    except _binary.BinaryError as cause:
        return None, Flaw("library-broken", path, str(cause))
    if limits.is_noexec(path):
        reason = "is on a file system that is mounted noexec"
        return binary, Flaw("process-limit", path, reason, remedy=limits.REMOUNT)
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
