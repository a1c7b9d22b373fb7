"""Streams, buffers and copies on a GPU that is known to work.

All of it needs the GPU's context to be current, which `using` sees to. A stream is named by its
handle, and memory by its address, whether it is on the GPU or on the host.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any, Iterator

from ortboot._data import statuses
from ortboot._errors import Failure, Problem
from ortboot._gpu import driver, state

# To the driver, this handle and 0 both mean the default stream.
# https://docs.nvidia.com/cuda/cuda-driver-api/stream-sync-behavior.html
DEFAULT_STREAM = 1
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 2, 9
CU_MEMORYTYPE_HOST, CU_MEMORYTYPE_DEVICE = 1, 2
CALL_FAILED = Problem("session-failed", "The NVIDIA driver refused a call.")


class Stream:
    """A stream that no other code uses for as long as this object lives.

    It is then kept for the next one, because ONNX Runtime may still name it in a destructor.
    """

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        idle = state.idle_streams.setdefault(gpu, [])
        try:
            self.handle = idle.pop()
        except IndexError:
            with using(gpu):
                self.handle = create("cuStreamCreate", CU_STREAM_NON_BLOCKING)
        weakref.finalize(self, idle.append, self.handle)


class Buffer:
    """Memory on the GPU, outside ONNX Runtime's arena, which is freed with this object."""

    def __init__(self, gpu: int, size: int) -> None:
        self.address, self.size = create("cuMemAlloc_v2", c_size_t(size)), size
        call_after(self, gpu, "cuMemFree_v2", c_void_p(self.address))


class using:
    """A context manager that makes a GPU's context current, and then restores the thread's own."""

    def __init__(self, gpu: int) -> None:
        # These calls never wait. Giving up the GIL for them would take far longer than they do.
        self._push, self._pop = map(_with_gil, ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"))
        self._context, self._popped = driver.context(gpu), byref(c_void_p())

    def __enter__(self) -> None:
        check("cuCtxPushCurrent_v2", self._push(self._context))

    def __exit__(self, *exception: object) -> None:
        self._pop(self._popped)


@contextmanager
def freeing(gpu: int) -> Iterator[None]:
    """Use a GPU in the mode in which this thread can free memory while another is capturing."""
    mode = c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
    with using(gpu):
        exchange = _with_gil("cuThreadExchangeStreamCaptureMode")
        exchange(byref(mode))
        try:
            yield
        finally:
            exchange(byref(mode))


def call(function: str, *arguments: object) -> None:
    """Call a function of the driver, and raise a Failure if it does not succeed."""
    check(function, driver.call(function, *arguments))


def check(function: str, status: int) -> None:
    """Raise a Failure if a function of the driver has returned any status but success."""
    if status != statuses.SUCCESS:
        evidence = f"{function}: CUDA failure {status} {driver.status_name(status)}".rstrip()
        problem = statuses.PROBLEMS.get(status, CALL_FAILED)
        raise Failure(problem.with_evidence(evidence)._replace(driver_status=status))


def create(function: str, *arguments: object) -> int:
    """Call a function that gives a new handle or address through its first argument."""
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle.value or 0


def call_after(owner: object, gpu: int, function: str, argument: object) -> None:
    """Have a function of the driver called once an object is gone. The last one comes first."""
    weakref.finalize(owner, _clean_up, gpu, function, argument).atexit = False


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Queue a copy of some bytes, in any direction. Both ends must outlive it."""
    if size:
        call("cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))


def wait_for(stream: int) -> None:
    """Wait for one stream's work. To wait for the whole GPU would break any thread's capture."""
    call("cuStreamSynchronize", c_void_p(stream))


def memory_type(address: int) -> int | None:
    """Return the CUmemorytype of an address, or None for ordinary, pageable memory."""
    return _pointer_attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)


def gpu_of(address: int) -> int | None:
    """Return the number of the GPU that an address belongs to, or None if it belongs to none."""
    return _pointer_attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)


@functools.lru_cache(maxsize=None)
def _with_gil(function: str) -> Any:
    """Return a function of the driver that keeps the GIL while it runs."""
    return ctypes.PYFUNCTYPE(c_int, c_void_p)((function, driver.open_library()))


def _pointer_attribute(attribute: int, address: int) -> int | None:
    driver.open_library()
    value = c_int()
    status = driver.call("cuPointerGetAttribute", byref(value), attribute, c_void_p(address))
    return value.value if status == statuses.SUCCESS else None


def _clean_up(gpu: int, function: str, argument: object) -> None:
    """Make a call that can fail only where CUDA is lost anyway, as in a forked child."""
    with suppress(Failure), freeing(gpu):
        call(function, argument)
