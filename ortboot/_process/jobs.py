"""Work in other threads, which can be waited for with a limit, or left behind."""

from __future__ import annotations

import math
import os
import threading
import time
from typing import Any, Callable, Generic, TypeVar

from ortboot._errors import Failure, Problem, bad_option, log
from ortboot._system import limits

T = TypeVar("T")

ROOM_FOR_A_THREAD = 64 * 2**20
# In seconds.
DEFAULT_TIME_LIMIT = 300  # compiling PTX for a GPU newer than the build can take minutes
LONGEST_SLEEP = 0.1  # on Windows, Ctrl-C does not end a wait for a lock
LIMIT_HINT = "ORTBOOT_TIMEOUT sets the limit, in seconds."


def time_limit() -> float:
    text = os.environ.get("ORTBOOT_TIMEOUT", "").strip()
    try:
        seconds = float(text or DEFAULT_TIME_LIMIT)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise bad_option(f"ORTBOOT_TIMEOUT must be a number of seconds above 0, not {text!r}.")
    return seconds


class Job(Generic[T]):
    """Its thread is a daemon, so that one which hangs cannot keep the process alive."""

    def __init__(self, name: str, work: Callable[[], T]) -> None:
        self.name = name
        self.error: BaseException | None = None
        self.is_given_up = False  # neither fork nor exit waits for it any more
        self._results: list[T] = []
        self._is_done = False
        # Not Thread.join: once interrupted, it takes the thread for ended (bpo-45274).
        self._busy = threading.Lock()
        self._busy.acquire()
        self._work: Callable[[], T] | None = work
        self._thread = threading.Thread(target=self.run, name=f"ortboot {name}", daemon=True)

    def start(self) -> Job[T]:
        """Where there can be no thread, the work is done at once."""
        # Thread.start waits for ever if the new thread has no memory for its first frame.
        if not limits.can_allocate(ROOM_FOR_A_THREAD):
            self.run()
            return self
        try:
            self._thread.start()
        except RuntimeError as cause:
            if "new thread" not in str(cause):  # a signal handler's, then
                raise
            self.run()  # at shutdown, or at a limit on threads
        return self

    def is_running(self) -> bool:
        return not self._is_done and self._thread.is_alive()

    def is_this_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def wait(self, timeout: float = math.inf) -> bool:
        """Whether it has ended within that time."""
        deadline = time.monotonic() + timeout
        while self.is_running():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            if self._busy.acquire(timeout=min(left, LONGEST_SLEEP)):
                self._busy.release()
        if self._thread.ident is not None:
            self._see_the_thread_out()
        return True

    def result(self) -> T:
        """Wait, and return or raise what the work did."""
        self.wait()
        if self.error is not None:
            raise self.error
        return self._results[0]

    def result_if_any(self) -> T | None:
        self.wait()
        return self._results[0] if self._results else None

    def _see_the_thread_out(self) -> None:
        """Until it is gone, it runs C++ destructors, and a fork warns of a threaded process."""
        self._thread.join()
        # Before Python 3.13, join returns a little earlier than that. Under gevent it is no thread.
        if self._thread.native_id != threading.get_native_id():
            deadline = time.monotonic() + LONGEST_SLEEP
            task = f"/proc/self/task/{self._thread.native_id}"
            while os.access(task, os.F_OK) and time.monotonic() < deadline:
                time.sleep(0)

    def run(self) -> None:
        """Do the work in this thread."""
        work, self._work = self._work, None  # or whatever it refers to would live as long as this
        try:
            assert work is not None
            self._results.append(work())
        except BaseException as error:
            self.error = error
        finally:
            self._is_done = True
            self._busy.release()


class DriverJobs:
    """Work that calls the driver, and so may never end.

    Most of it only gets ahead of the caller, who then finds the work done or does it and meets the
    error itself. A job must not import, log or take the process's lock, because `fork` and
    `import` wait for it while holding Python's own locks.
    """

    def __init__(self) -> None:
        self.jobs: list[Job[Any]] = []
        self._starts: set[str] = set()  # the names of those that start the driver or a context
        self._hung: tuple[Job[Any], Problem] | None = None

    def start(self, name: str, work: Callable[[], T], *, is_a_start: bool = True) -> Job[T]:
        """If a job of that name is running already, it is returned instead."""
        if is_a_start:
            self._starts.add(name)
        for job in list(self.jobs):
            if job.name == name and job.is_running():
                return job
        job = Job(name, work).start()
        self.jobs.append(job)
        return job

    def run(self, name: str, work: Callable[[], T]) -> T:
        """Do the work within the time limit."""
        self.require_none_hung()
        job = self.start(name, work)
        self._wait_for(job)
        self._forget(job)
        return job.result()

    def wait(self, name: str | None = None) -> None:
        """Wait for the job of that name, or for all. Raises at the time limit."""
        self.require_none_hung()
        for job in list(self.jobs):
            if name is None or job.name == name:
                self._wait_for(job)

    def finish(self) -> None:
        """Wait for all, log what went wrong, and forget them."""
        self.wait()
        for job in list(self.jobs):
            if not job.is_running():
                self._forget(job)
                if job.error is not None:
                    log(f"the background job {job.name!r} failed: {job.error}")

    def is_busy(self) -> bool:
        return any(job.is_running() for job in list(self.jobs))

    def is_starting(self) -> bool:
        return any(job.name in self._starts and job.is_running() for job in list(self.jobs))

    def require_none_hung(self) -> None:
        """The time is not waited out again, and a driver that has come back is used."""
        if self._hung is not None:
            job, problem = self._hung
            if job.is_running():
                raise Failure(problem)

    def _wait_for(self, job: Job[Any]) -> None:
        limit = time_limit()
        if job.wait(limit):
            return
        for other in list(self.jobs):  # they are stuck behind it
            other.is_given_up = True
        summary = f"The NVIDIA driver has not answered for {limit:g} s."
        remedy = "If `nvidia-smi` hangs too, look for Xid errors in `dmesg`, and reboot."
        self._hung = job, Problem("driver-broken", summary, (remedy, LIMIT_HINT), transient=True)
        self.require_none_hung()

    def _forget(self, job: Job[Any]) -> None:
        try:
            self.jobs.remove(job)
        except ValueError:  # another thread has
            pass
