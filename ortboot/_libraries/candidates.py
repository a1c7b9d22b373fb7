"""Checking whether one copy of a library family can be used, by reading its files."""

from __future__ import annotations

import os
from typing import Dict, Iterable, NamedTuple

from ortboot import _binary
from ortboot._data import libraries
from ortboot._errors import ErrorCode
from ortboot._libraries import cudnn
from ortboot._libraries.plan import ALREADY_LOADED, LibraryFile, Need
from ortboot._libraries.search import Folder
from ortboot._system import limits
from ortboot._system.host import Host, list_folder


class Location(NamedTuple):
    """The path of a library, and the searched folder in which it was found."""

    path: str
    folder: Folder


# One copy of a family: the location of each member that was found, by its file name.
Copy = Dict[str, Location]


class Flaw(NamedTuple):
    """A reason to reject a copy.

    Attributes:
        code: The error code to report if no better copy is found.
        path: The file or folder that is at fault.
        reason: The rest of a sentence that starts with the path.
        missing: The names of the members that the copy lacks.
        remedy: What the user can do, in cases where installing a package would not help.
    """

    code: ErrorCode
    path: str
    reason: str
    missing: tuple[str, ...] = ()
    remedy: str = ""

    @property
    def waivable(self) -> bool:
        """Whether ORTBOOT_IGNORE may let the copy through."""
        # With any other flaw, loading the copy would fail or kill the process.
        return self.code in ("library-missing", "library-mismatch")


class CheckedCopy(NamedTuple):
    """A copy that has been checked.

    Attributes:
        files: Its usable files, in load order.
        flaw: Its worst flaw, or None if it is sound.
        notes: Remarks for the plan, in case this copy is chosen.
        extra_cublas: The name of another CUDA major's cuBLASLt, if finding that would cure the
            flaw. This applies to a cuDNN that belongs to torch or is already loaded.
    """

    files: tuple[LibraryFile, ...]
    flaw: Flaw | None
    notes: tuple[str, ...]
    extra_cublas: str = ""


def find_copy(need: Need, folders: Iterable[Folder]) -> Copy:
    """Return the members of a family that are in these folders, along with their companions.

    Where several folders have a file of the same name, the first one wins.
    """
    copy: Copy = {}
    for folder in folders:
        members = [name for name in need.names if os.path.exists(os.path.join(folder.path, name))]
        for name in members + _companions(need, members, folder):
            copy.setdefault(name, Location(os.path.join(folder.path, name), folder))
    return copy


def is_curand_of_another_cuda(need: Need, folder: Folder, cuda: int) -> bool:
    """Return whether the need is for cuRAND, and the folder belongs to another CUDA major.

    cuRAND has the same file name in every CUDA major, so only a CUDA runtime beside it can tell.
    """
    if need.family != "curand" or folder.used_by_torch:
        return False
    runtimes = [name for name in list_folder(folder.path) if libraries.family_of(name) == "cudart"]
    majors = {libraries.major_of(name) for name in runtimes} - {0}
    return bool(majors) and cuda not in majors


def check(need: Need, copy: Copy, host: Host, cuda: int) -> CheckedCopy:
    """Check that a copy is complete, can be loaded, and suits ONNX Runtime's CUDA major."""
    if need.family == "cudnn":
        return _check_cudnn(need, copy, host, cuda)
    files, flaws, notes = _read_files(need, copy, host)
    flaws += _check_complete(copy, need.names)
    return CheckedCopy(tuple(files), _worst(flaws), tuple(notes))


def _check_cudnn(need: Need, copy: Copy, host: Host, cuda: int) -> CheckedCopy:
    """Check a copy of cuDNN, whose own files say which parts it needs and which CUDA it is for."""
    files, flaws, notes = _read_files(need, copy, host)
    parts = cudnn.find_parts(need, files, host.system)
    files = [
        file._replace(required=need.required) if file.name in parts.needed else file
        for file in files
    ]
    flaws += _check_one_release(files, parts.unshipped, copy, host)
    flaws += _check_complete(copy, parts.needed)
    for name in parts.optional:
        if name not in copy:
            notes.append(f"{name} was not found; inference does not need it.")

    extra_cublas = ""
    built_for = cudnn.cuda_major(files, host.system)
    if cuda and built_for and built_for != cuda:
        folder = _first_folder(copy)
        path = copy[need.main_name].path if need.main_name in copy else folder.path
        reason = f"is for CUDA {built_for}, not CUDA {cuda}"
        # A process can have only one cuDNN 9. It is too late to replace one that is loaded, and to
        # replace torch's would break torch.
        if folder.used_by_torch or any(file.source == ALREADY_LOADED for file in files):
            notes.append(f"{path} {reason}. It is used because it is torch's or is loaded.")
            if not flaws:
                extra_cublas = libraries.file_name(host.system, "cublasLt", built_for)
        flaws.append(Flaw("library-mismatch", path, reason))
    return CheckedCopy(tuple(files), _worst(flaws), tuple(notes), extra_cublas)


