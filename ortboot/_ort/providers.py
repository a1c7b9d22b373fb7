"""Importing ONNX Runtime, and seeing that it offers CUDA."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, cast

from ortboot._data.providers import CUDA
from ortboot._errors import ORT_CODES, Failure, Problem, log
from ortboot._libraries.plan import Resolution
from ortboot._ort import plugins
from ortboot._system import limits, modules
from ortboot._system.ort_install import OrtInstall

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort

CANNOT_RUN_AT_ALL = ("ort-missing", "ort-incompatible")
NUMPY_PHRASES = ("_ARRAY_API", "numpy", "API version")


def is_imported() -> bool:
    return "InferenceSession" in modules.attributes("onnxruntime")


def import_numpy() -> None:
    try:
        import numpy  # noqa: F401
    except Exception as cause:
        log(f"NumPy cannot be imported: {cause}")  # ORT's import will say so too


def import_ort(loaded: Resolution) -> Ort:
    """Import it even if the GPU is of no use. Raises if it cannot run on the CPU either."""
    for problem in loaded.problems:
        if problem.code in CANNOT_RUN_AT_ALL or "numpy" in problem.culprits:
            raise Failure(problem)
    if is_imported():  # an import statement would wait for a hook that is still in that import
        return cast("Ort", sys.modules["onnxruntime"])
    # ORT enters NumPy by a submodule, which breaks it if another thread is importing it too.
    import_numpy()
    try:
        import onnxruntime

        is_whole = hasattr(onnxruntime, "InferenceSession")  # which also wakes a lazy module
    except Exception as cause:
        raise Failure(_known_cause(loaded) or _import_problem(loaded.ort, cause)) from cause
    if not is_whole:
        summary = f"The onnxruntime in {loaded.ort.folder} has no InferenceSession."
        raise Failure(_known_cause(loaded) or Problem("ort-conflict", summary))
    return cast("Ort", onnxruntime)


def require_cuda(ort: Ort, install: OrtInstall, device_id: int) -> None:
    """The files said that there is a CUDA provider; see that the imported module agrees."""
    offered = ort.get_available_providers()
    if install.uses_plugin:
        plugins.register(ort, install.provider)
        plugins.require_device(ort, device_id)
    elif CUDA not in offered and plugins.is_bundled(ort):
        plugins.register(ort, install.provider)  # ORT tried on import, before the libraries came
    elif CUDA not in offered:
        summary = f"{install} does not offer CUDA; a build without it has overwritten this one."
        raise Failure(Problem("ort-conflict", summary, (f"It offers {', '.join(offered)}.",)))


def _known_cause(loaded: Resolution) -> Problem | None:
    """The problem with the files that explains a failed import, if one does."""
    if not loaded.problems:
        return None
    root_cause = loaded.problems[0]
    if root_cause.code == "ort-cpu-only":  # which keeps no one from importing it
        return None
    is_about_ort = root_cause.code in ORT_CODES or not loaded.ort.provider
    return root_cause if is_about_ort or loaded.ort.linked_by_extension else None


def _import_problem(install: OrtInstall, cause: Exception) -> Problem:
    said = f"{type(cause).__name__}: {cause}".rstrip(": ")
    limit = limits.from_message(said, getattr(cause, "path", None) or install.extension)
    if limit and limits.NO_EXECUTABLE_STACK in said:  # it is the release that does not fit
        return limit._replace(code="ort-incompatible").with_evidence(said)
    if limit:
        return limit.with_evidence(said)
    if isinstance(cause, PermissionError) and cause.filename:
        return limits.permission_denied(cause.filename)

    problem = Problem("ort-incompatible", f"{install} cannot be imported.")
    if "GLIBC" in said:
        problem = problem.with_evidence("It needs a newer C library than this system has.")
    if any(phrase in said for phrase in NUMPY_PHRASES):
        problem = problem._replace(culprits=("numpy",))
    return problem.with_evidence(said)
