"""Everything that ortboot remembers, in one object, and what a forked child keeps of it."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

from ortboot._cuda.loader import Loader
from ortboot._machine.host import Host, current_host
from ortboot._process.gate import SessionGate
from ortboot._process.jobs import Job, Jobs

if TYPE_CHECKING:
    from ortboot._cuda.driver import Driver
    from ortboot._cuda.primer import Primer
    from ortboot._plan.resolution import LibraryRequest, Resolution
    from ortboot._process.device import Device
    from ortboot._process.patching import PatchSettings, Replacement

FORK_PATIENCE = 30  # seconds for each job; a driver that hangs must not take fork() with it


class Process:
    def __init__(self) -> None:
        # A forked child keeps these. It has the same libraries and the same patched class, and
        # the driver remembers which process started it.
        self.loader = Loader()
        self.loaded: dict[LibraryRequest, Resolution] = {}
        self.patch: PatchSettings | None = None
        self.replacements: dict[str, Replacement] = {}
        self._driver: Driver | None = None
        self._devices: dict[tuple[int, str | None], Device] = {}
        self._renew()

    def _renew(self) -> None:
        # A forked child gets these afresh, as it has none of the threads and no GPU context.
        self.lock = threading.RLock()  # held from choosing libraries until they are being loaded
        self.gate = SessionGate()
        self.jobs = Jobs()
        self.background_load: Job[Resolution] | None = None
        self.primers: list[Primer] = []

    def before_fork(self) -> None:
        self.jobs.wait(timeout=FORK_PATIENCE)

    def after_fork(self) -> None:
        self._renew()
        self._devices = {key: device.for_a_forked_child() for key, device in self._devices.items()}

    def host(self) -> Host:
        return current_host(self.loader.loaded())

    @property
    def driver(self) -> Driver:
        if self._driver is None:
            from ortboot._cuda.driver import Driver  # which preload() seldom needs

            with self.lock:
                self._driver = self._driver or Driver(self.loader)
        return self._driver

    def device(self, device_id: int) -> Device:
        from ortboot._process.device import Device

        # Until CUDA has started, the variable decides which GPU the number means.
        key = device_id, os.environ.get("CUDA_VISIBLE_DEVICES")
        return self._devices.setdefault(key, Device())

    def settle(self) -> None:
        """End the background work, and free what it took on the GPU."""
        # Under the lock, so that no thread gets a session to run while another is still freeing.
        with self.lock:
            self.jobs.finish()
            while self.primers:
                self.primers.pop().release()


_process = Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_process.before_fork, after_in_child=_process.after_fork)


def current() -> Process:
    return _process
