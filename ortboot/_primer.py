"""Paying for cuBLAS's first use, about 100 ms, while the main thread imports and builds.

cuDNN's first use costs as much, but cannot be moved here: a first convolution captures a stream,
and a session that is being created meanwhile ends up on the CPU.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Callable, Sequence

from . import _catalog, _driver
from ._candidates import File

RELAXED_CAPTURE, NON_BLOCKING_STREAM, TF32_MATH = 2, 1, 3
SIDE = 8  # of the matrices
BYTES = 4 * SIDE * SIDE

# Freeing waits for the whole GPU, which would break another thread's capture. So it is put off.
_undo: list[Callable[[], object]] = []


def prime(files: Sequence[File], device_id: int) -> None:
    """Multiply two matrices, and stop at the first failure. For a thread of its own."""
    paths = [file.path for file in files if _catalog.split(file.name).stem == "cublas"]
    cublas, context = ctypes.CDLL(paths[0]), _driver.context(device_id)
    handle, stream, memory = c_void_p(), c_void_p(), c_void_p()
    # Or else cuBLAS would use GPU 0, and allocating would break other threads' captures.
    if _driver.call("cuCtxSetCurrent", context) or _driver.call(
        "cuThreadExchangeStreamCaptureMode", byref(c_int(RELAXED_CAPTURE))
    ):
        return
    _undo.append(lambda: _driver.call("cuCtxPopCurrent_v2", byref(c_void_p())))
    try:
        if _driver.call("cuStreamCreate", byref(stream), NON_BLOCKING_STREAM):
            return
        _undo.append(lambda: _driver.call("cuStreamDestroy_v2", stream))
        if _driver.call("cuMemAlloc_v2", byref(memory), c_size_t(2 * BYTES)):
            return
        _undo.append(lambda: _driver.call("cuMemFree_v2", memory))
        if cublas.cublasCreate_v2(byref(handle)):
            return
        _undo.append(lambda: cublas.cublasDestroy_v2(handle))
        cublas.cublasSetStream_v2(handle, stream)
        cublas.cublasSetMathMode(handle, TF32_MATH)  # as ONNX Runtime does
        factors = (byref(c_float(1)), memory, SIDE, memory, SIDE)
        product = (byref(c_float(0)), c_void_p((memory.value or 0) + BYTES), SIDE)
        cublas.cublasSgemm_v2(handle, 0, 0, SIDE, SIDE, SIDE, *factors, *product)
    finally:
        _undo.append(lambda: _driver.call("cuCtxPushCurrent_v2", context))


def release() -> None:
    """Free what `prime` took. Call it in the foreground, once that has ended."""
    while _undo:
        _undo.pop()()
