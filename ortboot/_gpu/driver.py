"""Calls into the NVIDIA driver: https://docs.nvidia.com/cuda/cuda-driver-api/

ortboot asks the driver before ONNX Runtime does, because some releases crash when it is absent.
Opening the driver only loads its library, and is harmless. Once it has been started, a forked child
cannot use CUDA. The calls that start it can hang, so use them through `devices`.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Iterator, NamedTuple

from ortboot import _binary
from ortboot._data import statuses
from ortboot._data.libraries import DRIVER_NAMES
from ortboot._data.statuses import NO_DEVICE, NOT_FOUND, NOT_INITIALIZED, SUCCESS
from ortboot._errors import Failure, Problem
from ortboot._gpu import causes, machine, nvml, state
from ortboot._gpu.target import Driver, Gpu
from ortboot._system import limits, loader
from ortboot._system.host import Host
from ortboot._system.loader_path import driver_file
from ortboot._system.signals import defer_signals

COMPUTE_MODE, COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 20, 75, 76  # CUdevice_attribute
CU_COMPUTEMODE_PROHIBITED = 2
CU_LIMIT_STACK_SIZE = 0
MAX_TEXT_BYTES = 256  # This holds a GPU's name or its bus address.
UUID_BYTES = 16
# With these the context has not failed. At worst the program has reset it, and using it renews it.
HEALTHY_STATUSES = (SUCCESS, NOT_FOUND, statuses.INVALID_CONTEXT, statuses.CONTEXT_IS_DESTROYED)


class Memory(NamedTuple):
    """The memory of a GPU, in bytes."""

    free: int
    total: int


def open_library() -> ctypes.CDLL:
    """Return the driver's library, or raise a Failure that says why it cannot be loaded."""
    if state.library is not None:
        return state.library
    with loader.lock, defer_signals():
        if state.library is None:  # Another thread may have been quicker.
            host = loader.this_host()
            name, path = DRIVER_NAMES[host.system], driver_file(host)
            _check_and_load(name, path, host)
            state.loaded_by_process = None if path in host.loaded else os.getpid()
            state.library_path = driver_file(loader.this_host())
            state.library = ctypes.CDLL(name)
        return state.library


def open_if_loaded() -> bool:
    """Open the driver if any code has loaded it into this process, and return whether one has."""
    if state.library is None:
        host = loader.this_host()
        if driver_file(host) not in host.loaded:
            return False
        open_library()
    return True


def call(function: str, *arguments: object) -> int:
    """Call a function of the open driver, and return its status."""
    entry = getattr(state.library, function, None)
    return NOT_FOUND if entry is None else int(entry(*arguments))


def info() -> Driver:
    """Open the driver, and return its path and the newest CUDA that it runs."""
    open_library()
    version = c_int()
    if call("cuDriverGetVersion", byref(version)) != SUCCESS or not version.value:
        return Driver(None, state.library_path)
    return Driver(unpack_version(version.value), state.library_path)


def unpack_version(packed: int) -> tuple[int, int]:
    """Split a CUDA version, which the driver and the runtime give as 1000 * major + 10 * minor."""
    major, rest = divmod(packed, 1000)
    return major, rest // 10


def is_forked() -> bool:
    """Return whether ortboot started the driver in a process that this one was forked from."""
    return state.started_by_process not in (None, os.getpid())


def is_in_use() -> bool:
    """Return whether any code in this process has started the driver, without starting it."""
    if state.started_by_process is not None:
        return True
    return open_if_loaded() and call("cuDeviceGetCount", byref(c_int())) == SUCCESS


def start(device_id: int | None = None) -> None:
    """Start the open driver, and make the context of a GPU if one is given and exists."""
    with state.start_lock:
        if not state.gpu_count:
            state.gpu_count = _initialize()
    if device_id is not None and device_id < state.gpu_count:
        context(device_id)


def describe_gpus() -> list[Gpu]:
    """Return the GPUs that the started driver offers."""
    return [_describe(device_id) for device_id in range(state.gpu_count)]


