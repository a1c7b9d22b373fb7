"""Keeping the caller's signal handlers out of work that must not be cut short.

Python runs a handler in the main thread, between any two steps of whatever that is doing. Inside
`os.path.exists`, a handler's TimeoutError is swallowed and a file seems absent. Inside ONNX
Runtime's import, Ctrl-C turns into an ImportError, and NumPy cannot be imported a second time.
So such work is done in another thread. The main thread only waits, and is safe to interrupt.
"""

from __future__ import annotations

import _imp
import contextvars
import threading
from typing import Callable, TypeVar

from ortboot._errors import held_warnings, warn
from ortboot._process.jobs import Job
from ortboot._process.state import Process

T = TypeVar("T")


def undisturbed(process: Process, work: Callable[[], T]) -> T:
    """Do the work. If the caller is interrupted, it is finished in the background.

    The work must take no lock that the caller holds.
    """
    # Called from an import hook, the other thread could import nothing.
    if not _is_main_thread() or _imp.lock_held():
        return work()

    warnings: list[Warning] = []
    context = contextvars.copy_context()
    context.run(held_warnings.set, warnings)
    job = Job("call", lambda: context.run(work))
    try:
        job.start().wait()
    except BaseException:
        process.left_behind = [job, *filter(Job.is_running, process.left_behind)]
        raise
    for warning in warnings:
        warn(warning)
    try:
        return job.result()
    finally:
        job.error = None  # whose traceback leads back here, in a cycle that would keep sessions


def may_be_from_a_handler(exception: BaseException) -> bool:
    """False if it comes from another thread, as it does through `undisturbed`."""
    traceback = exception.__traceback__
    while traceback and traceback.tb_frame.f_code is not Job.run.__code__:
        traceback = traceback.tb_next
    return traceback is None and _is_main_thread()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
