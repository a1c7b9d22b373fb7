"""Noticing that the installation has been changed under a live process, as in a notebook."""

from __future__ import annotations

import os

from ortboot._data.libraries import family_of
from ortboot._data.providers import CUDA
from ortboot._errors import Problem, restart_needed
from ortboot._system import loader, modules
from ortboot._system.ort_install import BUILD_INFO, OrtInstall


def problems(ort: OrtInstall) -> list[Problem]:
    """Report an imported ONNX Runtime that is certain to fail, or to crash, with the new files."""
    module = modules.attributes("onnxruntime")
    if not ort.provider or "get_available_providers" not in module:
        return []
    if CUDA in module["get_available_providers"]():
        has_same_version = module.get("__version__") == ort.version
        # An old release goes on working if the provider that it came with is in the process.
        if has_same_version or loader.is_loaded(ort.provider):
            return []
    changes = _changes_to_ort(ort)
    return [restart_needed(*changes)] if changes else []


def problem_after_changes(ort: OrtInstall) -> Problem | None:
    """Report any ONNX Runtime or NVIDIA library in this process that is no longer on the disk."""
    libraries = [path for path in loader.replaced_paths() if family_of(os.path.basename(path))]
    changes = _changes_to_ort(ort) + _first_replaced(libraries)
    return restart_needed(*changes) if changes else None


def _changes_to_ort(ort: OrtInstall) -> list[str]:
    """Return a sentence on how the imported ONNX Runtime differs from the installed one, if so."""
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
    return _first_replaced(
        [path for path in loader.replaced_paths() if os.path.dirname(path) == capi]
    )


def _first_replaced(paths: list[str]) -> list[str]:
    return [f"{path} has been replaced since it was loaded." for path in paths[:1]]
