"""Everything that ortboot remembers, in one object, and what a forked child keeps of it."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Mapping

from ortboot._errors import Failure
from ortboot._process.gate import SessionGate
from ortboot._process.jobs import DEFAULT_TIME_LIMIT, DriverJobs, Job, time_limit
from ortboot._system import modules
from ortboot._system.host import Host, current_host
from ortboot._system.loader import Loader

if TYPE_CHECKING:
    from ortboot._cuda.driver import Driver
    from ortboot._cuda.primer import Primer
    from ortboot._gpu.target import DriverInfo
    from ortboot._libraries.plan import LibraryRequest, Resolution
    from ortboot._process.device import Device
    from ortboot._process.patching import PatchSettings, Replacement
    from ortboot._process.survey import Answer
    from ortboot._system.packages import Package

# In seconds. A driver that hangs must not take fork() or exit with it.
FORK_PATIENCE, EXIT_PATIENCE = 30, 5


class Process:
    def __init__(self) -> None:
        # A forked child keeps these. It has the same libraries and the same patched class, and
        # the driver remembers which process started it.
        self.loader = Loader()
        self.loaded: dict[LibraryRequest, Resolution] = {}
        self.patch: PatchSettings | None = None
        self.replacements: dict[str, Replacement] = {}
        self.child_has_crashed = False  # so that what it loaded is not tried here first
        self.drivers_answers: dict[str | None, Answer] = {}  # by CUDA_VISIBLE_DEVICES
        self._packages: tuple[tuple[str, ...], Mapping[str, Package]] | None = None
        self._driver: Driver | None = None
        self._devices: dict[tuple[int, str | None], Device] = {}
        self._renew()
        if sys.platform == "linux" and sys.version_info < (3, 10):
            self._load_what_ends_a_thread()

    def _load_what_ends_a_thread(self) -> None:
        """glibc would do it when the first one ends, and abort if it had no descriptor then.

        https://bugs.python.org/issue44434
        """
        try:
            self.loader.load("libgcc_s.so.1")
        except Failure:
            pass  # another C library, which does not need it

    def _renew(self) -> None:
        # A forked child gets these afresh, as it has none of the threads and no GPU context.
        self.lock = threading.RLock()  # held from choosing libraries until they are being loaded
        self.loading = threading.RLock()  # held while they are, by code that does not log
        self.gate = SessionGate()
        self.driver_jobs = DriverJobs()
        self.background_load: Job[Resolution] | None = None
        self.left_behind: list[Job[Any]] = []  # by callers who were interrupted
        self.primers: list[Primer] = []
        # What "auto" and UUIDs stand for. Each worker of a server is to choose for itself.
        self.chosen: dict[tuple[str, str | None], int] = {}

    def before_fork(self) -> None:
        if not self._wait_for_jobs(min(FORK_PATIENCE, _longest_wait())):
            self._give_up_jobs()
        self.loading.acquire()  # a child must not get a library that is half initialised

    def after_fork_in_parent(self) -> None:
        try:
            self.loading.release()
        except RuntimeError:  # before_fork was interrupted, and Python forks all the same
            pass

    def after_fork_in_child(self) -> None:
        self._renew()
        self._devices = {key: device.for_a_forked_child() for key, device in self._devices.items()}

    def before_exit(self) -> None:
        """Unloading CUDA under a thread that is busy inside it crashes the process.

        So slow work is waited for. A driver that does not get through its start is not.
        """
        deadline = time.monotonic() + _longest_wait()
        while not self._wait_for_jobs(min(EXIT_PATIENCE, deadline - time.monotonic())):
            if self.driver_jobs.is_starting() or time.monotonic() >= deadline:
                self._give_up_jobs()
        with self.loading:
            pass

    def _jobs(self) -> list[Job[Any]]:
        jobs = [*self.left_behind, self.background_load, *self.driver_jobs.jobs]
        return [job for job in jobs if job and not job.is_this_thread()]  # an import may fork

    def _wait_for_jobs(self, patience: float) -> bool:
        deadline = time.monotonic() + patience
        return all(job.is_given_up or job.wait(deadline - time.monotonic()) for job in self._jobs())

    def _give_up_jobs(self) -> None:
        for job in self._jobs():
            job.is_given_up = True

    def host(self) -> Host:
        return current_host(self.loader.loaded())

    @property
    def driver(self) -> Driver:
        if self._driver is None:
            from ortboot._cuda.driver import Driver  # which preload() seldom needs

            with self.loading:
                self._driver = self._driver or Driver(self.loader)
        return self._driver

    def open_driver(self) -> DriverInfo:
        driver = self.driver
        with self.loading:
            driver.open()
        return driver.info()

    def packages(self, host: Host) -> Mapping[str, Package]:
        """Slow to read, so that is done again only once something has been installed."""
        from ortboot._system.packages import read_packages

        records = modules.metadata_folders(host)
        if self._packages is None or self._packages[0] != records:
            self._packages = records, read_packages(host)
        return self._packages[1]

    def has_checked(self, request: LibraryRequest) -> bool:
        return any(request in device.checked for device in list(self._devices.values()))

    def device(self, device_id: int) -> Device:
        from ortboot._process.device import Device

        # Until CUDA has started, the variable decides which GPU the number means.
        key = device_id, os.environ.get("CUDA_VISIBLE_DEVICES")
        return self._devices.setdefault(key, Device())

    def settle(self) -> None:
        """End the background work, and free what it took on the GPU. Raises if it hangs."""
        # Under the lock, so that no thread gets a session to run while another is still freeing.
        with self.lock:
            self.driver_jobs.finish()
            while self.primers:
                self.primers.pop().release()


def _longest_wait() -> float:
    try:
        return time_limit()
    except Failure:  # which a public function can report, and fork and exit cannot
        return DEFAULT_TIME_LIMIT


_process = Process()
atexit.register(_process.before_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_process.before_fork,
        after_in_parent=_process.after_fork_in_parent,
        after_in_child=_process.after_fork_in_child,
    )


def current() -> Process:
    return _process
