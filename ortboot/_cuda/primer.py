"""Paying for the first use of cuBLAS and cuDNN, 100 ms each, while the main thread is busy.

Only calls that neither capture a stream nor wait for the whole GPU belong here. When those two
meet in different threads, a session ends up on the CPU or the process dies.

https://docs.nvidia.com/cuda/cublas/
https://docs.nvidia.com/deeplearning/cudnn/backend/latest/api/overview.html
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Callable

from ortboot._cuda.driver import Driver
from ortboot._data import libraries
from ortboot._data.statuses import SUCCESS
from ortboot._libraries.plan import LibraryFile

CU_STREAM_CAPTURE_MODE_RELAXED, CU_STREAM_NON_BLOCKING = 2, 1
CUBLAS_TF32_TENSOR_OP_MATH, CUBLAS_OP_N = 3, 0
CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, CUDNN_CROSS_CORRELATION = 0, 0, 1

SIDE = 8  # of matrices and images, and the number of channels
KERNEL_SIDE = 3
MATRIX_BYTES = ctypes.sizeof(c_float) * SIDE * SIDE
ROOM_FOR_ONE_ALGORITHM = 1024  # bytes; a cudnnConvolutionFwdAlgoPerf_t takes 48
# cuDNN 8 can end the process over a library that it opens late, such as zlib.
OLDEST_MAJORS = {"cublas": 9, "cudnn": 9}


def is_worth_priming(file: LibraryFile) -> bool:
    oldest = OLDEST_MAJORS.get(libraries.stem_of(file.name))
    return oldest is not None and file.required and libraries.major_of(file.name) >= oldest


class Primer:
    """Uses one library for the first time, and holds what that took until `release`."""

    def __init__(self, driver: Driver, device_id: int, file: LibraryFile) -> None:
        self._driver, self._device_id, self._file = driver, device_id, file
        self._held: list[tuple[Callable[[c_void_p], object], c_void_p]] = []

    def prime(self) -> None:
        """For a thread of its own, whose context and capture mode it changes."""
        driver = self._driver.library
        if driver is None or not self._driver.has_context(self._device_id):
            return
        # Or else the library would use GPU 0, and allocating would break other threads' captures.
        _call(driver, "cuCtxSetCurrent", self._driver.context(self._device_id))
        mode = c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
        _call(driver, "cuThreadExchangeStreamCaptureMode", byref(mode))

        library = ctypes.CDLL(self._file.path)
        if libraries.stem_of(self._file.name) == "cublas":
            self._multiply(driver, library)
        else:
            self._plan_a_convolution(library)

    def release(self) -> None:
        """Freeing waits for the whole GPU, so call this in the foreground, once all is quiet."""
        if not self._held:
            return
        context = self._driver.context(self._device_id)
        if self._driver.call("cuCtxPushCurrent_v2", context) != SUCCESS:
            return
        try:
            while self._held:
                destroy, handle = self._held.pop()
                destroy(handle)
        finally:
            self._driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _multiply(self, driver: ctypes.CDLL, cublas: ctypes.CDLL) -> None:
        stream = self._take(driver, "cuStreamCreate", "cuStreamDestroy_v2", CU_STREAM_NON_BLOCKING)
        matrix = self._take(driver, "cuMemAlloc_v2", "cuMemFree_v2", c_size_t(2 * MATRIX_BYTES))
        product = c_void_p((matrix.value or 0) + MATRIX_BYTES)
        handle = self._take(cublas, "cublasCreate_v2", "cublasDestroy_v2")
        _call(cublas, "cublasSetStream_v2", handle, stream)
        cublas.cublasSetMathMode(handle, CUBLAS_TF32_TENSOR_OP_MATH)  # as ORT does; new in CUDA 11
        shape = (CUBLAS_OP_N, CUBLAS_OP_N, SIDE, SIDE, SIDE)
        factors = (byref(c_float(1)), matrix, SIDE, matrix, SIDE)
        _call(cublas, "cublasSgemm_v2", handle, *shape, *factors, byref(c_float(0)), product, SIDE)

    def _plan_a_convolution(self, cudnn: ctypes.CDLL) -> None:
        """Only ask cuDNN's heuristics. Searching by trial, ORT's default, would capture."""
        handle = self._take(cudnn, "cudnnCreate", "cudnnDestroy")
        image, weights, conv = (
            self._take(cudnn, f"cudnnCreate{kind}Descriptor", f"cudnnDestroy{kind}Descriptor")
            for kind in ("Tensor", "Filter", "Convolution")
        )
        batch, padding, stride, dilation = 1, (1, 1), (1, 1), (1, 1)
        images = (CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, batch, SIDE, SIDE, SIDE)
        _call(cudnn, "cudnnSetTensor4dDescriptor", image, *images)
        kernels = (CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, SIDE, SIDE, KERNEL_SIDE, KERNEL_SIDE)
        _call(cudnn, "cudnnSetFilter4dDescriptor", weights, *kernels)
        settings = (*padding, *stride, *dilation, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT)
        _call(cudnn, "cudnnSetConvolution2dDescriptor", conv, *settings)

        wanted, found = 1, c_int()
        answer = (wanted, byref(found), ctypes.create_string_buffer(ROOM_FOR_ONE_ALGORITHM))
        question = (handle, image, weights, conv, image)
        _call(cudnn, "cudnnGetConvolutionForwardAlgorithm_v7", *question, *answer)

    def _take(
        self, library: ctypes.CDLL, create: str, destroy: str, *arguments: object
    ) -> c_void_p:
        handle, free = c_void_p(), getattr(library, destroy)
        _call(library, create, byref(handle), *arguments)
        self._held.append((free, handle))
        return handle


def _call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    status = getattr(library, function)(*arguments)
    if status != SUCCESS:  # which is 0 in all three libraries
        raise RuntimeError(f"{function} returned {status}")
