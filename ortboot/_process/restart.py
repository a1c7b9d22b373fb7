"""Noticing that a fix has been run under a live process, as in a notebook."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Iterator

from ortboot._data.libraries import family_of
from ortboot._data.providers import CUDA
from ortboot._errors import LIBRARY_CODES, Problem, restart_needed
from ortboot._process.libraries import for_this_machine
from ortboot._system import modules, ort_install
from ortboot._system.ort_install import BUILD_INFO, OrtInstall

if TYPE_CHECKING:
    from ortboot._libraries.plan import LibraryRequest
    from ortboot._process.state import Process

# What old code in the process can cause. A prediction of the last two is made from the new files.
SEEN_IN_THE_PROCESS = ("smoke-failed", "cpu-fallback", "driver-too-old", "gpu-unsupported")


def problems(process: Process, ort: OrtInstall) -> Iterator[Problem]:
    """Whether the imported ONNX Runtime is certain to fail, or to crash, with the new files."""
    module = modules.attributes("onnxruntime")
    if not ort.provider or "get_available_providers" not in module:
        return
    if CUDA in module["get_available_providers"]():
        has_other_version = module.get("__version__") != ort.version
        # With the provider that it came with in the process, the old release goes on working.
        if not has_other_version or os.path.realpath(ort.provider) in process.loader.loaded():
            return
    changes = _changes_to_ort(process, ort)
    if changes:
        yield restart_needed(*changes)


def in_place_of(problem: Problem, process: Process, request: LibraryRequest) -> Problem:
    """The problem, unless the files are right now and only this process is behind them."""
    was_seen = problem.code in SEEN_IN_THE_PROCESS and not problem.predicted
    if not was_seen and problem.code not in LIBRARY_CODES:
        return problem
    fresh = process.host().in_a_fresh_process()
    ort = ort_install.installed(fresh)
    libraries = [path for path in process.loader.replaced() if family_of(os.path.basename(path))]
    changes = _changes_to_ort(process, ort) + [_replaced(path) for path in libraries[:1]]
    if not changes or for_this_machine(process, request, fresh).problems:
        return problem
    return restart_needed(*changes).with_evidence(f"With the old ones: {problem.summary}")


def _changes_to_ort(process: Process, ort: OrtInstall) -> list[str]:
    module = modules.attributes("onnxruntime")
    if "__version__" not in module or not ort.extension:
        return []
    on_disk = {
        "__version__": modules.version_on_disk("onnxruntime"),
        "package_name": modules.assigned_string(os.path.join(ort.capi, BUILD_INFO), "package_name"),
    }
    for name, installed in on_disk.items():
        imported = module.get(name)
        if imported and installed and imported != installed:
            return [f"ONNX Runtime is imported as {imported}, but installed as {installed}."]
    capi = os.path.realpath(ort.capi)
    own_files = [path for path in process.loader.replaced() if os.path.dirname(path) == capi]
    return [_replaced(path) for path in own_files[:1]]


def _replaced(path: str) -> str:
    return f"{path} has been replaced since it was loaded."
