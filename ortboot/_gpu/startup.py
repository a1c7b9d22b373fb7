"""Starting the driver and a GPU, within a time limit.

A broken driver can hang for ever, and nothing interrupts a native call. So these calls are made in
another thread, and the caller only waits: Ctrl-C ends the wait, and so does ORTBOOT_TIMEOUT.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable, TypeVar

from ortboot._data import statuses
from ortboot._errors import Failure, Problem
from ortboot._gpu import driver, state
from ortboot._gpu.target import Gpu
from ortboot._system import threads
from ortboot._system.signals import defer_signals
from ortboot._system.threads import Task

A = TypeVar("A")
T = TypeVar("T")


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
        with defer_signals():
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


def _raise_if_hung() -> None:
    """Report a known hang without waiting again. A driver that has come back is used."""
    if state.hang is not None:
        task, problem = state.hang
        if task.is_running():
            raise Failure(problem)
