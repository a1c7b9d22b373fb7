"""Choosing the libraries for this process and loading them, once for each request."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import Sequence

from ortboot._data import libraries, releases
from ortboot._errors import (
    LIBRARY_CODES,
    Failure,
    Problem,
    log,
    root_cause_first,
    waiver_note,
    warn,
)
from ortboot._libraries import resolver
from ortboot._libraries.plan import (
    ALREADY_LOADED,
    LibraryFile,
    LibraryRequest,
    Resolution,
    to_libraries,
)
from ortboot._system import loader, ort_install
from ortboot._system.host import Host

# Old code in the process can cause these.
CODES_OF_STALE_CODE = ("smoke-failed", "cpu-fallback", "driver-too-old", "gpu-unsupported")

# This is all that the folder remembers. A forked child keeps it, as it has the same libraries, and
# gets a new lock.
_lock = threading.RLock()
_loaded: dict[LibraryRequest, Resolution] = {}
_reserved: list[Resolution] = []


def resolve(request: LibraryRequest) -> Resolution:
    """Search for the libraries of a request, without loading them."""
    with _lock:
        _load_reserved()  # Otherwise the search could find half of a family in the process.
        host = loader.this_host()
        return _with_restart_problems(_search(request, host))


def loaded_or_resolved(request: LibraryRequest) -> Resolution:
    """Return the libraries that have been loaded or reserved for a request, or search for them."""
    with _lock:
        if _reserved and _reserved[0].request == request:
            return _reserved[0]
        # A provider that is in the process goes on using the libraries that were chosen for it.
        if _is_outdated(request) and not loader.is_loaded(_loaded[request].ort.provider):
            del _loaded[request]
        return _loaded.get(request) or resolve(request)


def reserve(request: LibraryRequest) -> Resolution:
    """Choose the libraries for a request, and promise to load them if nothing is wrong with them.

    After that, any thread may pass the result to `load_files`. No other request can load a copy
    that conflicts, because each search begins by loading what has been reserved.
    """
    with _lock:
        resolution = loaded_or_resolved(request)
        if not resolution.problems and request not in _loaded:
            _reserved[:] = [resolution]
        return resolution


def is_loaded(request: LibraryRequest) -> bool:
    """Return whether all the libraries of a request have been loaded."""
    return request in _loaded


def preload(request: LibraryRequest, *, despite_problems: bool) -> Resolution:
    """Choose and load the libraries for a request, and return the resolution as it turned out."""
    with _lock:
        resolution = loaded_or_resolved(request)
        if resolution.blocking_problems and not despite_problems:
            return resolution  # A load cannot be undone, so this leaves room for a second try.
        return load(resolution)


def load(resolution: Resolution) -> Resolution:
    """Load the libraries that have been chosen, and return the resolution as it turned out."""
    with _lock:
        _load_reserved()
        if resolution.request in _loaded:
            return _loaded[resolution.request]
        loaded = _with_restart_problems(load_files(resolution))
        _record(loaded)
        return loaded


def load_for_import(request: LibraryRequest) -> Resolution:
    """Load only what ONNX Runtime's extension module links, as 1.27's does the CUDA runtime."""
    with _lock:
        resolution = loaded_or_resolved(request)
        names = set(resolution.ort.linked_by_extension)
        for file in reversed(resolution.files):  # Each file then comes before those that it links.
            if file.name in names:
                names.update(file.needed)
        files = tuple(file for file in resolution.files if file.name in names)
        return load_files(resolution._replace(files=files))


def load_files(resolution: Resolution) -> Resolution:
    """Load a resolution's files. Return it without those that failed, and with any new problem.

    This records and logs nothing, so a background task may call it. Loading a file again is quick.
    """
    left_out: set[str] = set()
    notes: list[str] = []
    problems: list[Problem] = []
    with loader.lock:
        for file in resolution.files:
            if file.source == ALREADY_LOADED:
                continue
            if problems or left_out.intersection(file.needed):
                left_out.add(file.name)  # The loader would fill the gap with a copy of its own.
                continue
            try:
                _load_file(file, resolution.host)
            except Failure as failure:
                left_out.add(file.name)
                # Preloading needs no driver. If one is needed later, its own check will say so.
                if file.required and not failure.problem.code.startswith("driver-"):
                    culprits = failure.problem.culprits or (libraries.family_of(file.name),)
                    problems.append(failure.problem._replace(culprits=culprits))
                else:
                    notes.append(f"{file.name} is left out: {failure.problem.summary}")
        files = tuple(file for file in resolution.files if file.name not in left_out)
        problems = problems or _mixed_cudnn_problems(files)

    plan = resolution.plan
    return resolution._replace(
        files=files,
        plan=plan._replace(libraries=to_libraries(files), notes=(*plan.notes, *notes)),
        problems=root_cause_first([*resolution.problems, *problems]),
    )


def replace_if_restart_needed(problem: Problem, request: LibraryRequest) -> Problem:
    """Return "restart-needed" if the files have been fixed under this process, else the problem."""
    is_from_new_files = problem.predicted and not _is_outdated(request)
    may_be_old_code = problem.code in CODES_OF_STALE_CODE and not is_from_new_files
    if not may_be_old_code and problem.code not in LIBRARY_CODES:
        return problem
    from ortboot._libraries import restart

    fresh_host = loader.this_host().in_a_fresh_process()
    outdated = restart.problem_after_changes(ort_install.installed(fresh_host))
    if outdated is None or _search(request, fresh_host).problems:
        return problem
    return outdated.with_evidence(f"With the old ones: {problem.summary}")


def _is_outdated(request: LibraryRequest) -> bool:
    """Return whether ONNX Runtime has been reinstalled since a request's libraries were loaded."""
    loaded = _loaded.get(request)
    return loaded is not None and ort_install.file_stamp(loaded.ort.provider) != loaded.ort.stamp


