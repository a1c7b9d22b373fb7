"""Checking that glibc and libstdc++ are new enough for ONNX Runtime's own binaries.

This takes several milliseconds, so it is not part of the search. It serves `check` and `fix`, and
explains a load that has failed.
"""

from __future__ import annotations

import os
import re
from typing import Iterator, NamedTuple, Sequence

from ortboot import _binary
from ortboot._binary import elf
from ortboot._data.releases import PROVIDER_FILES
from ortboot._errors import Problem, SetVariable
from ortboot._libraries.plan import Resolution
from ortboot._system import loader_path
from ortboot._system.host import Host, list_folder, version_numbers

# The project that defines a symbol version, by the part of its name before the first underscore.
PROJECTS = {"GLIBC": "glibc", "GLIBCXX": "libstdc++", "CXXABI": "libstdc++"}
LIBC, LIBSTDCXX = "libc.so.6", "libstdc++.so.6"
# This is how dlerror() reports a missing version.
NOT_FOUND = re.compile(
    r"(?:^|: )(?P<library>[^:\n]+): version `(?P<version>[\w.]+)' not found"
    r"(?: \(required by (?P<file>.+)\))?"
)


class Shortfall(NamedTuple):
    """A symbol version that a file needs, and the path of the library that does not define it."""

    file: str
    version: str
    library: str

    @property
    def project(self) -> str:
        return PROJECTS.get(_prefix(self.version), "")


def problems(resolution: Resolution, loaded: tuple[str, ...]) -> list[Problem]:
    """Return a predicted problem for glibc, and one for libstdc++, if it is sure to be too old.

    `loaded` holds the paths of the libraries that are in this process now. They are needed even if
    the resolution is for a fresh process, because they show which glibc this Python runs on.
    """
    host = resolution.host._replace(loaded=loaded)
    if host.system != "linux":
        return []
    by_project: dict[str, list[Shortfall]] = {}
    for shortfall in _shortfalls(resolution, host):
        by_project.setdefault(shortfall.project, []).append(shortfall)
    return [
        _problem(max(shortfalls, key=_severity), resolution, host)._replace(predicted=True)
        for shortfalls in by_project.values()
    ]


def from_message(message: str, resolution: Resolution, loaded: tuple[str, ...]) -> Problem | None:
    """Return the problem that the loader's message shows, if it is an old glibc or libstdc++."""
    match = NOT_FOUND.search(message)
    if not match:
        return None
    file = match["file"] or resolution.ort.extension
    shortfall = Shortfall(file, match["version"], match["library"])
    host = resolution.host._replace(loaded=loaded)
    return _problem(shortfall, resolution, host) if shortfall.project else None


def _shortfalls(resolution: Resolution, host: Host) -> Iterator[Shortfall]:
    """Yield the needs of ONNX Runtime's binaries that no order of imports would meet."""
    for name, needs in _needs_by_library(resolution).items():
        copies = _possible_copies(name, resolution, host)
        definitions = [_versions(copy).defined for copy in copies]
        # A copy that is unknown may be new enough, and the loader accepts one with no versions.
        if not copies or not all(definitions):
            continue
        if not any(needs.keys() <= set(defined) for defined in definitions):
            for version, file in needs.items():
                if version not in definitions[0]:
                    yield Shortfall(file, version, copies[0])


def _needs_by_library(resolution: Resolution) -> dict[str, dict[str, str]]:
    """Return the versions that are needed of each library, with the first file that needs each."""
    needs: dict[str, dict[str, str]] = {}
    for file in _ort_binaries(resolution):
        for name, versions in _versions(file).needed.items():
            for version in versions:
                if _prefix(version) in PROJECTS:
                    needs.setdefault(name, {}).setdefault(version, file)
    return needs


def _ort_binaries(resolution: Resolution) -> list[str]:
    """Return the paths of those of ONNX Runtime's binaries that a request needs, in load order."""
    ort = resolution.ort
    pattern = PROVIDER_FILES["linux"]
    paths = [ort.extension]
    if ort.provider:
        paths += [os.path.join(ort.capi, pattern.format("shared")), ort.provider]
    if ort.provider and resolution.request.tensorrt:
        paths.append(os.path.join(ort.capi, pattern.format("tensorrt")))
    return paths


def _possible_copies(name: str, resolution: Resolution, host: Host) -> list[str]:
    """Return each copy of a library that ONNX Runtime may get, with "" for one that is unknown.

    A process keeps the copy that it loads first, and each file that links a library finds its own.
    The first may be ONNX Runtime, NumPy or one of NVIDIA's libraries, as the program decides.
    """
    loaded = _find_loaded(name, host)
    if loaded:
        return [loaded]
    others = [*_numpy_extensions(host), *(file.path for file in resolution.files)]
    linkers = _files_that_link(name, _ort_binaries(resolution))[:1] + _files_that_link(name, others)
    system_copy = _system_copy(name, host) if _uses_the_systems_loader(host) else ""
    copies = []
    for path, binary in linkers:
        folders = loader_path.folders_before_the_systems(path, binary, host)
        copies.append(loader_path.find_library(name, folders, host) or system_copy)
    return list(dict.fromkeys(copies))


