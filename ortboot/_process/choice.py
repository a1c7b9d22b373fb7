"""Finding the number of the GPU that "auto" or a UUID stands for, once in each process."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Mapping, NamedTuple, Sequence

from ortboot._data.libraries import DRIVER_NAMES
from ortboot._errors import Failure, Problem, log, warn
from ortboot._gpu import devices
from ortboot._gpu.devices import AUTO, Device
from ortboot._gpu.target import Gpu
from ortboot._process import state
from ortboot._process.interrupts import undisturbed

if TYPE_CHECKING:
    from ortboot._process.child import Send

MEMORY_IS_UNKNOWN = (
    "device_id='auto' takes GPU 0, because NVIDIA's management library (NVML) is absent or does "
    "not tell the GPUs' free memory."
)


class Listing(NamedTuple):
    gpus: Sequence[Gpu]
    free_memory: Mapping[int, int]  # by number, of those for which it was wanted and could be read


def settled(process: state.Process, device: Device) -> int | None:
    """The number, if it is known without asking the driver."""
    return device if isinstance(device, int) else process.chosen.get(_key(device))


def number_of(process: state.Process, device: Device, *, may_start_driver: bool = False) -> int:
    """Unless this process may start the driver, or has, a child is asked."""
    known = settled(process, device)
    if known is not None:
        return known
    return undisturbed(process, lambda: _settle(process, str(device), may_start_driver))


def _settle(process: state.Process, name: str, may_start_driver: bool) -> int:
    if process.host().system not in DRIVER_NAMES:
        raise Failure(Problem("no-device", "There is no CUDA for this system, and so no GPU."))
    listing = None
    if not may_start_driver and not process.driver.is_in_use():
        listing = _list_in_a_child(name)
    number = _choose(name, listing or _list_here(process, name))
    log(f"device_id={name!r} is GPU {number}")
    return process.chosen.setdefault(_key(name), number)  # another thread may have been quicker


def _key(name: str) -> tuple[str, str | None]:
    # Until CUDA has started, the variable decides which GPUs there are.
    return name, os.environ.get("CUDA_VISIBLE_DEVICES")


def _choose(name: str, listing: Listing) -> int:
    if name != AUTO:
        return devices.with_uuid(name, listing.gpus, os.environ)
    if listing.free_memory:
        return devices.with_most_memory(listing.free_memory)
    if len(listing.gpus) > 1:
        warn(RuntimeWarning(MEMORY_IS_UNKNOWN))
    return 0


def _list_here(process: state.Process, name: str) -> Listing:
    """Makes no context: each would hold hundreds of megabytes on a GPU that is not used."""
    process.open_driver()
    driver, jobs = process.driver, process.driver_jobs
    gpus = jobs.run("driver", driver.start)
    if name != AUTO or len(gpus) == 1:
        return Listing(gpus, {})
    memory = jobs.run("free memory", lambda: {gpu.id: driver.memory(gpu.id) for gpu in gpus})
    return Listing(gpus, {number: each.free for number, each in memory.items() if each})


def _list_in_a_child(name: str) -> Listing | None:
    """None if there can be no child."""
    from ortboot._process import child

    outcome = child.run(_list_for_the_parent, name)
    if outcome is None:
        return None
    if outcome.crash:
        raise Failure(outcome.crash)
    if isinstance(outcome.result, Failure):
        raise outcome.result
    return outcome.result


def _list_for_the_parent(
    name: str, send: Send[Listing | Failure | None]
) -> Listing | Failure | None:
    send("starting the driver", None)
    try:
        return _list_here(state.current(), name)
    except Failure as failure:
        return failure