def _search(request: LibraryRequest, host: Host) -> Resolution:
    """Search the files, and pass over those of torch's libraries that this machine cannot run."""
    usual = resolver.resolve(request, host, ort_install.installed(host))
    if not usual.borrowed_torch_cuda:
        return usual
    from ortboot._gpu import query
    from ortboot._gpu.target import this_python
    from ortboot._libraries import torch_libraries

    # Every start-up beside torch comes here, so the machine is asked no more than is needed.
    target = this_python(host)
    if usual.borrowed_torch_cuda > usual.ort.cuda:
        target = target._replace(driver=query.driver_only())
    runs_torch = target.driver_runs(usual.borrowed_torch_cuda)
    needs_gpus = runs_torch and torch_libraries.choice_depends_on_gpu(usual)
    if needs_gpus:
        target = query.machine_and_gpus()
    return torch_libraries.skip_unusable(usual, target)


def _with_restart_problems(resolution: Resolution) -> Resolution:
    problems = [replace_if_restart_needed(each, resolution.request) for each in resolution.problems]
    return resolution._replace(problems=tuple(dict.fromkeys(problems)))


def _load_reserved() -> None:
    """Finish loading what has been reserved. This waits for a task that is doing the same."""
    if _reserved:
        loaded = load_files(_reserved[0])
        _reserved.clear()
        if not loaded.problems:  # Otherwise, whoever needs these files tries again and is told.
            _record(loaded)


def _load_file(file: LibraryFile, host: Host) -> None:
    if libraries.DRIVER_NAMES.get(host.system) in file.needed:  # One part of cuDNN 9.28 links it.
        from ortboot._gpu import driver

        driver.open_library()
    loader.load(file.path)


def _record(loaded: Resolution) -> None:
    """Log what has been loaded, and remember it if it is sound."""
    _make_global_for_old_releases(loaded)
    for library in loaded.plan.libraries:
        log(f"{library.name} is {library.path} ({library.source})")
    for path, reason in loaded.plan.rejected:
        log(f"{path} {reason}.")
    for note in loaded.plan.notes:
        log(note)
    for problem in loaded.waived:
        warn(RuntimeWarning(waiver_note(problem)))
    if not loaded.problems:
        _loaded[loaded.request] = loaded


def _make_global_for_old_releases(loaded: Resolution) -> None:
    """Do what ONNX Runtime 1.11 to 1.15 do on import, which may have come too early to succeed.

    Their provider does not link its libraries. Unless those are global and have been asked for by
    name, the dynamic loader ends the process.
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


def _mixed_cudnn_problems(files: Sequence[LibraryFile]) -> list[Problem]:
    """Report parts of different cuDNN releases, which link together but fail on some operators.

    This asks the loaded parts, which may be older than their files. To look the same symbols up in
    the files would also hold up each start, as one part of cuDNN 8 has 40,000 of them.
    """
    path_by_release = {_cudnn_release(file): file.path for file in files}
    path_by_release.pop(None, None)
    if len(path_by_release) <= 1:
        return []
    evidence = tuple(f"{path} is {release}." for release, path in path_by_release.items())
    summary = "cuDNN has parts of different releases."
    return [Problem("library-mismatch", summary, evidence, culprits=("cudnn",))]


def _cudnn_release(file: LibraryFile) -> str | None:
    """Read the release that a loaded part of cuDNN exports, without running any of its code."""
    symbol = libraries.CUDNN_RELEASE_SYMBOLS.get(libraries.stem_of(file.name))
    if symbol is None:
        return None
    try:
        patch, minor, major = (ctypes.c_ubyte * 3).in_dll(ctypes.CDLL(file.path), symbol)
    except (OSError, ValueError):
        return None
    # The bytes are not documented, so they are believed only if they agree with the file's name.
    return f"{major}.{minor}.{patch}" if major == libraries.major_of(file.name) else None


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
