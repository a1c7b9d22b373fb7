"""Whether ONNX Runtime and cuDNN hold any code that a GPU can run."""

from __future__ import annotations

from . import _binary, _catalog
from ._driver import Gpu
from ._errors import OrtbootError, error
from ._preload import Survey

# The part of each cuDNN major that has kernels for every GPU the release supports.
CUDNN_KERNELS = ("cudnn_ops", "cudnn_ops_infer")


def check(found: Survey, gpu: Gpu) -> OrtbootError | None:
    holders = [(str(found.runtime), found.runtime.provider, ())] + [
        ("This cuDNN", file.path, ("cudnn",))
        for file in found.files
        if _catalog.split(file.name).stem in CUDNN_KERNELS
    ]
    for name, path, families in holders if gpu.arch else ():
        offered = _useless_code(path, gpu.arch)
        if offered:
            return error(
                "gpu-unsupported",
                f"{name} has no code for {gpu}.",
                f"{path} has {', '.join(map(str, offered))}.",
                families=families,
                predicted=True,
            )
    return None


def _useless_code(path: str, arch: int) -> list[_binary.Target]:
    """All of a library's targets if none runs on the GPU. Empty if one does, or in doubt."""
    seen = set()
    try:
        for target in _binary.gpu_code(path):
            if target.runs_on(arch):
                return []
            seen.add(target)
    except _binary.BinaryError:
        return []
    return sorted(seen)
