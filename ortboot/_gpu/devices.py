"""The ways to name a GPU, and finding the number of the one that "auto" or a UUID stands for."""

from __future__ import annotations

import os
import re
from typing import Hashable, Mapping, NamedTuple, Sequence, Union

from ortboot._data.libraries import DRIVER_NAMES
from ortboot._errors import Failure, Problem, bad_option, log, warn
from ortboot._gpu import driver, startup, state
from ortboot._gpu.target import Gpu
from ortboot._system.host import current_host

# This is CUDA's number for a GPU, "auto" or a UUID, which only the driver can place, or "cpu".
DeviceChoice = Union[int, str]
AUTO = "auto"
CPU_DEVICE = "cpu"

NUMBERED = r"cuda:\s*([0-9]{1,9})"
# As in CUDA_VISIBLE_DEVICES, the start of a UUID will do. torch gives one whole, with no prefix.
PREFIXED_UUID = r"(gpu|mig)-([0-9a-f][0-9a-f-]{0,35})"
BARE_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"

MEMORY_IS_UNKNOWN = (
    "device_id='auto' takes GPU 0, because NVIDIA's management library (NVML) is absent or does "
    "not tell the GPUs' free memory."
)


class Listing(NamedTuple):
    """The visible GPUs, and the free bytes of those for which that was wanted and could be read."""

    gpus: Sequence[Gpu]
    free_memory: Mapping[int, int]


def parse_name(text: str) -> DeviceChoice | None:
    """Read "auto", "cpu", "cuda:1" or a UUID, in lower case. Return None for any other text."""
    if text == AUTO:
        return AUTO
    if text in (CPU_DEVICE, "cpu:0"):  # torch writes its CPU device in both ways.
        return CPU_DEVICE
    if match := re.fullmatch(NUMBERED, text):
        return int(match[1])
    if match := re.fullmatch(PREFIXED_UUID, text):
        return f"{match[1].upper()}-{match[2]}"
    return f"GPU-{text}" if re.fullmatch(BARE_UUID, text) else None


def known_number(device: DeviceChoice) -> int | None:
    """Return a device's number, or None if the driver has yet to be asked for it."""
    return device if isinstance(device, int) else state.chosen_gpus.get(_key(device))


def number_of(device: DeviceChoice, *, may_start_driver: bool = False) -> int:
    """Return a GPU's number. A name is looked up once in each process."""
    if device == CPU_DEVICE:
        raise bad_option("This works only on a GPU, but the device is 'cpu'.")
    known = known_number(device)
    if known is not None:
        return known
    name = str(device)
    number = _choose(name, list_gpus(with_memory=name == AUTO, may_start_driver=may_start_driver))
    log(f"device_id={name!r} is GPU {number}")
    return state.chosen_gpus.setdefault(_key(name), number)  # Another thread may have been quicker.


def list_gpus(*, with_memory: bool = False, may_start_driver: bool = False) -> Listing:
    """Return the visible GPUs, or raise a Failure that says why there are none.

    A child process asks the driver, unless this process may start it or has already done so.
    """
    if current_host(loaded=()).system not in DRIVER_NAMES:
        raise Failure(Problem("no-device", "There is no CUDA for this system, and so no GPU."))
    if may_start_driver:
        return _ask_driver(with_memory)
    return startup.call_in_child_unless_started(_ask_driver, with_memory)


def with_most_memory(free: Mapping[int, int]) -> int:
    """Return the number of the GPU with the most free memory. The lowest number wins a tie."""
    return max(sorted(free), key=free.__getitem__)


def with_uuid(uuid: str, visible: Sequence[Gpu], env: Mapping[str, str]) -> int:
    """Return the number of the one GPU whose UUID starts like this, or raise a Failure."""
    digits = uuid.partition("-")[2]
    matches = [gpu for gpu in visible if gpu.uuid.partition("-")[2].startswith(digits)]
    if len(matches) == 1:
        return matches[0].id
    how_many = "More than one GPU" if matches else "No GPU"
    summary = f"{how_many} that this process sees has a UUID that starts with {uuid}."
    evidence = [f"{gpu} is {gpu.uuid}." for gpu in visible]
    if "CUDA_VISIBLE_DEVICES" in env:
        evidence.append(f"CUDA_VISIBLE_DEVICES={env['CUDA_VISIBLE_DEVICES']!r} hides any other.")
    raise Failure(Problem("bad-device-id", summary, tuple(evidence)))


def _key(name: str) -> tuple[str, Hashable]:
    return name, state.numbering()


def _choose(name: str, listing: Listing) -> int:
    if name != AUTO:
        return with_uuid(name, listing.gpus, os.environ)
    if listing.free_memory:
        return with_most_memory(listing.free_memory)
    if len(listing.gpus) > 1:
        warn(RuntimeWarning(MEMORY_IS_UNKNOWN))
    return 0


def _ask_driver(with_memory: bool) -> Listing:
    """List the GPUs without making contexts, each of which would hold hundreds of megabytes."""
    gpus = startup.list_gpus()
    if not with_memory or len(gpus) == 1:
        return Listing(gpus, {})
    return Listing(gpus, startup.call_with_timeout(_free_memory, gpus))


def _free_memory(gpus: Sequence[Gpu]) -> dict[int, int]:
    readings = {gpu.id: driver.memory(gpu.id) for gpu in gpus}
    return {number: memory.free for number, memory in readings.items() if memory}
