"""Work in the background.

A job only gets ahead of the caller, who then finds the work done or does it and meets the error
itself. So a job's exception is never raised, only logged. A job must not import, log or take a
lock, because `fork` and `import` wait for it while holding Python's own locks.
"""

from __future__ import annotations

import threading
from typing import Any, Callable, Generic, TypeVar

from ortboot._log import log

T = TypeVar("T")


class Job(Generic[T]):
    def __init__(self, name: str, work: Callable[[], T]) -> None:
        self.name = name
        self.error: Exception | None = None
        self._result: T | None = None
        # Not a daemon: the interpreter must not unload CUDA under a thread that is inside it.
        self._thread = threading.Thread(
            target=self._run, args=[work], name=f"ortboot {name}", daemon=False
        )
        try:
            self._thread.start()
        except RuntimeError:  # at shutdown, or at a limit on threads
            self._run(work)

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self, timeout: float | None = None) -> T | None:
        """The result, or None if the job failed or is still running."""
        if self.is_running():
            self._thread.join(timeout)
        return self._result

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._result = work()
        except Exception as error:
            self.error = error


class Jobs:
    """`start` and `finish` need the process's lock. `wait` is safe anywhere."""

    def __init__(self) -> None:
        self._jobs: list[Job[Any]] = []

    def start(self, name: str, work: Callable[[], T]) -> Job[T]:
        """If a job of that name is running already, it is returned instead."""
        for job in self._jobs:
            if job.name == name and job.is_running():
                return job
        job = Job(name, work)
        self._jobs.append(job)
        return job

    def wait(self, name: str | None = None, timeout: float | None = None) -> None:
        """Wait for the job of that name, or for all."""
        for job in list(self._jobs):
            if name is None or job.name == name:
                job.wait(timeout)

    def finish(self) -> None:
        """Wait for all, log what went wrong, and forget them."""
        self.wait()
        finished, self._jobs = self._jobs, []
        for job in finished:
            if job.error is not None:
                log(f"the background job {job.name!r} failed: {job.error}")
