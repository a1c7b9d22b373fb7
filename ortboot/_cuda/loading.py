"""Putting one resolution's files into the process."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Callable, Iterator, Sequence

from ortboot._data import libraries, releases
from ortboot._errors import Failure, Problem, raised_in, root_cause_first
from ortboot._libraries.plan import ALREADY_LOADED, LibraryFile, Resolution, to_libraries
from ortboot._system.loader import Loader


def load(resolution: Resolution, loader: Loader, open_driver: Callable[[], object]) -> Resolution:
    """Returns the resolution as it turned out: less the files left out, and with any problem."""
    driver_name = libraries.DRIVER_NAMES.get(resolution.host.system)
    left_out: set[str] = set()
    notes: list[str] = []
    problems: list[Problem] = []
    for file in resolution.files:
        if file.source == ALREADY_LOADED:
            continue
        if problems or left_out.intersection(file.needed):
            left_out.add(file.name)  # or the loader would fill the gap with a copy of its own
            continue
        try:
            if driver_name in file.needed:  # as in one part of cuDNN 9.28
                open_driver()
            loader.load(file.path)
        except Failure as failure:
            left_out.add(file.name)
            # Preloading needs no driver. If one is needed later, its own check will say so.
            if file.required and not failure.problem.code.startswith("driver-"):
                family = libraries.family_of(file.name)
                culprits = failure.problem.culprits or (family,)
                problems.append(failure.problem._replace(culprits=culprits))
            else:
                notes.append(f"{file.name} is left out: {failure.problem.summary}")

    files = tuple(file for file in resolution.files if file.name not in left_out)
    if not problems:
        problems += _mixed_cudnn(files)
    plan = resolution.plan
    return resolution._replace(
        files=files,
        plan=plan._replace(libraries=to_libraries(files), notes=(*plan.notes, *notes)),
        problems=root_cause_first([*resolution.problems, *problems]),
    )


def satisfy_old_releases(loaded: Resolution) -> None:
    """Do what ORT 1.11 to 1.15 do on import, which may have come too early to succeed.

    Their provider does not link its libraries. Unless they are global and have been asked for
    by name, the dynamic loader ends the process.
    """
    if sys.platform == "win32" or not loaded.ort.opened_on_import:
        return
    present = {file.name for file in loaded.files}
    for variable, names in (
        (releases.CUDA_UNAVAILABLE, loaded.ort.linked),
        (releases.TENSORRT_UNAVAILABLE, loaded.ort.tensorrt),
    ):
        if names and present.issuperset(names):
            for name in names:
                ctypes.CDLL(name, mode=ctypes.RTLD_GLOBAL)
            os.environ.pop(variable, None)


def _mixed_cudnn(files: Sequence[LibraryFile]) -> Iterator[Problem]:
    """Parts of neighbouring releases link together happily, then fail on some operators."""
    paths = {}
    for file in files:
        release = _cudnn_release(file)
        if release:
            paths[release] = file.path
    if len(paths) > 1:
        yield Problem(
            "library-mismatch",
            "cuDNN has parts of different releases.",
            tuple(f"{path} is {release}." for release, path in paths.items()),
            culprits=("cudnn",),
        )


def _cudnn_release(file: LibraryFile) -> str | None:
    symbol = libraries.CUDNN_RELEASE_SYMBOLS.get(libraries.stem_of(file.name))
    if symbol is None:
        return None
    try:
        patch, minor, major = (ctypes.c_ubyte * 3).in_dll(ctypes.CDLL(file.path), symbol)
    except (OSError, ValueError) as cause:
        if not raised_in(cause, "ctypes", "ortboot"):
            raise
        return None
    # The bytes are not documented, so they are believed only if they agree with the file's name.
    return f"{major}.{minor}.{patch}" if major == libraries.major_of(file.name) else None
