"""Questions to NVIDIA's management library, which need no context on the GPU.

It numbers the GPUs in its own way, so each is named by its bus address.
https://docs.nvidia.com/deploy/nvml-api/
"""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_uint, c_uint64, c_void_p

from ortboot._data.statuses import SUCCESS

MAX_PROCESSES = 256
VALUE_NOT_AVAILABLE = 2**64 - 1  # Windows gives this for each process's memory.


class ProcessInfo(ctypes.Structure):
    """The structure nvmlProcessInfo_v1_t."""

    _fields_ = (("pid", c_uint), ("memory", c_uint64))


def free_and_total(bus_address: bytes) -> tuple[int, int] | None:
    """Return a GPU's free memory and all its memory, in bytes, or None if they cannot be learnt."""
    sizes = (c_uint64 * 3)()
    if not _ask(bus_address, "nvmlDeviceGetMemoryInfo", sizes):
        return None
    total, free, _used = sizes  # These are the fields of nvmlMemory_t.
    return free, total


def memory_of_this_process(bus_address: bytes) -> int | None:
    """Return how many bytes this process holds on a GPU, or None if that cannot be learnt.

    In a container, the list may have the process under the id that it has outside.
    """
    count, processes = c_uint(MAX_PROCESSES), (ProcessInfo * MAX_PROCESSES)()
    if not _ask(bus_address, "nvmlDeviceGetComputeRunningProcesses", byref(count), processes):
        return None
    sizes = [each.memory for each in processes[: count.value] if each.pid == os.getpid()]
    return sizes[0] if len(sizes) == 1 and sizes[0] != VALUE_NOT_AVAILABLE else None


def _ask(bus_address: bytes, function: str, *arguments: object) -> bool:
    """Call a function for a GPU, and return whether it has succeeded."""
    handle = c_void_p()
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
        question = getattr(nvml, function)
        if not bus_address or nvml.nvmlInit_v2() != SUCCESS:
            return False
        status = nvml.nvmlDeviceGetHandleByPciBusId_v2(bus_address, byref(handle))
        if status == SUCCESS:
            status = question(handle, *arguments)
        nvml.nvmlShutdown()
    except (OSError, AttributeError):
        return False
    return bool(status == SUCCESS)
