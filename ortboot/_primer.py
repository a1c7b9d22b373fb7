"""Paying for the first use of cuBLAS and cuDNN, 100 ms each, while the main thread is busy.

Only calls that neither capture a stream nor wait for the whole GPU belong here. When those two
meet in different threads, a session ends up on the CPU or the process dies.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Any, Callable

from . import _driver

RELAXED_CAPTURE, NON_BLOCKING_STREAM, TF32_MATH = 2, 1, 3
FLOAT, NCHW, CROSS_CORRELATION = 0, 0, 1
SIDE = 8  # of matrices and images, and the number of channels
BYTES = 4 * SIDE * SIDE

# Freeing waits for the whole GPU, so it is put off: the context, the function and its argument.
_undo: list[tuple[c_void_p, Callable[[c_void_p], object], c_void_p]] = []


class _Failed(Exception):
    """Priming stops; whoever uses the library next will learn why."""


def prime(stem: str, path: str, device_id: int) -> None:
    """Use one library for the first time. For a thread of its own."""
    context = _driver.context(device_id)
    # Or else the library would use GPU 0, and allocating would break other threads' captures.
    _check(_driver.call("cuCtxSetCurrent", context))
    _check(_driver.call("cuThreadExchangeStreamCaptureMode", byref(c_int(RELAXED_CAPTURE))))

    def take(library: Any, create: str, destroy: str, *arguments: object) -> c_void_p:
        handle, free = c_void_p(), getattr(library, destroy)
        _check(getattr(library, create)(byref(handle), *arguments))
        _undo.append((context, free, handle))
        return handle

    FIRST_USES[stem](ctypes.CDLL(path), take)


def release() -> None:
    """Free what `prime` took. Call it in the foreground, once that has ended."""
    while _undo:
        context, free, handle = _undo.pop()
        if not _driver.call("cuCtxPushCurrent_v2", context):
            free(handle)
            _driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _multiply(cublas: Any, take: Callable[..., c_void_p]) -> None:
    driver = _driver.library()
    stream = take(driver, "cuStreamCreate", "cuStreamDestroy_v2", NON_BLOCKING_STREAM)
    memory = take(driver, "cuMemAlloc_v2", "cuMemFree_v2", c_size_t(2 * BYTES))
    handle = take(cublas, "cublasCreate_v2", "cublasDestroy_v2")
    _check(cublas.cublasSetStream_v2(handle, stream))
    cublas.cublasSetMathMode(handle, TF32_MATH)  # as ONNX Runtime does
    factors = (byref(c_float(1)), memory, SIDE, memory, SIDE)
    product = (byref(c_float(0)), c_void_p((memory.value or 0) + BYTES), SIDE)
    cublas.cublasSgemm_v2(handle, 0, 0, SIDE, SIDE, SIDE, *factors, *product)


def _plan_convolution(cudnn: Any, take: Callable[..., c_void_p]) -> None:
    """Only ask cuDNN's heuristics. Searching by trial, ONNX Runtime's default, would capture."""
    handle = take(cudnn, "cudnnCreate", "cudnnDestroy")
    image, weights, conv = (
        take(cudnn, f"cudnnCreate{kind}Descriptor", f"cudnnDestroy{kind}Descriptor")
        for kind in ("Tensor", "Filter", "Convolution")
    )
    _check(cudnn.cudnnSetTensor4dDescriptor(image, NCHW, FLOAT, 1, SIDE, SIDE, SIDE))
    _check(cudnn.cudnnSetFilter4dDescriptor(weights, FLOAT, NCHW, SIDE, SIDE, 3, 3))
    padding_stride_dilation = (1,) * 6
    _check(
        cudnn.cudnnSetConvolution2dDescriptor(
            conv, *padding_stride_dilation, CROSS_CORRELATION, FLOAT
        )
    )
    answer = (1, byref(c_int()), ctypes.create_string_buffer(1024))
    cudnn.cudnnGetConvolutionForwardAlgorithm_v7(handle, image, weights, conv, image, *answer)


def _check(status: int) -> None:
    if status:
        raise _Failed(status)


FIRST_USES = {"cublas": _multiply, "cudnn": _plan_convolution}
