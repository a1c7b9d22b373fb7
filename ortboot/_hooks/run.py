"""Preloading and patching in a program that knows nothing of ortboot.

`ortboot run` puts the folder `site` on PYTHONPATH. Its `sitecustomize` then reaches the program
and its Python workers, and calls `activate`.
"""

from __future__ import annotations

import os
import sys
from typing import Any, Mapping

from ortboot._api.preload import preload, resolve
from ortboot._log import warn

VARIABLE = "ORTBOOT_RUN"  # "<device id or nothing>,<1 to override the CPU or nothing>"


def environment(
    env: Mapping[str, str], device_id: int | None, override_cpu: bool
) -> dict[str, str]:
    """`env`, with what makes a Python that starts in it call `activate`."""
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
    if env.get("PYTHONPATH"):
        path += os.pathsep + env["PYTHONPATH"]
    device = "" if device_id is None else str(device_id)
    override = "1" if override_cpu else ""
    return {**env, "PYTHONPATH": path, VARIABLE: f"{device},{override}"}


def activate() -> None:
    preload(strict=False)
    if "onnxruntime" in sys.modules:
        _patch()
    else:
        sys.meta_path.insert(0, _PatchOnImport())


def _patch() -> None:
    from ortboot._api.patch import patch

    device, _, override = os.environ.get(VARIABLE, "").partition(",")
    patch(int(device) if device else None, override_cpu=bool(override))


def _explain_failed_import() -> None:
    problems = resolve().problems
    if problems:
        warn(RuntimeWarning(f"ONNX Runtime cannot be imported: {problems[0]}"))


class _PatchOnImport:
    """Leaves the import of ORT and NumPy to the program, which may first set variables for them."""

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
                _patch()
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