def _check_complete(copy: Copy, names: Iterable[str]) -> list[Flaw]:
    """Return a flaw if the copy lacks any of these files."""
    missing = tuple(name for name in names if name not in copy)
    if not missing:
        return []
    reason = f"lacks {', '.join(missing)}"
    return [Flaw("library-missing", _first_folder(copy).path, reason, missing)]


def _check_one_release(
    files: list[LibraryFile], unshipped_parts: list[str], copy: Copy, host: Host
) -> list[Flaw]:
    """Return the ways in which a copy of cuDNN would end up with parts of several releases."""
    if not files:
        return []
    flaws = []
    folder = os.path.dirname(files[0].path)
    releases = cudnn.link_targets_by_release(files)
    if len(releases) > 1:
        reason = f"mixes releases of cuDNN ({', '.join(releases.values())})"
        flaws.append(Flaw("library-mismatch", folder, reason))
    for name in unshipped_parts:
        foreign_part = "" if name in copy else cudnn.find_foreign_part(name, files, host)
        if foreign_part:
            reason = f"has no {name}, and would take {foreign_part}, which is of another release"
            flaws.append(Flaw("library-mismatch", folder, reason))
    return flaws


def _worst(flaws: list[Flaw]) -> Flaw | None:
    """Return the first flaw that cannot be waived, or else the first of all."""
    for flaw in flaws:
        if not flaw.waivable:
            return flaw
    return flaws[0] if flaws else None


def _first_folder(copy: Copy) -> Folder:
    return next(iter(copy.values())).folder


def _companions(need: Need, members: list[str], folder: Folder) -> list[str]:
    """Return the names of other files in the folder that the members may open at run time."""
    if not members or need.family not in libraries.FAMILIES_WITH_COMPANIONS:
        return []
    return [
        name
        for name in list_folder(folder.path)
        if name not in members and any(libraries.is_companion(name, member) for member in members)
    ]


def _read_files(
    need: Need, copy: Copy, host: Host
) -> tuple[list[LibraryFile], list[Flaw], list[str]]:
    """Read each file of a copy.

    Returns:
        The usable files in load order, the flaws of the files that matter, and a note on each
        damaged file that can simply be left out.
    """
    files, flaws, notes = [], [], []
    companions = [name for name in copy if name not in need.names]
    # The main library comes last, because it opens the companions.
    for name in (*need.names[:-1], *companions, need.main_name):
        if name not in copy:
            continue
        path, folder = copy[name]
        required = need.required and name in need.names
        loaded = host.find_loaded(name)
        binary, flaw = _read_file(name, path, host)
        if loaded and not _is_same_file(loaded, path):
            flaws.append(Flaw("library-mismatch", path, f"conflicts with {loaded}, already loaded"))
        elif loaded:
            files.append(LibraryFile(name, path, ALREADY_LOADED, required, binary))
        elif not flaw:
            files.append(LibraryFile(name, path, folder.source, required, binary))
        elif name in need.names:
            flaws.append(flaw)
        elif need.family == "cudnn" and not libraries.is_optional_cudnn_part(name):
            # To leave the damaged part out would not help, as cuDNN would open it by itself.
            flaws.append(flaw)
        else:
            notes.append(f"{flaw.path} {flaw.reason}; it is left out.")
    return files, flaws, notes


def _read_file(name: str, path: str, host: Host) -> tuple[_binary.Binary | None, Flaw | None]:
    """Return a library's headers if they can be read, and any reason not to load it."""
    try:
        binary = _binary.read(path)
    except _binary.Forbidden as cause:
        return None, Flaw("process-limit", path, str(cause), remedy=limits.PERMISSION_REMEDY)
    except _binary.BinaryError as cause:
        return None, Flaw("library-broken", path, str(cause))
    if limits.is_noexec(path):
        reason = "is on a file system that is mounted noexec"
        return binary, Flaw("process-limit", path, reason, remedy=limits.NOEXEC_REMEDY)
    if (binary.system, binary.processor) != (host.system, host.processor):
        reason = f"is for another processor or system ({binary.processor} {binary.system})"
        return None, Flaw("library-broken", path, reason)
    if binary.soname and libraries.major_of(binary.soname) != libraries.major_of(name):
        return binary, Flaw("library-mismatch", path, f"is really {binary.soname}")
    return binary, None


def _is_same_file(one: str, other: str) -> bool:
    """Return whether two paths lead to one file. A path that is gone equals only itself."""
    try:
        return one == other or os.path.samefile(one, other)
    except OSError:
        return False
