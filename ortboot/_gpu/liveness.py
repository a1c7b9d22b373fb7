"""Whether CUDA, once any code has started it, can still be used in this process."""

from __future__ import annotations

from ctypes import byref, c_int, c_size_t, c_void_p

from ortboot._data import statuses
from ortboot._data.statuses import SUCCESS
from ortboot._errors import Problem
from ortboot._gpu import driver, machine
from ortboot._system import loader
from ortboot._system.signals import defer_signals

CU_LIMIT_STACK_SIZE = 0
# With these the context has not failed. At worst the program has reset it, and using it renews it.
HEALTHY_STATUSES = (
    SUCCESS,
    statuses.NOT_FOUND,
    statuses.INVALID_CONTEXT,
    statuses.CONTEXT_IS_DESTROYED,
)


def problems(device_id: int) -> list[Problem]:
    """Report a fork after CUDA's start, or a lost context. This starts neither driver nor GPU."""
    if _was_started_before_a_fork():
        return [statuses.FORKED]
    if not driver.is_in_use() or not _has_a_context(device_id):
        return []
    status = _context_status(device_id)
    if status in HEALTHY_STATUSES:
        return []
    evidence = f"GPU {device_id}: CUDA failure {status} {driver.status_name(status)}".rstrip()
    problem = statuses.LOST_CONTEXTS.get(status, statuses.CONTEXT_LOST)
    return [problem.with_evidence(evidence)._replace(driver_status=status)]


def _has_a_context(device_id: int) -> bool:
    """Return whether ortboot or any other code has made that GPU's primary context."""
    if driver.has_context(device_id):
        return True
    flags, is_active, device = c_int(), c_int(), driver.device_handle(device_id)
    driver.call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(is_active))
    return bool(is_active.value)


def _context_status(device_id: int) -> int:
    """Make a call that reports a kernel's fault, even one that nothing has waited for yet.

    It allocates nothing and touches no stream, so it is safe beside running work and a capture.
    """
    status = driver.call("cuCtxPushCurrent_v2", driver.context(device_id))
    if status != SUCCESS:
        return status
    try:
        return driver.call("cuCtxGetLimit", byref(c_size_t()), CU_LIMIT_STACK_SIZE)
    finally:
        driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _was_started_before_a_fork() -> bool:
    if driver.is_forked():
        return True
    if not driver.open_if_loaded() or driver.is_in_use():
        return False
    # Only cuInit tells such a driver from one that was never started, and it would start that one.
    # So it is called only when two signs agree. Graphics alone would give the first.
    with defer_signals():
        has_used_gpu = machine.process_has_used_gpu(loader.this_host())
    if not has_used_gpu or not _has_seen_init():
        return False
    return driver.call("cuInit", 0) == statuses.NOT_INITIALIZED


def _has_seen_init() -> bool:
    """Make a call that is refused until cuInit has been called, but that survives a fork."""
    mode = c_int()
    if driver.call("cuThreadExchangeStreamCaptureMode", byref(mode)) != SUCCESS:
        return False
    driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))  # This puts the mode back.
    return True
