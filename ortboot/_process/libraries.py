"""Resolving and loading the libraries, once for each request."""

from __future__ import annotations

import functools
from typing import Callable

from ortboot._cuda import loading
from ortboot._errors import log, waiver_note, warn
from ortboot._libraries import resolver
from ortboot._libraries.plan import LibraryRequest, Resolution
from ortboot._process.interrupts import undisturbed
from ortboot._process.jobs import Job
from ortboot._process.state import Process
from ortboot._system import ort_install
from ortboot._system.host import Host


def resolve(process: Process, request: LibraryRequest) -> Resolution:
    wait_for_background_load(process)  # or it would see half of a family in the process

    def read_the_files() -> Resolution:
        return _unless_cured(process, for_this_machine(process, request, process.host()))

    return undisturbed(process, read_the_files)


def for_this_machine(process: Process, request: LibraryRequest, host: Host) -> Resolution:
    usual = resolver.resolve(request, host, ort_install.installed(host))
    if not usual.borrowed_torch_cuda:
        return usual
    from ortboot._process import survey

    return survey.with_torch_giving_way(process, usual)


def loaded_or_resolved(process: Process, request: LibraryRequest) -> Resolution:
    with process.lock:
        _adopt_background_load(process)
        loaded = process.loaded.get(request)
        # A fix may have replaced ONNX Runtime. A process that works is left to work.
        is_outdated = loaded and ort_install.file_stamp(loaded.ort.provider) != loaded.ort.stamp
        if is_outdated and not process.has_checked(request):
            del process.loaded[request]
        return process.loaded.get(request) or resolve(process, request)


def preload(process: Process, request: LibraryRequest, *, despite_problems: bool) -> Resolution:
    with process.lock:
        resolution = loaded_or_resolved(process, request)
        if resolution.blocking_problems and not despite_problems:
            return resolution  # a load cannot be undone, so this leaves room for a second try
        return load(process, resolution)


def load(process: Process, resolution: Resolution) -> Resolution:
    """Returns the resolution as it turned out."""
    with process.lock:
        _adopt_background_load(process)
        if resolution.request in process.loaded:
            return process.loaded[resolution.request]
        loaded = _load_files(process, resolution)
        if loaded.problems:
            loaded = undisturbed(process, functools.partial(_unless_cured, process, loaded))
        _record(process, loaded)
        return loaded


def load_for_import(process: Process, request: LibraryRequest) -> Resolution:
    """Only what the extension module links, as that of 1.27 does the CUDA runtime."""
    with process.lock:
        resolution = loaded_or_resolved(process, request)
        names = set(resolution.ort.linked_by_extension)
        for file in reversed(resolution.files):  # each comes before those that it links
            if file.name in names:
                names.update(file.needed)
        files = tuple(file for file in resolution.files if file.name in names)
        return _load_files(process, resolution._replace(files=files))


def load_in_background(
    process: Process, resolution: Resolution, wait: Callable[[], None] | None = None
) -> None:
    """Hold `process.lock` from `loaded_or_resolved` until this has returned."""

    def wait_and_load() -> Resolution:
        if wait:
            wait()
        return _load_files(process, resolution)

    _ = process.driver  # made now, as the job must not import: an import may be waiting for it
    process.background_load = Job("libraries", wait_and_load).start()


def wait_for_background_load(process: Process) -> Resolution | None:
    job = process.background_load
    return job.result_if_any() if job else None


def _load_files(process: Process, resolution: Resolution) -> Resolution:
    """An interrupt can only fall between two files, and the next call goes on from there.

    So this stays in the caller's thread. In the main one, malloc makes it 5% quicker.
    """
    with process.loading:
        return loading.load(
            resolution, process.loader, lambda: undisturbed(process, process.driver.open)
        )


def _unless_cured(process: Process, resolution: Resolution) -> Resolution:
    if not resolution.problems:
        return resolution
    from ortboot._process import restart

    request = resolution.request
    problems = [restart.in_place_of(problem, process, request) for problem in resolution.problems]
    return resolution._replace(problems=tuple(dict.fromkeys(problems)))


def _adopt_background_load(process: Process) -> None:
    loaded = wait_for_background_load(process)
    process.background_load = None
    if loaded and not loaded.problems:  # otherwise whoever needs them tries again, and is told
        _record(process, loaded)


def _record(process: Process, loaded: Resolution) -> None:
    """The part of loading that a job may not do."""
    loading.satisfy_old_releases(loaded)
    for library in loaded.plan.libraries:
        log(f"{library.name} is {library.path} ({library.source})")
    for path, reason in loaded.plan.rejected:
        log(f"{path} {reason}.")
    for note in loaded.plan.notes:
        log(note)
    for problem in loaded.waived:
        warn(RuntimeWarning(waiver_note(problem)))
    if not loaded.problems:
        process.loaded[loaded.request] = loaded
