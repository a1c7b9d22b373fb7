"""Whether CUDA that has been started, by anyone, can still be used in this process."""

from __future__ import annotations

from ctypes import byref, c_int, c_size_t, c_void_p

from ortboot._cuda.driver import Driver
from ortboot._data import statuses
from ortboot._data.statuses import SUCCESS
from ortboot._errors import Problem
from ortboot._gpu import machine

CU_LIMIT_STACK_SIZE = 0
# The context has not failed. At worst the program has reset it, and its next use renews it.
SIGNS_OF_LIFE = (
    SUCCESS,
    statuses.NOT_FOUND,
    statuses.INVALID_CONTEXT,
    statuses.CONTEXT_IS_DESTROYED,
)


def problem(driver: Driver, device_id: int) -> Problem | None:
    """Starts neither the driver nor a context."""
    if _is_inherited(driver):
        return statuses.FORKED
    if not driver.is_in_use() or not _has_a_context(driver, device_id):
        return None
    status = _ask_the_context(driver, device_id)
    if status in SIGNS_OF_LIFE:
        return None
    seen = f"GPU {device_id}: CUDA failure {status} {driver.name_of(status)}".rstrip()
    return statuses.CONTEXT_LOST.with_evidence(seen)._replace(driver_status=status)


def _has_a_context(driver: Driver, device_id: int) -> bool:
    if driver.has_context(device_id):
        return True
    flags, is_active, device = c_int(), c_int(), driver.device(device_id)
    driver.call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(is_active))
    return bool(is_active.value)


def _ask_the_context(driver: Driver, device_id: int) -> int:
    """This call reports a kernel's fault, even one that nothing has waited for yet.

    It allocates nothing and touches no stream, so it is safe beside running work and a capture.
    """
    status = driver.call("cuCtxPushCurrent_v2", driver.context(device_id))
    if status != SUCCESS:
        return status
    try:
        return driver.call("cuCtxGetLimit", byref(c_size_t()), CU_LIMIT_STACK_SIZE)
    finally:
        driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _is_inherited(driver: Driver) -> bool:
    if driver.is_forked():
        return True
    if not driver.open_if_loaded() or driver.is_in_use():
        return False
    # Only cuInit tells that from a driver that was never started, so ask it only when two signs
    # agree that someone else has called it. Graphics alone would give the first.
    if not machine.process_has_used_gpu(driver.host()) or not _has_seen_init(driver):
        return False
    return driver.call("cuInit", 0) == statuses.NOT_INITIALIZED


def _has_seen_init(driver: Driver) -> bool:
    """This call is refused until cuInit has been called, and unlike others not after a fork."""
    mode = c_int()
    if driver.call("cuThreadExchangeStreamCaptureMode", byref(mode)) != SUCCESS:
        return False
    driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))  # and back
    return True
