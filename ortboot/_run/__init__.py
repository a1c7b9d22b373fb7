"""`ortboot run`: preload and patch in a program that knows nothing of ortboot.

The program gets a fresh interpreter, so its arguments, `__main__` and exit status are Python's
own. This folder goes on PYTHONPATH, where `sitecustomize` reaches it and its Python workers.
"""

from __future__ import annotations

import os
import sys
from typing import Any, Sequence

VARIABLE = "ORTBOOT_RUN"  # "<device id or nothing>,<1 to override the CPU or nothing>"


def launch(arguments: Sequence[str], device_id: int | None, override_cpu: bool) -> int:
    import signal
    import subprocess

    path = [os.path.dirname(os.path.abspath(__file__)), os.environ.get("PYTHONPATH", "")]
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        VARIABLE: f"{'' if device_id is None else device_id},{'1' * override_cpu}",
    }
    command = [sys.executable, *arguments]
    if sys.platform != "win32":
        os.execve(sys.executable, command, env)
    # Windows has no exec. Ctrl-C reaches both processes, and is the program's to handle.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command, env=env)


def activate() -> None:
    from .._preload import preload

    preload(strict=False)
    if "onnxruntime" in sys.modules:
        _patch()
    else:
        sys.meta_path.insert(0, _PatchOnImport())


def _patch() -> None:
    from .._patch import patch

    device, _, override = os.environ.get(VARIABLE, "").partition(",")
    patch(int(device) if device else None, override_cpu=bool(override))


def _explain() -> None:
    from .._errors import warn
    from .._preload import resolve

    for problem in resolve().problems[:1]:
        warn(RuntimeWarning(f"ONNX Runtime cannot be imported: {problem}"))


class _PatchOnImport:
    """Leaves the import of ORT and NumPy to the program, which may first set variables for them."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "onnxruntime":
            return None
        finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                try:
                    execute(module)
                except ImportError:  # left as it is, for programs that can do without
                    _explain()
                    raise
                if module.__name__ == name:  # some loaders serve many modules
                    _patch()

            spec.loader.exec_module = execute_and_patch
        return spec
