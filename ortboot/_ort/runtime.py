"""Importing ONNX Runtime, and checking that it offers CUDA.

CUDA is built in, or else it is a plugin, which is registered and then lists its own devices:
https://onnxruntime.ai/docs/execution-providers/plugin-ep-libraries/usage.html
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Iterable, cast

from ortboot._data.providers import CUDA, PLUGIN_OPTIONS, is_plugin_only_option
from ortboot._data.releases import FIRST_FOR_THE_CUDA_PLUGIN
from ortboot._errors import ORT_CODES, Failure, Problem, log, warn
from ortboot._libraries.plan import Resolution
from ortboot._system import limits, loader, modules
from ortboot._system.ort_install import OrtInstall, release_of
from ortboot._system.signals import defer_signals

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort

CANNOT_RUN_AT_ALL = ("ort-missing", "ort-incompatible")
NUMPY_PHRASES = ("_ARRAY_API", "numpy", "API version")


def is_imported() -> bool:
    """Return whether ONNX Runtime has been imported, without waking a lazy module."""
    return "InferenceSession" in modules.attributes("onnxruntime")


def imported() -> Ort:
    """Return ONNX Runtime. Call `import_ort` first, which explains why an import fails."""
    return cast("Ort", sys.modules.get("onnxruntime") or __import__("onnxruntime"))


def release() -> tuple[int, ...]:
    """Return the major and the minor of the imported ONNX Runtime."""
    return release_of(imported().__version__)


def import_numpy() -> None:
    """Import NumPy. If that fails, so will ONNX Runtime's import, which reports the error."""
    if is_imported():
        return
    with defer_signals():
        try:
            import numpy  # noqa: F401
        except Exception as error:
            log(f"NumPy cannot be imported: {error}")


def import_ort(loaded: Resolution) -> None:
    """Import ONNX Runtime, even if the GPU is of no use. Raise if it cannot run at all."""
    for problem in loaded.problems:
        if problem.code in CANNOT_RUN_AT_ALL or "numpy" in problem.culprits:
            raise Failure(problem)
    if is_imported():  # An import statement would wait for a hook that is still in that import.
        return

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


def require_cuda(install: OrtInstall, device_id: int) -> None:
    """Check that the imported module has the CUDA provider that its files showed."""
    offered = imported().get_available_providers()
    if install.uses_plugin:
        _register_plugin(install.provider)
        _require_plugin_device(device_id)
    elif CUDA not in offered and _has_bundled_plugin():
        # ONNX Runtime tried this on import, which was before the libraries had been loaded.
        _register_plugin(install.provider)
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


def _has_bundled_plugin() -> bool:
    """Return whether this is a GPU build whose own CUDA provider is a plugin."""
    ort = imported()
    return hasattr(ort, "get_build_info") and "cuda-plugin-ep=" in ort.get_build_info()


def uses_plugin() -> bool:
    """Return whether a session that asks for CUDA will get a plugin."""
    # An older GPU build takes the name of CUDA for its own provider.
    return _has_bundled_plugin() or (
        release() >= FIRST_FOR_THE_CUDA_PLUGIN and bool(_plugin_gpus())
    )


def _register_plugin(path: str) -> None:
    """Register the plugin, unless that has been done. It starts the driver to list the GPUs."""
    if _plugin_gpus():
        return
    with defer_signals():
        try:
            imported().register_execution_provider_library(CUDA, path)
        except Exception as error:
            if "already registered" not in str(error).lower():
                summary = "ONNX Runtime's CUDA plugin cannot be registered."
                problem = Problem("cpu-fallback", summary, (str(error),))
                raise Failure(problem) from error


def _require_plugin_device(device_id: int) -> None:
    """Raise a Failure unless the registered plugin offers that GPU."""
    offered = _plugin_gpus()
    if str(device_id) not in offered:
        summary = f"The driver has GPU {device_id}, but the CUDA plugin does not offer it."
        evidence = f"It offers {', '.join(f'GPU {number}' for number in offered) or 'none'}."
        raise Failure(Problem("cpu-fallback", summary, (evidence,)))


def warn_of_unread_options(names: Iterable[str]) -> None:
    """Warn of options that the plugin may ignore. It echoes them all, so none can be read back."""
    unread = [name for name in names if name not in PLUGIN_OPTIONS]
    listed = ", ".join(name for name in unread if not is_plugin_only_option(name))
    if listed:
        message = f"The CUDA plugin is not known to read {listed}, and may ignore that."
        warn(RuntimeWarning(f"{message} onnxruntime-gpu's own provider confirms its options."))


def _plugin_gpus() -> list[str]:
    """Return CUDA's number for each GPU that a registered plugin offers."""
    ort = imported()
    listed = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else ()
    numbers = (each.ep_options.get("device_id", "0") for each in listed if each.ep_name == CUDA)
    return list(dict.fromkeys(numbers))
