"""All that this folder remembers about the driver, and what a forked child keeps of it."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any, Hashable

if TYPE_CHECKING:
    import ctypes

    from ortboot._errors import Problem
    from ortboot._gpu.query import Answer
    from ortboot._system.threads import Task

# A forked child keeps these. It has the same library, and the process ids tell it that CUDA was
# started by its parent.
library: ctypes.CDLL | None = None
library_path = ""
loaded_by_process: int | None = None  # This stays None if other code loaded the driver first.
started_by_process: int | None = None
gpu_count = 0  # This stays 0 until the driver has started.
contexts: dict[int, ctypes.c_void_p] = {}
answers_of_children: dict[Hashable, Answer] = {}  # The key is that of `numbering`.

# A forked child gets these afresh. It has none of the threads, and each worker of a server is to
# choose its own GPU.
start_lock = threading.Lock()
tasks: list[Task[Any]] = []
hang: tuple[Task[Any], Problem] | None = None
chosen_gpus: dict[tuple[str, Hashable], int] = {}  # "auto" and UUIDs stand for these numbers.
idle_streams: dict[int, list[int]] = {}


def numbering() -> Hashable:
    """Return a key for the variables that decide, until CUDA starts, which GPU a number means."""
    return os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")


def _after_fork_in_child() -> None:
    global start_lock, tasks, hang, chosen_gpus, idle_streams
    start_lock, tasks, hang, chosen_gpus = threading.Lock(), [], None, {}
    idle_streams = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
