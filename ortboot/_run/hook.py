"""Preloading and patching in a program that knows nothing of ortboot.

`ortboot run` puts the folder `site` on PYTHONPATH. Its `sitecustomize` then reaches the program
and its Python workers, and calls `activate`. For a Python that has lost or ignores that variable,
an installed ortboot.pth puts the folder back.
"""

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

# Each Python reads these with its own release of ortboot, so their forms must not change.
VARIABLE = "ORTBOOT_RUN"  # "<device or nothing>,<1 to override the CPU or nothing>"
MORE_ARGUMENTS = "ORTBOOT_RUN_ARGUMENTS"  # JSON, with provider_options and fallback
PREFIX = "ORTBOOT_RUN_PREFIX"  # of the environment whose programs are to be patched


class Settings(NamedTuple):
    """Arguments of `patch`."""

    device_id: int | str | None
    override_cpu: bool
    provider_options: Mapping[str, str]
    fallback: Literal["cpu"] | None


def environment(env: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """`env`, with what makes a Python that starts in it call `activate`."""
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    if env.get("PYTHONPATH"):
        path += os.pathsep + env["PYTHONPATH"]
    device = "" if settings.device_id is None else str(settings.device_id)
    override = "1" if settings.override_cpu else ""
    more = {"provider_options": settings.provider_options, "fallback": settings.fallback}
    return {
        **env,
        "PYTHONPATH": path,
        VARIABLE: f"{device},{override}",
        MORE_ARGUMENTS: json.dumps(more),
        PREFIX: sys.prefix,
    }


def activate() -> None:
    # Two copies of ortboot may each have put their `site` on the path.
    if any(isinstance(finder, _PatchOnImport) for finder in sys.meta_path):
        return
    settings = _settings_in(os.environ)  # now, as the program may clear its variables
    sys.meta_path.insert(0, _PatchOnImport(settings))
    # Not preload(), which would plan a fix for each problem in each Python that starts.
    with ExplainFailures():
        load.preload(LibraryRequest(), despite_problems=True)
    if "onnxruntime" in sys.modules:
        _patch(settings)


def _settings_in(env: Mapping[str, str]) -> Settings:
    device, _, override = env.get(VARIABLE, "").partition(",")
    more = json.loads(env.get(MORE_ARGUMENTS, "{}"))
    options, fallback = more.get("provider_options", {}), more.get("fallback")
    return Settings(device or None, bool(override), options, fallback)


def _patch(settings: Settings) -> None:
    from ortboot._patch import patch

    patch(**settings._asdict())


def _explain_failed_import() -> None:
    problems = resolve().problems
    if problems:
        warn(RuntimeWarning(f"ONNX Runtime cannot be imported: {problems[0]}"))


class _PatchOnImport:
    """Leaves the import of ORT and NumPy to the program, which may first set variables for them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "onnxruntime":
            return None
        spec = self._ask_the_other_finders(name, path, target)
        if spec is None or not spec.origin:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            try:
                execute(module)
            except ImportError:  # left as it is, for programs that can do without
                _explain_failed_import()
                raise
            if module.__name__ != name:  # some loaders serve many modules
                return
            if hasattr(module, "InferenceSession"):
                _patch(self._settings)
            else:
                _explain_failed_import()

        spec.loader.exec_module = execute_and_patch
        return spec

    def _ask_the_other_finders(self, name: str, path: Any, target: Any) -> Any:
        for finder in list(sys.meta_path):
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec:
                    return spec
        return None
