"""The GPUs of this process: finding one by its name, and starting it within a time limit.

A broken driver can hang for ever, and nothing interrupts a native call. So the calls that start it
are made in another thread, and the caller only waits. Ctrl-C or ORTBOOT_TIMEOUT ends the wait.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any, Callable, Hashable, Mapping, NamedTuple, Sequence, TypeVar, Union

from ortboot._data import statuses
from ortboot._data.libraries import DRIVER_NAMES
from ortboot._errors import Failure, Problem, bad_option, log, warn
from ortboot._gpu import driver, state
from ortboot._gpu.target import Gpu
from ortboot._system import threads
from ortboot._system.host import current_host
from ortboot._system.threads import Task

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

A = TypeVar("A")
T = TypeVar("T")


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
    number = _choose(
        name, visible_gpus(with_memory=name == AUTO, may_start_driver=may_start_driver)
    )
    log(f"device_id={name!r} is GPU {number}")
    return state.chosen_gpus.setdefault(_key(name), number)  # Another thread may have been quicker.


def visible_gpus(*, with_memory: bool = False, may_start_driver: bool = False) -> Listing:
    """Return the visible GPUs, or raise a Failure that says why there are none.

    A child process asks the driver, unless this process may start it or has already done so.
    """
    if current_host(loaded=()).system not in DRIVER_NAMES:
        raise Failure(Problem("no-device", "There is no CUDA for this system, and so no GPU."))
    if may_start_driver:
        return _ask_driver(with_memory)
    return call_in_child_unless_started(_ask_driver, with_memory)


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


def start_in_background(device_id: int | None) -> Task[None]:
    """Begin to start the open driver, and a GPU if one is given.

    An error is not reported here. `list_gpus` or `start_gpu` will meet it again.
    """
    task = Task("driver", driver.start, device_id)
    state.tasks.append(task)
    return task


def list_gpus() -> list[Gpu]:
    """Start the driver if need be, and return the GPUs that it offers."""
    driver.open_library()
    if driver.is_forked():
        raise Failure(statuses.FORKED)
    wait_until_idle()
    if not state.gpu_count:
        call_with_timeout(driver.start)
    return driver.describe_gpus()


def start_gpu(device_id: int) -> None:
    """Make the context of a GPU that `list_gpus` has listed, unless it exists."""
    if not driver.has_context(device_id):
        call_with_timeout(driver.context, device_id)


def call_with_timeout(function: Callable[..., T], *arguments: object) -> T:
    """Call a function that uses the driver, and raise a Failure if it hangs."""
    wait_until_idle()
    task = Task("driver", function, *arguments)
    state.tasks.append(task)
    wait_until_idle()
    return task.result()


def call_in_child_unless_started(function: Callable[[A], T], argument: A) -> T:
    """Call a function that starts the driver, so that this process stays safe to fork.

    It is called here if the driver has been started already, or if there can be no child.
    """
    if not driver.is_in_use():
        from ortboot._system import child  # It imports subprocess, which is slow.

        with suppress(child.Unavailable):
            return child.call(function, argument, doing="starting the driver")
    return function(argument)


def is_busy() -> bool:
    """Return whether a call that was begun here is still running."""
    return any(task.is_running() for task in list(state.tasks))


def wait_until_idle() -> None:
    """Wait for every call that was begun here, and raise a Failure if one hangs."""
    _raise_if_hung()
    for task in list(state.tasks):
        wait_for(task)
        with suppress(ValueError):  # Another thread has removed it.
            state.tasks.remove(task)


def wait_for(task: Task[Any]) -> None:
    """Wait for a task that uses the driver, and raise a Failure at the time limit."""
    _raise_if_hung()
    seconds = threads.timeout_seconds()
    if task.wait(seconds):
        return
    threads.give_up_on_tasks()
    summary = f"The NVIDIA driver has not answered for {seconds:g} s."
    remedy = "If `nvidia-smi` hangs too, look for Xid errors in `dmesg`, and reboot."
    evidence = (remedy, threads.TIMEOUT_HINT)
    state.hang = task, Problem("driver-broken", summary, evidence, transient=True)
    _raise_if_hung()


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
    gpus = list_gpus()
    if not with_memory or len(gpus) == 1:
        return Listing(gpus, {})
    return Listing(gpus, call_with_timeout(_free_memory, gpus))


def _free_memory(gpus: Sequence[Gpu]) -> dict[int, int]:
    readings = {gpu.id: driver.memory(gpu.id) for gpu in gpus}
    return {number: memory.free for number, memory in readings.items() if memory}


def _raise_if_hung() -> None:
    """Report a known hang without waiting again. A driver that has come back is used."""
    if state.hang is not None:
        task, problem = state.hang
        if task.is_running():
            raise Failure(problem)
