"""Asking the NVIDIA driver, before ONNX Runtime does: some releases crash when it is absent.

https://docs.nvidia.com/cuda/cuda-driver-api/
"""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Callable, NamedTuple

from ortboot import _binary
from ortboot._data import statuses
from ortboot._data.libraries import DRIVER_NAMES
from ortboot._data.statuses import NO_DEVICE, NOT_FOUND, NOT_INITIALIZED, SUCCESS
from ortboot._errors import Failure, Problem
from ortboot._gpu import causes as driver_problems
from ortboot._gpu.target import DriverInfo, Gpu
from ortboot._system import limits
from ortboot._system.host import Host, current_host
from ortboot._system.loader import Loader
from ortboot._system.loader_path import driver_file

COMPUTE_MODE, COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 20, 75, 76  # CUdevice_attribute
CU_COMPUTEMODE_PROHIBITED = 2
LONGEST_TEXT = 256  # for a GPU's name or bus address
UUID_SIZE = 16  # bytes


class Memory(NamedTuple):
    free: int
    total: int


class Driver:
    """Opening loads the library, and is harmless. After starting, a forked child has no CUDA."""

    def __init__(self, loader: Loader) -> None:
        self.library: ctypes.CDLL | None = None
        self._loader = loader
        self._path = ""
        # Process ids.
        self._first_loaded_in: int | None = None  # None if others did that, perhaps before a fork
        self._started_in: int | None = None
        self._contexts: dict[int, c_void_p] = {}

    def open(self) -> None:
        if self.library is not None:
            return
        host = self.host()
        name, path = DRIVER_NAMES[host.system], driver_file(host)
        try:
            if path and path not in host.loaded:
                _binary.read(path)
            self._load(name, path)
        except _binary.Forbidden as cause:
            raise Failure(limits.permission_denied(path)) from cause
        except _binary.BinaryError as cause:
            raise Failure(driver_problems.driver_unloadable(host, f"{path} {cause}.")) from cause
        except Failure as failure:
            if failure.problem.code in ("process-limit", "out-of-memory"):
                problem = failure.problem
            elif path:
                problem = driver_problems.driver_unloadable(host, failure.problem.message)
            else:
                problem = driver_problems.driver_missing(host)
            raise Failure(problem) from failure.problem.loader_error
        self._first_loaded_in = None if path in host.loaded else os.getpid()
        self._path = driver_file(self.host())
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

    def open_if_loaded(self) -> bool:
        """Whether the process has the driver, through anyone."""
        if self.library is None:
            host = self.host()
            if driver_file(host) not in host.loaded:
                return False
            self.open()
        return True

    def is_forked(self) -> bool:
        """Quick, but knows only of a start that was made through this object."""
        return self._started_in not in (None, os.getpid())

    def is_in_use(self) -> bool:
        """Whether anything in this process has started the driver. Does not start it."""
        if self._started_in is not None:
            return True
        return self.open_if_loaded() and self.call("cuDeviceGetCount", byref(c_int())) == SUCCESS

    def start(self) -> list[Gpu]:
        """Start the open driver if need be, and list the GPUs."""
        if self.is_forked():
            raise Failure(statuses.FORKED)
        count, status = c_int(), self._init()
        if status == SUCCESS:
            status = self.call("cuDeviceGetCount", byref(count))
        if status == NOT_INITIALIZED and self._first_loaded_in != os.getpid():
            raise Failure(statuses.FORKED)
        if status != SUCCESS or count.value == 0:
            raise self._failure(driver_problems.init_failed, status or NO_DEVICE)
        return [self._describe(device_id) for device_id in range(count.value)]

    def start_early(self, device_id: int | None) -> None:
        """The slow parts of `start` and `context`, in few calls, as each waits for the GIL."""
        status = self._init()
        if status == SUCCESS:
            status = self.call("cuDeviceGet", byref(c_int()), device_id or 0)
        if status != SUCCESS:
            raise RuntimeError(f"CUDA failure {status}")
        if device_id is not None:
            self.context(device_id)

    def context(self, device_id: int) -> c_void_p:
        """The primary context, which ONNX Runtime will share. Kept: making it is the slow part."""
        if device_id not in self._contexts:
            handle, device = c_void_p(), self.device(device_id)
            status = self.call("cuDevicePrimaryCtxRetain", byref(handle), device)
            if status not in (SUCCESS, NOT_FOUND):
                if self._attribute(COMPUTE_MODE, device) == CU_COMPUTEMODE_PROHIBITED:
                    address = self._bus_address(device).decode(errors="replace")
                    raise Failure(driver_problems.gpu_prohibited(device_id, address))
                raise self._failure(driver_problems.context_failed, status)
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

    def host(self) -> Host:
        return current_host(self._loader.loaded())

    def device(self, device_id: int) -> c_int:
        device = c_int(device_id)
        self.call("cuDeviceGet", byref(device), device_id)
        return device

    def name_of(self, status: int) -> str:
        name = ctypes.c_char_p()
        self.call("cuGetErrorName", status, byref(name))
        return (name.value or b"").decode(errors="replace")

    def _memory_from_nvml(self, device_id: int) -> Memory | None:
        """https://docs.nvidia.com/deploy/nvml-api/ numbers the GPUs its own way, so go by bus."""
        address = self._bus_address(self.device(device_id))
        if not address:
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

    def _init(self) -> int:
        # Noted beforehand: a child that is forked while the call hangs cannot use CUDA either.
        before, self._started_in = self._started_in, os.getpid()
        status = self.call("cuInit", 0)
        if status != SUCCESS:
            self._started_in = before
        return status

    def _load(self, name: str, path: str) -> None:
        try:
            self._loader.load(name)  # the copy that ONNX Runtime would get
        except Failure:
            if not path:
                raise
            self._loader.load(path)

    def _attribute(self, attribute: int, device: c_int) -> int:
        value = c_int()
        self.call("cuDeviceGetAttribute", byref(value), attribute, device)
        return value.value

    def _bus_address(self, device: c_int) -> bytes:
        address = ctypes.create_string_buffer(LONGEST_TEXT)
        self.call("cuDeviceGetPCIBusId", address, len(address), device)
        return address.value

    def _describe(self, device_id: int) -> Gpu:
        device, name = self.device(device_id), ctypes.create_string_buffer(LONGEST_TEXT)
        self.call("cuDeviceGetName", name, len(name), device)
        major = self._attribute(COMPUTE_CAPABILITY_MAJOR, device)
        minor = self._attribute(COMPUTE_CAPABILITY_MINOR, device)
        arch = major * 10 + minor
        return Gpu(device_id, name.value.decode(errors="replace"), arch, self._uuid(device))

    def _uuid(self, device: c_int) -> str:
        """The newer call differs from the older only in giving a MIG instance its own."""
        card = self._uuid_from("cuDeviceGetUuid", device)
        instance = self._uuid_from("cuDeviceGetUuid_v2", device) or card
        if not instance:
            return ""
        return f"MIG-{instance}" if card and card != instance else f"GPU-{instance}"

    def _uuid_from(self, function: str, device: c_int) -> str:
        buffer = ctypes.create_string_buffer(UUID_SIZE)
        if self.call(function, buffer, device) != SUCCESS:
            return ""
        raw = buffer.raw  # the module uuid is slow to import, and this runs in a job
        return "-".join(part.hex() for part in (raw[:4], raw[4:6], raw[6:8], raw[8:10], raw[10:]))

    def _failure(self, explain: Callable[[Host, str, int, str], Problem], status: int) -> Failure:
        shortage = driver_problems.too_few_descriptors(status)
        return Failure(shortage or explain(self.host(), self._path, status, self.name_of(status)))


def unpack_version(packed: int) -> tuple[int, int]:
    """The driver and the CUDA runtime give theirs as 1000 * major + 10 * minor."""
    major, rest = divmod(packed, 1000)
    return major, rest // 10