def _find_loaded(name: str, host: Host) -> str:
    """Return the path of the loaded library that has this soname, or "".

    The file's name does not tell, as libc.so.6 was a link to libc-2.31.so or the like until 2.34.
    """
    stem = name.partition(".")[0]
    for path in host.loaded:
        if os.path.basename(path).startswith((f"{stem}.", f"{stem}-")):
            binary = _binary.read_if_sound(path)
            if binary and binary.soname == name:
                return path
    return host.find_loaded(name)


def _files_that_link(name: str, paths: Sequence[str]) -> list[tuple[str, _binary.Binary]]:
    binaries = [(path, _binary.read_if_sound(path)) for path in paths]
    return [(path, binary) for path, binary in binaries if binary and name in binary.needed]


def _numpy_extensions(host: Host) -> Iterator[str]:
    """Yield the path of NumPy's main extension module, which is in `core` before NumPy 2."""
    packages = (os.path.join(site, "numpy") for site in host.python_path)
    package = next(filter(os.path.isdir, packages), "")
    for folder in ("_core", "core") if package else ():
        for name in list_folder(os.path.join(package, folder), "_multiarray_umath."):
            if name.endswith(".so"):
                yield os.path.join(package, folder, name)


def _system_copy(name: str, host: Host) -> str:
    """Return the copy of a library that is in ld.so.cache or the system's folders, or ""."""
    folders = loader_path.system_folders(host, (os.fsencode(name),))
    return loader_path.find_library(name, (folder for folder, _ in folders), host)


def _uses_the_systems_loader(host: Host) -> bool:
    """Return whether Python runs on the system's glibc. Another, such as Nix's, looks elsewhere."""
    loaded, systems = _find_loaded(LIBC, host), _system_copy(LIBC, host)
    return bool(loaded and systems) and os.path.realpath(loaded) == os.path.realpath(systems)


def _severity(shortfall: Shortfall) -> tuple[bool, tuple[int, ...]]:
    """Return a key that is greatest for the newest version. GLIBCXX says more than CXXABI."""
    return _prefix(shortfall.version) != "CXXABI", version_numbers(shortfall.version)


def _problem(shortfall: Shortfall, resolution: Resolution, host: Host) -> Problem:
    """Describe a shortfall, and say what helps."""
    file, version, library = shortfall
    offered = [each for each in _versions(library).defined if _prefix(each) == _prefix(version)]
    present = f"goes up to {max(offered, key=version_numbers)}" if offered else "does not have it"
    problem = Problem(
        "ort-incompatible",
        f"{resolution.ort} needs a newer {shortfall.project} than this Python gets.",
        (f"{file} needs {version}, but {library} {present}.",),
        culprits=("host",),
    )
    if shortfall.project == "glibc":
        return problem.with_evidence(
            "Use a newer Linux or container image, or an ONNX Runtime that was built for this one."
        )

    newer = _newer_libstdcxx(shortfall, resolution, host)
    if newer:
        preloads = ":".join(filter(None, [newer, host.env.get("LD_PRELOAD")]))
        remedy = f"{newer} is new enough. Python gets it if it starts with that in LD_PRELOAD."
        return problem.with_evidence(remedy)._replace(steps=(SetVariable("LD_PRELOAD", preloads),))
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(library)))
    if os.path.isdir(os.path.join(prefix, "conda-meta")):
        return problem.with_evidence(f"Update the conda package libstdcxx-ng in {prefix}.")
    return problem.with_evidence(
        "Install the libstdc++ of a newer GCC, or use a newer Linux or container image."
    )


def _newer_libstdcxx(shortfall: Shortfall, resolution: Resolution, host: Host) -> str:
    """Return a libstdc++ of the environment or the system that meets every need, or ""."""
    needs = {shortfall.version, *_needs_by_library(resolution).get(LIBSTDCXX, ())}
    copies = [os.path.join(prefix, "lib", LIBSTDCXX) for prefix in host.prefixes]
    if _uses_the_systems_loader(host):
        copies.append(_system_copy(LIBSTDCXX, host))
    return next((copy for copy in copies if needs.issubset(_versions(copy).defined)), "")


def _prefix(version: str) -> str:
    return version.partition("_")[0]


def _versions(path: str) -> elf.Versions:
    """Return a library's symbol versions. It has none if it is absent or damaged."""
    try:
        return elf.versions(path)
    except _binary.BinaryError:
        return elf.Versions({}, [])
