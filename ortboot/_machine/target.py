"""This machine as a target, as far as files tell. Only the driver can add the GPU."""

from __future__ import annotations

import sys

from ortboot._facts.libraries import DRIVER_BRANCHES
from ortboot._machine import loader_path
from ortboot._machine.host import Host, numbers
from ortboot._target import DriverInfo, Target


def this_python(host: Host) -> Target:
    python = (sys.version_info.major, sys.version_info.minor)
    return Target(host.system, host.processor, python, host.is_jetson)


def driver_by_its_name(path: str) -> DriverInfo | None:
    """What a driver is sure to run, for when it is not to be loaded."""
    release = loader_path.driver_release(path)
    if release is None:
        return None
    branch = numbers(release)[0]
    majors = [cuda for cuda, first_branch in DRIVER_BRANCHES.items() if branch >= first_branch]
    return DriverInfo((max(majors), 0), path) if majors else None
