"""Asking the NVIDIA driver, before ONNX Runtime does: some releases crash when it is absent.

https://docs.nvidia.com/cuda/cuda-driver-api/
"""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import NamedTuple

from ortboot import _binary
from ortboot._cuda import driver_problems
from ortboot._cuda.driver_problems import NO_DEVICE, NOT_FOUND, NOT_INITIALIZED, SUCCESS
from ortboot._cuda.loader import Loader
from ortboot._facts.libraries import DRIVER_NAMES
from ortboot._machine.host import Host, current_host
from ortboot._machine.loader_path import driver_file
from ortboot._machine.target import driver_by_its_name
from ortboot._problem import Failure
from ortboot._target import DriverInfo, Gpu

COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
LONGEST_TEXT = 256  # for a GPU's name or bus address


class Memory(NamedTuple):
    free: int
    total: int


class Driver:
    """Opening loads the library, and is harmless. After starting, a forked child has no CUDA."""

    def __init__(self, loader: Loader) -> None:
        self.library: ctypes.CDLL | None = None
        self._loader = loader
        self._path = ""
        self._loaded_by_others = False  # who may have started it before a fork
        self._started_in: int | None = None  # a process id
        self._contexts: dict[int, c_void_p] = {}

    def open(self) -> None:
        if self.library is not None:
            return
        host = self._host()
        name, path = DRIVER_NAMES[host.system], driver_file(host)
        try:
            if path and path not in host.loaded:
                _binary.read(path)
            self._load(name, path)
        except _binary.BinaryError as cause:
            raise Failure(driver_problems.unloadable(host, f"{path} {cause}.")) from cause
        except Failure as failure:
            if path:
                problem = driver_problems.unloadable(host, failure.problem.message)
            else:
                problem = driver_problems.absent(host)
            raise Failure(problem) from failure.problem.loader_error
        self._loaded_by_others = path in host.loaded
        self._path = driver_file(self._host())
        self.library = ctypes.CDLL(name)

    def call(self, function: str, *arguments: object) -> int:
        """Call the open driver, and return its status."""
        entry = getattr(self.library, function, None)
        return NOT_FOUND if entry is None else int(entry(*arguments))

    def info(self) -> DriverInfo:
        self.open()
        version = c_int()
        if self.call("cuDriverGetVersion", byref(version)) != SUCCESS or not version.value:
            return DriverInfo(None, self._path)
        return DriverInfo(unpack_version(version.value), self._path)

    def info_without_loading(self) -> DriverInfo | None:
        host = self._host()
        path = driver_file(host)
        if path not in host.loaded:
            return driver_by_its_name(path) if path else None
        try:
            return self.info()
        except Failure:
            return None  # this is asked while another problem is explained, which must stand

    def is_forked(self) -> bool:
        return self._started_in not in (None, os.getpid())

    def is_in_use(self) -> bool:
        """Whether anything in this process has started the driver. Does not start it."""
        if self._started_in is not None:
            return True
        if self.library is None:
            host = self._host()
            if driver_file(host) not in host.loaded:
                return False
            self.open()
        return self.call("cuDeviceGetCount", byref(c_int())) == SUCCESS

    def start(self) -> list[Gpu]:
        """Start the driver if need be, and list the GPUs."""
        if self.is_forked():
            raise Failure(driver_problems.FORKED)
        self.open()
        count = c_int()
        status = self.call("cuInit", 0)
        if status == SUCCESS:
            status = self.call("cuDeviceGetCount", byref(count))
        if status == NOT_INITIALIZED and self._loaded_by_others:
            raise Failure(driver_problems.FORKED)
        if status != SUCCESS:
            raise self._failure(status)
        if count.value == 0:
            raise self._failure(NO_DEVICE)
        self._started_in = os.getpid()
        return [self._describe(device_id) for device_id in range(count.value)]

    def start_early(self, device_id: int) -> None:
        """The slow parts of `start` and `context`, in few calls, as each waits for the GIL."""
        status = self.call("cuInit", 0)
        if status == SUCCESS:
            self._started_in = os.getpid()
            status = self.call("cuDeviceGet", byref(c_int()), device_id)
        if status != SUCCESS:
            raise RuntimeError(f"CUDA failure {status}")
        self.context(device_id)

    def context(self, device_id: int) -> c_void_p:
        """The primary context, which ONNX Runtime will share. Kept: making it is the slow part."""
        if device_id not in self._contexts:
            handle = c_void_p()
            status = self.call("cuDevicePrimaryCtxRetain", byref(handle), self._device(device_id))
            if status not in (SUCCESS, NOT_FOUND):
                raise self._failure(status)
            self._contexts[device_id] = handle
        return self._contexts[device_id]

    def has_context(self, device_id: int) -> bool:
        return device_id in self._contexts

    def memory(self, device_id: int) -> Memory | None:
        """If it can be had without making a context on that GPU."""
        context = self._contexts.get(device_id)
        if not context or self.call("cuCtxPushCurrent_v2", context) != SUCCESS:
            return self._memory_from_nvml(device_id)
        free, total = c_size_t(), c_size_t()
        status = self.call("cuMemGetInfo_v2", byref(free), byref(total))
        self.call("cuCtxPopCurrent_v2", byref(c_void_p()))
        return Memory(free.value, total.value) if status == SUCCESS else None

    def _memory_from_nvml(self, device_id: int) -> Memory | None:
        """https://docs.nvidia.com/deploy/nvml-api/ numbers the GPUs its own way, so go by bus."""
        address, device = ctypes.create_string_buffer(LONGEST_TEXT), self._device(device_id)
        if self.call("cuDeviceGetPCIBusId", address, len(address), device) != SUCCESS:
            return None
        handle, sizes = c_void_p(), (ctypes.c_uint64 * 3)()
        try:
            nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
            if nvml.nvmlInit_v2() != SUCCESS:
                return None
            status = nvml.nvmlDeviceGetHandleByPciBusId_v2(address, byref(handle))
            if status == SUCCESS:
                status = nvml.nvmlDeviceGetMemoryInfo(handle, sizes)
            nvml.nvmlShutdown()
        except (OSError, AttributeError):
            return None
        total, free, _used = sizes  # nvmlMemory_t
        return Memory(free, total) if status == SUCCESS else None

    def _load(self, name: str, path: str) -> None:
        try:
            self._loader.load(name)  # the copy that ONNX Runtime would get
        except Failure:
            if not path:
                raise
            self._loader.load(path)

    def _host(self) -> Host:
        return current_host(self._loader.loaded())

    def _device(self, device_id: int) -> c_int:
        device = c_int(device_id)
        self.call("cuDeviceGet", byref(device), device_id)
        return device

    def _describe(self, device_id: int) -> Gpu:
        device = self._device(device_id)
        name, major, minor = ctypes.create_string_buffer(LONGEST_TEXT), c_int(), c_int()
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDeviceGetAttribute", byref(major), COMPUTE_CAPABILITY_MAJOR, device)
        self.call("cuDeviceGetAttribute", byref(minor), COMPUTE_CAPABILITY_MINOR, device)
        return Gpu(device_id, name.value.decode(errors="replace"), major.value * 10 + minor.value)

    def _failure(self, status: int) -> Failure:
        name = ctypes.c_char_p()
        self.call("cuGetErrorName", status, byref(name))
        label = (name.value or b"").decode(errors="replace")
        return Failure(driver_problems.from_status(self._host(), self._path, status, label))


def unpack_version(packed: int) -> tuple[int, int]:
    """The driver and the CUDA runtime give theirs as 1000 * major + 10 * minor."""
    major, rest = divmod(packed, 1000)
    return major, rest // 10
