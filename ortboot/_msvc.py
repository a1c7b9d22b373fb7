"""Whether Windows has a Visual C++ runtime that ONNX Runtime can use."""

from __future__ import annotations

import os

from . import _binary
from ._binary._pe import file_version
from ._errors import OrtbootError, error
from ._host import Host
from ._runtime import Runtime

# Code linked by this toolset or a later one crashes in std::mutex on any earlier runtime.
BREAKING_TOOLSET = (14, 40)
INSTALL = "winget install --exact --id Microsoft.VCRedist.2015+.x64"


def check(runtime: Runtime, host: Host) -> OrtbootError | None:
    provider = _binary.read(runtime.provider)
    system = host.env.get("SYSTEMROOT", "C:\\Windows")
    folders = [
        os.path.dirname(runtime.provider),
        os.path.dirname(host.executable),
        *host.prefixes,
        *(os.path.join(prefix, "Library", "bin") for prefix in host.prefixes),
        host.bundle,
        os.path.join(system, "System32"),
    ]
    for name in map(str.lower, provider.needed):
        if not name.startswith(("msvcp140", "vcruntime140")):
            continue
        loaded = [path for path in host.loaded if os.path.basename(path).lower() == name]
        on_disk = (os.path.join(folder, name) for folder in folders if folder)
        path = next(iter(loaded), "") or next(filter(os.path.exists, on_disk), "")
        if not path:
            return _problem(f"{runtime} needs {name}, of the Visual C++ runtime; it was not found.")
        if name == "msvcp140.dll" and provider.linker >= BREAKING_TOOLSET:
            try:
                version = file_version(path)
            except _binary.BinaryError as cause:
                return _problem(f"{path} {cause}.")
            if version and version < BREAKING_TOOLSET:
                return _problem(
                    f"{runtime} needs the Visual C++ runtime 14.40 or later, "
                    f"but {path} is {'.'.join(map(str, version))}.",
                    "If a package such as PyQt5 loaded it, import onnxruntime before that package."
                    if loaded
                    else "",
                )
    return None


def _problem(summary: str, *evidence: str) -> OrtbootError:
    return error("ort-incompatible", summary, *evidence, fix=[INSTALL], predicted=True)
