"""Preloading and patching in a program that knows nothing of ortboot."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Literal, Mapping, NamedTuple

from ortboot._api import resolve
from ortboot._errors import warn
from ortboot._explain import ExplainFailures
from ortboot._libraries import load
from ortboot._libraries.plan import LibraryRequest

SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


class Settings(NamedTuple):
    """The arguments with which the hook calls `patch`."""

    device_id: int | str | None
    override_cpu: bool
    provider_options: Mapping[str, str]
    fallback: Literal["cpu"] | None
    keep_memory: bool


def add_to_environment(env: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Return a copy of an environment in which every Python calls `activate` as it starts.

    ORTBOOT_RUN holds a JSON object, which site/sitecustomize.py reads. Its "settings" are for
    `activate`. Its "prefix" lets a Python see whether it belongs to the same installation as this.
    """
    python_path = SITE_FOLDER
    if env.get("PYTHONPATH"):
        python_path += os.pathsep + env["PYTHONPATH"]
    value = json.dumps({"prefix": sys.prefix, "settings": settings._asdict()})
    return {**env, "PYTHONPATH": python_path, "ORTBOOT_RUN": value}


def activate(settings: Settings) -> None:
    """Preload the libraries now, and patch ONNX Runtime as soon as the program has imported it.

    The import is left to the program, which may first set variables for ONNX Runtime or NumPy.
    """
    # Two copies of ortboot may each have put their sitecustomize on the path.
    if any(isinstance(finder, _PatchOnImport) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _PatchOnImport(settings))
    # The public `preload` would plan a fix for each problem, in every Python that starts.
    with ExplainFailures():
        load.preload(LibraryRequest(), despite_problems=True)
    if "onnxruntime" in sys.modules:
        _patch(settings)


class _PatchOnImport:
    """An import finder that has `patch` called at the end of the import of onnxruntime."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Return the usual spec of onnxruntime, with a loader that goes on to patch the module."""
        if name != "onnxruntime":
            return None
        spec = self._ask_other_finders(name, path, target)
        if spec is None or not spec.origin:  # A namespace package has no code to execute.
            return spec
        exec_module = spec.loader.exec_module

        def exec_and_patch(module: Any) -> None:
            try:
                exec_module(module)
            except ImportError:
                # It stays an ImportError, as some programs catch that and do without.
                _warn_of_failed_import()
                raise
            if module.__name__ != name:  # Some loaders serve many modules.
                return
            if hasattr(module, "InferenceSession"):
                _patch(self._settings)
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


def _patch(settings: Settings) -> None:
    """Call `patch`, which is imported here because many a Python never uses ONNX Runtime."""
    from ortboot._patch import patch

    patch(**settings._asdict())


def _warn_of_failed_import() -> None:
    """Warn with the cause and the fix, if the installed files show why the import has failed."""
    problems = resolve().problems
    if problems:
        warn(RuntimeWarning(f"ONNX Runtime cannot be imported: {problems[0]}"))
