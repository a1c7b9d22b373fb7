"""A session on the providers that the caller has set on its SessionOptions.

Those cannot be read beforehand, and need not be CUDA. So the session comes first, and is then
given the checks that suit what it turns out to have.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortboot._data.providers import CPU, CUDA, GPU_PROVIDERS
from ortboot._errors import Failure, Problem
from ortboot._ort import sessions as ort_sessions
from ortboot._process import choice, sessions
from ortboot._process.interrupts import undisturbed

if TYPE_CHECKING:
    from ortboot._gpu.devices import Device
    from ortboot._libraries.plan import LibraryRequest
    from ortboot._ort.protocols import Session, SessionOptions
    from ortboot._process.state import Process

ONLY_THE_CPU = Problem("cpu-fallback", "The providers of sess_options put the session on the CPU.")


def session(
    process: Process,
    request: LibraryRequest,
    device: Device | None,
    model: str | bytes,
    sess_options: SessionOptions,
    *,
    smoke: bool,
) -> Session:
    ort, loaded = undisturbed(process, lambda: sessions.import_for_any_session(process, request))
    number = None if device is None else choice.number_of(process, device, may_start_driver=True)

    def check_cuda(device_id: int) -> None:
        if loaded.ort.provider:  # or else the plugin is one that only the caller knows of
            sessions.prove(process, request, device_id, sess_options, smoke=smoke)

    def construct() -> Session:
        options = sessions.recording(process, ort, sess_options)
        return ort_sessions.construct(ort, model, options, {})

    made = sessions.build(process, ort, model, sess_options, construct, on_gpu=True)
    active = made.get_providers()
    if active[0] == CPU:
        check_cuda(number or 0)  # which finds the cause, if CUDA was among them and was dropped
        raise Failure(ONLY_THE_CPU)
    if any(name in GPU_PROVIDERS for name in active):
        number = ort_sessions.require_a_gpu(made, number)
        if CUDA in active:
            check_cuda(number)
    return made
