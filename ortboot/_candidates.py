"""Judging one folder's copy of a library family, from its files alone."""

from __future__ import annotations

import os
from typing import Callable, Mapping, NamedTuple, Sequence

from . import _binary, _catalog
from ._binary import Binary, BinaryError
from ._host import Host, list_folder, numbers
from ._needs import Need
from ._search import Folder


class File(NamedTuple):
    name: str
    path: str
    source: str
    required: bool
    binary: Binary | None  # None if the process has it already and its file is gone


class Flaw(NamedTuple):
    code: str
    path: str
    reason: str  # completes a sentence that starts with the path
    absent: tuple[str, ...] = ()
    waivable: bool = True


class Candidate(NamedTuple):
    files: tuple[File, ...]
    flaw: Flaw | None = None
    notes: tuple[str, ...] = ()
    also: tuple[str, ...] = ()  # other libraries without which this copy cannot work


def loaded_copies(host: Host) -> Callable[[str], str]:
    """A function from a library's name to the path of the copy in this process, or ""."""
    ours = [(os.path.basename(path).lower(), path) for path in host.loaded]
    ours = [(name, path) for name, path in ours if _catalog.family_of(name)]

    def copy_of(name: str) -> str:
        # The process knows libcudnn.so.9 by the name of the link's target, libcudnn.so.9.1.0.
        prefix = name.lower() + "."
        return next((path for known, path in ours if (known + ".").startswith(prefix)), "")

    return copy_of


def gather(need: Need, folders: Sequence[Folder]) -> dict[str, tuple[str, Folder]]:
    """The path and folder of each member and companion found, the first folder winning."""
    found: dict[str, tuple[str, Folder]] = {}
    for folder in folders:
        names = [name for name in need.names if os.path.exists(os.path.join(folder.path, name))]
        if names and need.family in ("cudnn", "nvrtc", "tensorrt"):
            beside = [name for name in list_folder(folder.path) if name not in names]
            names += [n for n in beside if any(_catalog.is_companion(n, m) for m in names)]
        for name in names:
            found.setdefault(name, (os.path.join(folder.path, name), folder))
    return found


def is_stray(need: Need, folder: Folder, cuda: int) -> bool:
    """cuRAND has one name in every CUDA major. Only its neighbours show whose it is."""
    if need.family != "curand" or folder.torch:
        return False
    runtimes = (name for name in list_folder(folder.path) if _catalog.family_of(name) == "cudart")
    majors = set(map(_catalog.major_of, runtimes)) - {0}
    return bool(majors) and cuda not in majors


def judge(
    need: Need,
    found: Mapping[str, tuple[str, Folder]],
    host: Host,
    cuda: int,
    in_process: Callable[[str], str],
) -> Candidate:
    files, flaws, notes = [], [], []
    # Companions go before the member that opens them.
    order = [*need.names[:-1], *(name for name in found if name not in need.names), need.names[-1]]
    for name in filter(found.__contains__, order):
        (path, folder), copy = found[name], in_process(name)
        binary, flaw = _read(name, path, host)
        if copy and not _same(copy, path):
            flaws.append(Flaw("library-mismatch", path, f"conflicts with {copy}, already loaded"))
        elif copy or not flaw:
            source = "loaded" if copy else folder.source
            files.append(File(name, path, source, need.required and name in need.names, binary))
        elif name in need.names or (need.family == "cudnn" and "_train" not in name):
            flaws.append(flaw)  # cuDNN would open a damaged part by itself
        else:
            notes.append(f"{flaw.path} {flaw.reason}; it is left out.")

    _, home = next(iter(found.values()))
    absent = tuple(name for name in need.names if name not in found)
    if absent:
        flaws.append(Flaw("library-missing", home.path, f"lacks {', '.join(absent)}", absent))
    flaws += _release_flaws(files)
    also: tuple[str, ...] = ()
    if need.family == "cudnn":
        notes += _training_notes(need, found, host.system)
        built_for = _cuda_major(files, host.system)
        if cuda and built_for and built_for != cuda:
            reason = f"is for CUDA {built_for}, not CUDA {cuda}"
            front = found.get(need.names[-1], (home.path,))[0]
            if home.torch or any(file.source == "loaded" for file in files):
                # There can be only one cuDNN 9 in a process, and this one has the better claim.
                also = (_catalog.file_name(host.system, "cublasLt", built_for),)
                notes.append(f"{front} {reason}. It is used because it is torch's or is loaded.")
            flaws.append(Flaw("library-mismatch", front, reason))
            also = also if len(flaws) == 1 else ()
    flaws.sort(key=lambda flaw: flaw.waivable)
    return Candidate(tuple(files), next(iter(flaws), None), tuple(notes), also)


def _read(name: str, path: str, host: Host) -> tuple[Binary | None, Flaw | None]:
    try:
        binary = _binary.read(path)
    except BinaryError as cause:
        return None, Flaw("library-broken", path, str(cause), waivable=False)
    if (binary.system, binary.machine) != (host.system, host.machine):
        reason = f"is for another processor or system ({binary.machine} {binary.system})"
        return None, Flaw("library-broken", path, reason, waivable=False)
    if binary.soname and _catalog.major_of(binary.soname) != _catalog.major_of(name):
        return binary, Flaw("library-mismatch", path, f"is really {binary.soname}")
    return binary, None


def _same(one: str, other: str) -> bool:
    try:
        return one == other or os.path.samefile(one, other)
    except OSError:
        return False


def _release_flaws(files: Sequence[File]) -> list[Flaw]:
    """System packages link each part to a file named after its release, so a mix shows."""
    releases = {}
    for file in files:
        if _catalog.family_of(file.name) == "cudnn" and os.path.islink(file.path):
            target = os.path.basename(os.path.realpath(file.path))
            release = numbers(_catalog.split(target).version)
            if len(release) == 3:
                releases[release] = target
    if len(releases) < 2:
        return []
    reason = f"mixes releases of cuDNN ({', '.join(releases.values())})"
    return [Flaw("library-mismatch", os.path.dirname(files[0].path), reason)]


def _training_notes(need: Need, found: Mapping[str, object], system: str) -> list[str]:
    major = _catalog.major_of(need.names[-1])
    parts = _catalog.CUDNN_TRAINING_PARTS.get(major, ())
    names = (_catalog.file_name(system, f"cudnn_{part}", major) for part in parts)
    return [f"{name} was not found; only training needs it." for name in names if name not in found]


def _cuda_major(files: Sequence[File], system: str) -> int:
    """Which CUDA a cuDNN is for, or 0. The builds share every file name and SONAME."""
    needle = b"cublasLt64_" if system == "windows" else b"libcublasLt.so."
    for file in files:
        if file.binary and _catalog.split(file.name).stem in _catalog.CUDNN_TELLTALES:
            for name in file.binary.needed:
                if _catalog.family_of(name) == "cublas":
                    return _catalog.major_of(name)
            try:
                digits = _binary.find(file.path, file.binary.strings, needle, 2)
            except BinaryError:
                continue
            if digits and digits.isdigit():
                return int(digits)
    return 0