def context(device_id: int) -> c_void_p:
    """Return a GPU's primary context, which ONNX Runtime will share. Making it is slow."""
    if device_id not in state.contexts:
        handle, device = c_void_p(), device_handle(device_id)
        status = call("cuDevicePrimaryCtxRetain", byref(handle), device)
        if status not in (SUCCESS, NOT_FOUND):
            raise _context_failure(device_id, status)
        state.contexts[device_id] = handle
    return state.contexts[device_id]


def has_context(device_id: int) -> bool:
    """Return whether ortboot holds that GPU's context."""
    return device_id in state.contexts


def liveness_problems(device_id: int) -> list[Problem]:
    """Report a fork after CUDA's start, or a lost context. This starts neither driver nor GPU."""
    if _was_started_before_a_fork():
        return [statuses.FORKED]
    if not is_in_use() or not _is_active(device_id):
        return []
    status = _context_status(device_id)
    if status in HEALTHY_STATUSES:
        return []
    evidence = f"GPU {device_id}: CUDA failure {status} {status_name(status)}".rstrip()
    problem = statuses.LOST_CONTEXTS.get(status, statuses.CONTEXT_LOST)
    return [problem.with_evidence(evidence)._replace(driver_status=status)]


@contextmanager
def keep_current_context() -> Iterator[None]:
    """Give this thread its context back after a block, as that decides which GPU torch uses."""
    current = c_void_p()
    call("cuCtxGetCurrent", byref(current))
    try:
        yield
    finally:
        if current:
            call("cuCtxSetCurrent", current)


def memory(device_id: int) -> Memory | None:
    """Return a GPU's memory, or None if that cannot be learnt without making a context on it."""
    handle = state.contexts.get(device_id)
    if not handle or call("cuCtxPushCurrent_v2", handle) != SUCCESS:
        sizes = nvml.free_and_total(_bus_address(device_handle(device_id)))
        return Memory(*sizes) if sizes else None
    free, total = c_size_t(), c_size_t()
    status = call("cuMemGetInfo_v2", byref(free), byref(total))
    call("cuCtxPopCurrent_v2", byref(c_void_p()))
    return Memory(free.value, total.value) if status == SUCCESS else None


def memory_of_this_process(device_id: int) -> int | None:
    """Return how many bytes this process holds on a GPU, or None if that cannot be learnt."""
    return nvml.memory_of_this_process(_bus_address(device_handle(device_id)))


def device_handle(device_id: int) -> c_int:
    """Return the CUdevice for a GPU's number."""
    device = c_int(device_id)
    call("cuDeviceGet", byref(device), device_id)
    return device


def status_name(status: int) -> str:
    """Return the driver's name for a status, such as "CUDA_ERROR_NO_DEVICE", or ""."""
    name = ctypes.c_char_p()
    call("cuGetErrorName", status, byref(name))
    return (name.value or b"").decode(errors="replace")


def _check_and_load(name: str, path: str, host: Host) -> None:
    """Load the driver. `path` is where the search found it, or "" if it found none."""
    try:
        if path and path not in host.loaded:
            _binary.read(path)  # Loading a truncated library would kill the process.
        try:
            loader.load(name)  # This is the copy that ONNX Runtime would get.
        except Failure:
            if not path:
                raise
            loader.load(path)
    except _binary.Forbidden as cause:
        raise Failure(limits.permission_denied(path)) from cause
    except _binary.BinaryError as cause:
        raise Failure(causes.driver_unloadable(host, f"{path} {cause}.")) from cause
    except Failure as failure:
        if failure.problem.code in ("process-limit", "out-of-memory"):
            problem = failure.problem
        elif path:
            problem = causes.driver_unloadable(host, failure.problem.message)
        else:
            problem = causes.driver_missing(host)
        raise Failure(problem) from failure.problem.loader_error


def _initialize() -> int:
    """Call cuInit, and return the number of GPUs."""
    # This is noted first, because a child that is forked while cuInit hangs has no CUDA either.
    before, state.started_by_process = state.started_by_process, os.getpid()
    count, status = c_int(), call("cuInit", 0)
    if status == SUCCESS:
        status = call("cuDeviceGetCount", byref(count))
    else:
        state.started_by_process = before

    if status == SUCCESS and count.value:
        return count.value
    if status == NOT_INITIALIZED and state.loaded_by_process != os.getpid():
        raise Failure(statuses.FORKED)
    status = status or NO_DEVICE
    name = status_name(status)
    raise Failure(causes.init_failed(loader.this_host(), state.library_path, status, name))


