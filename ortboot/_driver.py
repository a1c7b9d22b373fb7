"""Asking the NVIDIA driver, before ONNX Runtime does: some releases crash when it is absent."""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import NamedTuple

from . import _binary, _catalog, _driver_faults, _host, _loader, _search
from ._errors import OrtbootError, error

NOT_FOUND = 500
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


class Gpu(NamedTuple):
    id: int
    name: str
    arch: int  # 86 for compute capability 8.6

    @property
    def capability(self) -> str:
        return f"{self.arch // 10}.{self.arch % 10}"

    def __str__(self) -> str:
        return f"GPU {self.id} ({self.name}, compute capability {self.capability})"


class _State:
    library: ctypes.CDLL | None = None
    path = ""
    found_loaded = False  # by someone else, who may have initialised it before a fork
    started_in = 0  # a process id


_state = _State()
_contexts: dict[int, c_void_p] = {}


def open_library() -> str:
    """Load the driver's library without starting it, and return its path."""
    if _state.library is not None:
        return _state.path
    host = _host.current()
    name, path = _catalog.DRIVER_NAMES[host.system], _search.driver_file(host)
    try:
        if path and path not in host.loaded:
            _binary.read(path)
        try:
            _loader.load(name)  # the copy that ONNX Runtime would get
        except OrtbootError:
            if not path:
                raise
            _loader.load(path)
    except _binary.BinaryError as cause:
        raise _driver_faults.unloadable(host, f"{path} {cause}.") from cause
    except OrtbootError as cause:
        if path:
            raise _driver_faults.unloadable(host, cause.message) from cause
        raise _driver_faults.absent(host) from cause.__cause__
    _state.found_loaded = path in host.loaded
    _state.path = _search.driver_file(_host.current())
    _state.library = ctypes.CDLL(name)
    return _state.path


def library() -> ctypes.CDLL | None:
    return _state.library


def call(function: str, *arguments: object) -> int:
    """Call the open driver and return its status, 0 for success."""
    entry = getattr(_state.library, function, None)
    return NOT_FOUND if entry is None else int(entry(*arguments))


def cuda_version() -> tuple[int, ...]:
    """The newest CUDA that the driver supports, or () if it will not say."""
    open_library()
    version = c_int()
    if call("cuDriverGetVersion", byref(version)) or not version.value:
        return ()
    return version.value // 1000, version.value % 1000 // 10


def too_old(cuda: int) -> OrtbootError | None:
    # Within a major, applications run on a driver of any minor.
    version = cuda_version()
    if not version or version[0] >= cuda:
        return None
    return _driver_faults.too_old(_host.current(), _state.path, version, cuda)


def is_forked() -> bool:
    return _state.started_in not in (0, os.getpid())


def is_in_use() -> bool:
    """Whether anything in this process has started the driver. Does not start it."""
    if _state.library is None:
        host = _host.current()
        if _search.driver_file(host) not in host.loaded:
            return False
        open_library()
    return bool(_state.started_in) or call("cuDeviceGetCount", byref(c_int())) == 0


def start() -> list[Gpu]:
    """Initialise the driver and list the GPUs. A forked child can then no longer use CUDA."""
    if is_forked():
        raise _driver_faults.forked()
    open_library()
    count = c_int()
    status = call("cuInit", 0) or call("cuDeviceGetCount", byref(count))
    if status == _driver_faults.NOT_INITIALIZED and _state.found_loaded:
        raise _driver_faults.forked()
    if status or not count.value:
        raise _failure(status or _driver_faults.NO_DEVICE)
    _state.started_in = os.getpid()
    return [_describe(index) for index in range(count.value)]


def hurry(device_id: int) -> None:
    """The slow parts of `start` and `context` in the fewest calls, as each waits for the GIL."""
    if not call("cuInit", 0):
        _state.started_in = os.getpid()
        if not call("cuDeviceGet", byref(c_int()), device_id):
            context(device_id)


def has_context(device_id: int) -> bool:
    return device_id in _contexts


def choose(gpus: list[Gpu], device_id: int) -> Gpu:
    if device_id < len(gpus):
        return gpus[device_id]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    raise error(
        "bad-device-id",
        f"There is no GPU {device_id}; this process sees {len(gpus)}, numbered from 0.",
        *map(str, gpus),
        f"CUDA_VISIBLE_DEVICES={visible!r} renumbers the GPUs that it lists." if visible else "",
    )


def context(device_id: int) -> c_void_p:
    """The primary context, which ONNX Runtime will share. Kept: making it is the slow part."""
    if device_id not in _contexts:
        handle = c_void_p()
        status = call("cuDevicePrimaryCtxRetain", byref(handle), _device(device_id))
        if status not in (0, NOT_FOUND):
            raise _failure(status)
        _contexts[device_id] = handle
    return _contexts[device_id]


def memory(device_id: int) -> tuple[int, int] | None:
    """Free and total bytes, if they can be had without making a context on that GPU."""
    if _contexts.get(device_id) and not call("cuCtxPushCurrent_v2", _contexts[device_id]):
        free, total = c_size_t(), c_size_t()
        status = call("cuMemGetInfo_v2", byref(free), byref(total))
        call("cuCtxPopCurrent_v2", byref(c_void_p()))
        return None if status else (free.value, total.value)
    address, handle = ctypes.create_string_buffer(32), c_void_p()
    sizes = (ctypes.c_uint64 * 3)()  # total, free, used
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
        if call("cuDeviceGetPCIBusId", address, 32, _device(device_id)) or nvml.nvmlInit_v2():
            return None
        status = nvml.nvmlDeviceGetHandleByPciBusId_v2(address, byref(handle))
        status = status or nvml.nvmlDeviceGetMemoryInfo(handle, sizes)
        nvml.nvmlShutdown()
    except (OSError, AttributeError):
        return None
    return None if status else (sizes[1], sizes[0])


def _device(index: int) -> c_int:
    device = c_int(index)
    call("cuDeviceGet", byref(device), index)
    return device


def _describe(index: int) -> Gpu:
    device, name, major, minor = _device(index), ctypes.create_string_buffer(256), c_int(), c_int()
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetAttribute", byref(major), CAPABILITY_MAJOR, device)
    call("cuDeviceGetAttribute", byref(minor), CAPABILITY_MINOR, device)
    return Gpu(index, name.value.decode(errors="replace"), major.value * 10 + minor.value)


def _failure(status: int) -> OrtbootError:
    name = ctypes.c_char_p()
    call("cuGetErrorName", status, byref(name))
    label = (name.value or b"").decode(errors="replace")
    return _driver_faults.from_status(_host.current(), _state.path, status, label)
