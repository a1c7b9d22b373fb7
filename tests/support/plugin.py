"""plugin.c, installed as the CUDA plugin's wheel or TensorRT RTX's is, beside ORT's CPU wheel."""

import functools
import shutil
from pathlib import Path

import pytest

from . import machine, native

SOURCE = Path(__file__).with_name("plugin.c").read_text()
# The first takes a plugin only through SessionOptions, and echoes none of its options.
RELEASES = ("1.24.4", "1.32.0")
MODULE = """\
import os
def get_library_path(): return os.path.join(os.path.dirname(__file__), {!r})
"""


@functools.lru_cache(maxsize=None)
def headers():
    """Return the folder of ONNX Runtime's C headers. No wheel has them, so they come from conda."""
    prefix = machine.CACHE / "ort-headers"
    folder = prefix / "include/onnxruntime/core/session"
    with machine.lock("ort-headers"):
        if not folder.exists():
            if not shutil.which("micromamba"):
                pytest.skip("needs micromamba, for ONNX Runtime's headers")
            machine.conda(prefix, "--no-deps", "onnxruntime-cpp=1.24.2=*cpu")
    return folder


def add_cpu_wheel(world, release):
    """Install a release of ONNX Runtime's CPU wheel."""
    if not machine.uv():
        pytest.skip("needs uv")
    machine.install("--python", world.python, "--no-deps", f"onnxruntime=={release}")
    return world


def add_cuda(site, cuda=13, targets=(86,)):
    """Install the CUDA plugin, and return its library's path."""
    files = native.names(cuda)
    needs = [files[stem] for stem in ("cublasLt", "cublas", "cudart")]
    return _add(site / "onnxruntime_ep_cuda", "cuda", needs, native.gpu_code(*targets))


def add_rtx(site, cuda=13):
    """Install TensorRT RTX's plugin with its own CUDA runtime, and return its library's path."""
    folder, runtime = site / "onnxruntime_ep_nv_tensorrt_rtx", native.names(cuda)["cudart"]
    native.library(folder, runtime).rename(folder / f"{runtime}.4.36")
    return _add(folder, "nv_tensorrt_rtx", [runtime])


def _add(folder, kind, needs, more=""):
    name = f"libonnxruntime_providers_{kind}.so"
    path = native.library(folder, name, needs, SOURCE + more, [f"-I{headers()}"])
    (folder / "__init__.py").write_text(MODULE.format(name))
    return path