def _context_failure(device_id: int, status: int) -> Failure:
    device = device_handle(device_id)
    if _attribute(COMPUTE_MODE, device) == CU_COMPUTEMODE_PROHIBITED:
        address = _bus_address(device).decode(errors="replace")
        return Failure(causes.gpu_prohibited(device_id, address))
    name = status_name(status)
    return Failure(causes.context_failed(loader.this_host(), state.library_path, status, name))


def _was_started_before_a_fork() -> bool:
    """Return whether any code started the driver in a process that this one was forked from."""
    if is_forked():
        return True
    if not open_if_loaded() or is_in_use():
        return False
    # Only cuInit tells such a driver from one that was never started, and it would start that one.
    # So it is called only when two signs agree. Graphics alone would give the first.
    has_used_gpu = machine.process_has_used_gpu(loader.this_host())
    if not has_used_gpu or not _has_seen_init():
        return False
    return call("cuInit", 0) == NOT_INITIALIZED


def _has_seen_init() -> bool:
    """Make a call that is refused until cuInit has been called, but that survives a fork."""
    mode = c_int()
    if call("cuThreadExchangeStreamCaptureMode", byref(mode)) != SUCCESS:
        return False
    call("cuThreadExchangeStreamCaptureMode", byref(mode))  # This puts the mode back.
    return True


def _is_active(device_id: int) -> bool:
    """Return whether ortboot or any other code has made that GPU's primary context."""
    if has_context(device_id):
        return True
    flags, is_active, device = c_int(), c_int(), device_handle(device_id)
    call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(is_active))
    return bool(is_active.value)


def _context_status(device_id: int) -> int:
    """Make a call that reports a kernel's fault, even one that nothing has waited for yet.

    It allocates nothing and touches no stream, so it is safe beside running work and a capture.
    """
    status = call("cuCtxPushCurrent_v2", context(device_id))
    if status != SUCCESS:
        return status
    try:
        return call("cuCtxGetLimit", byref(c_size_t()), CU_LIMIT_STACK_SIZE)
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _describe(device_id: int) -> Gpu:
    device, name = device_handle(device_id), ctypes.create_string_buffer(MAX_TEXT_BYTES)
    call("cuDeviceGetName", name, len(name), device)
    major = _attribute(COMPUTE_CAPABILITY_MAJOR, device)
    minor = _attribute(COMPUTE_CAPABILITY_MINOR, device)
    return Gpu(device_id, name.value.decode(errors="replace"), major * 10 + minor, _uuid(device))


def _uuid(device: c_int) -> str:
    """Return a GPU's UUID as nvidia-smi writes it, or "" if the driver does not tell."""
    # The newer call differs from the older one only in giving a MIG instance its own UUID.
    card = _uuid_from("cuDeviceGetUuid", device)
    instance = _uuid_from("cuDeviceGetUuid_v2", device) or card
    if not instance:
        return ""
    return f"MIG-{instance}" if card and card != instance else f"GPU-{instance}"


def _uuid_from(function: str, device: c_int) -> str:
    buffer = ctypes.create_string_buffer(UUID_BYTES)
    if call(function, buffer, device) != SUCCESS:
        return ""
    raw = buffer.raw  # The module uuid would format it too, but is slow to import.
    return "-".join(part.hex() for part in (raw[:4], raw[4:6], raw[6:8], raw[8:10], raw[10:]))


def _attribute(attribute: int, device: c_int) -> int:
    value = c_int()
    call("cuDeviceGetAttribute", byref(value), attribute, device)
    return value.value


def _bus_address(device: c_int) -> bytes:
    address = ctypes.create_string_buffer(MAX_TEXT_BYTES)
    call("cuDeviceGetPCIBusId", address, len(address), device)
    return address.value
