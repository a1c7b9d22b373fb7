"""Patching ONNX Runtime once a program has imported it.

The import is left to the program, which may first set variables for ONNX Runtime or NumPy, or may
never use it at all.
"""

from __future__ import annotations

import sys
from typing import Any

from ortboot._advice.explain import ExplainFailures, errors_for
from ortboot._errors import warn
from ortboot._libraries import load
from ortboot._ort import settings


def patch_when_imported() -> None:
    """Put the current settings into force as soon as onnxruntime has been imported."""
    if "onnxruntime" in sys.modules:
        _patch()
    else:
        sys.meta_path.insert(0, _PatchOnImport())


def preload() -> None:
    """Load whatever libraries the current settings call for, and report no problem yet."""
    chosen = settings.in_force()
    with ExplainFailures(chosen.libraries):
        if chosen.rule_out_gpu:
            load.load_for_import(chosen.libraries)
        else:
            load.preload(chosen.libraries, despite_problems=True)


class _PatchOnImport:
    """An import finder that preloads before the import of onnxruntime, and patches after it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Return the usual spec of onnxruntime, with a loader that goes on to patch the module."""
        if name != "onnxruntime":
            return None
        spec = self._ask_other_finders(name, path, target)
        if spec is None or not spec.origin:  # A namespace package has no code to execute.
            return spec
        exec_module = spec.loader.exec_module

        def exec_and_patch(module: Any) -> None:
            if module.__name__ != name:  # Some loaders serve many modules.
                exec_module(module)
                return
            preload()
            try:
                exec_module(module)
            except ImportError:
                # It stays an ImportError, as some programs catch that and do without.
                _warn_of_failed_import()
                raise
            if hasattr(module, "InferenceSession"):
                _patch()
            else:
                _warn_of_failed_import()

        spec.loader.exec_module = exec_and_patch
        return spec

    def _ask_other_finders(self, name: str, path: Any, target: Any) -> Any:
        """Return the spec that the import would have found without this finder, or None."""
        for finder in list(sys.meta_path):
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec:
                    return spec
        return None


def _patch() -> None:
    from ortboot._patch import wrappers  # Many a Python never uses ONNX Runtime.

    if settings.current is not None:
        wrappers.install(settings.current)


def _warn_of_failed_import() -> None:
    """Warn with the cause and the fix, if the installed files show why the import has failed."""
    libraries = settings.in_force().libraries
    with ExplainFailures(libraries):
        errors = errors_for(load.resolve(libraries).blocking_problems, libraries)
    if errors:
        warn(RuntimeWarning(f"ONNX Runtime cannot be imported: {errors[0]}"))
