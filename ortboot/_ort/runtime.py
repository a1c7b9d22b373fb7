"""Importing ONNX Runtime, and checking that it offers CUDA."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, cast

from ortboot._data.providers import CUDA
from ortboot._errors import ORT_CODES, Failure, Problem, log
from ortboot._libraries.plan import Resolution
from ortboot._ort import plugin
from ortboot._system import limits, loader, modules
from ortboot._system.ort_install import OrtInstall
from ortboot._system.signals import defer_signals

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort

CANNOT_RUN_AT_ALL = ("ort-missing", "ort-incompatible")
NUMPY_PHRASES = ("_ARRAY_API", "numpy", "API version")


def is_imported() -> bool:
    """Return whether ONNX Runtime has been imported, without waking a lazy module."""
    return "InferenceSession" in modules.attributes("onnxruntime")


def imported() -> Ort:
    """Return ONNX Runtime, which must have been imported."""
    return cast("Ort", sys.modules["onnxruntime"])


def import_numpy() -> None:
    """Import NumPy. If that fails, so will ONNX Runtime's import, which reports the error."""
    if is_imported():
        return
    with defer_signals():
        try:
            import numpy  # noqa: F401
        except Exception as error:
            log(f"NumPy cannot be imported: {error}")


def import_ort(loaded: Resolution) -> Ort:
    """Import ONNX Runtime, even if the GPU is of no use. Raise if it cannot run at all."""
    for problem in loaded.problems:
        if problem.code in CANNOT_RUN_AT_ALL or "numpy" in problem.culprits:
            raise Failure(problem)
    if is_imported():  # An import statement would wait for a hook that is still in that import.
        return imported()

    # ONNX Runtime enters NumPy by a submodule, which breaks it if another thread is importing it.
    import_numpy()
    with defer_signals():
        try:
            import onnxruntime

            is_whole = hasattr(onnxruntime, "InferenceSession")  # This also wakes a lazy module.
        except Exception as error:
            raise Failure(_known_cause(loaded) or _import_problem(loaded, error)) from error
    if not is_whole:
        summary = f"The onnxruntime in {loaded.ort.folder} has no InferenceSession."
        raise Failure(_known_cause(loaded) or Problem("ort-conflict", summary))
    return cast("Ort", onnxruntime)


def require_cuda(ort: Ort, install: OrtInstall, device_id: int) -> None:
    """Check that the imported module has the CUDA provider that its files showed."""
    offered = ort.get_available_providers()
    if install.uses_plugin:
        plugin.register(ort, install.provider)
        plugin.require_device(ort, device_id)
    elif CUDA not in offered and plugin.is_bundled(ort):
        # ONNX Runtime tried this on import, which was before the libraries had been loaded.
        plugin.register(ort, install.provider)
    elif CUDA not in offered:
        summary = f"{install} does not offer CUDA; a build without it has overwritten this one."
        raise Failure(Problem("ort-conflict", summary, (f"It offers {', '.join(offered)}.",)))


def _known_cause(loaded: Resolution) -> Problem | None:
    """Return the problem with the files that explains a failed import, if there is one."""
    if not loaded.problems:
        return None
    root_cause = loaded.problems[0]
    if root_cause.code == "ort-cpu-only":  # That keeps no one from importing it.
        return None
    is_about_ort = root_cause.code in ORT_CODES or not loaded.ort.provider
    return root_cause if is_about_ort or loaded.ort.linked_by_extension else None


def _import_problem(loaded: Resolution, error: Exception) -> Problem:
    """Interpret the exception with which the import failed."""
    from ortboot._libraries import symbol_versions

    install = loaded.ort
    message = f"{type(error).__name__}: {error}".rstrip(": ")
    limit = limits.from_message(message, getattr(error, "path", None) or install.extension)
    if limit and limits.NO_EXECUTABLE_STACK in message:  # It is the release that does not fit.
        return limit._replace(code="ort-incompatible").with_evidence(message)
    if limit:
        return limit.with_evidence(message)
    if isinstance(error, PermissionError) and error.filename:
        return limits.permission_denied(error.filename)

    too_old = symbol_versions.from_message(message, loaded, loader.loaded_paths())
    if too_old:
        return too_old.with_evidence(message)

    problem = Problem("ort-incompatible", f"{install} cannot be imported.")
    if any(phrase in message for phrase in NUMPY_PHRASES):
        problem = problem._replace(culprits=("numpy",))
    return problem.with_evidence(message)
