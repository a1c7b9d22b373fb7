"""Whether Windows has a Visual C++ runtime that ONNX Runtime can use."""

from __future__ import annotations

import os
from typing import Iterator

from ortboot import _binary
from ortboot._binary import pe
from ortboot._errors import Problem, Run
from ortboot._libraries.candidates import loaded_copy
from ortboot._system.host import Host
from ortboot._system.ort_install import OrtInstall

# Code linked by this toolset or a later one crashes in std::mutex on any earlier runtime.
BREAKING_TOOLSET = (14, 40)
INSTALL = Run(("winget", "install", "--exact", "--id", "Microsoft.VCRedist.2015+.x64"))


def problems(ort: OrtInstall, host: Host) -> Iterator[Problem]:
    """At most one, as a single installer brings all of the runtime's DLLs."""
    provider = _binary.read(ort.provider)
    needed = [name.lower() for name in provider.needed]
    for name in needed:
        if name.startswith(("msvcp140", "vcruntime140")) and not _find(name, ort, host):
            yield _problem(f"{ort} needs {name}, of the Visual C++ runtime; it was not found.")
            return
    if "msvcp140.dll" in needed and provider.linker >= BREAKING_TOOLSET:
        yield from _too_old(_find("msvcp140.dll", ort, host), ort, host)


def _too_old(path: str, ort: OrtInstall, host: Host) -> Iterator[Problem]:
    try:
        version = pe.file_version(path)
    except _binary.BinaryError as cause:
        yield _problem(f"{path} {cause}.")
        return
    if not version or version >= BREAKING_TOOLSET:
        return
    problem = _problem(
        f"{ort} needs the Visual C++ runtime {_dotted(BREAKING_TOOLSET)} or later, "
        f"but {path} is {_dotted(version[:3])}."
    )
    if path in host.loaded:
        hint = "If a package such as PyQt5 loaded it, import onnxruntime before that package."
        problem = problem.with_evidence(hint)
    yield problem


def _find(name: str, ort: OrtInstall, host: Host) -> str:
    folders = [
        os.path.dirname(ort.provider),
        os.path.dirname(host.executable),
        *host.prefixes,
        *(os.path.join(prefix, "Library", "bin") for prefix in host.prefixes),
        host.bundle,
        host.system32,
    ]
    paths = (os.path.join(folder, name) for folder in folders if folder)
    return loaded_copy(name, host) or next(filter(os.path.exists, paths), "")


def _problem(summary: str) -> Problem:
    return Problem("ort-incompatible", summary, steps=(INSTALL,), predicted=True)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
