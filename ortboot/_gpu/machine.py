"""This machine as a target, as far as files tell. The driver knows better, but must be started."""

from __future__ import annotations

import os
import sys

from ortboot._binary import BinaryError
from ortboot._data.gpus import CUDA_OF_JETSON_LINUX
from ortboot._data.libraries import DRIVER_NAMES
from ortboot._gpu import nvidia_devices
from ortboot._gpu.target import DriverInfo, Gpu, Target
from ortboot._system import loader_path
from ortboot._system.host import Host, numbers


def this_python(host: Host) -> Target:
    python = (sys.version_info.major, sys.version_info.minor)
    return Target(host.system, host.processor, python, host.is_jetson, glibc=_glibc())


def this_machine(host: Host) -> Target:
    target = this_python(host)
    if host.system not in DRIVER_NAMES:
        return target._replace(has_no_gpu=True)
    path = loader_path.driver_file(host)
    if not path and not nvidia_devices.any_sign_of_a_gpu(host):
        return target._replace(has_no_gpu=True)
    return target._replace(driver=driver_by_its_files(path, host)).with_gpus(_gpus_by_name(host))


def driver_by_its_files(path: str, host: Host) -> DriverInfo | None:
    from ortboot._gpu import described  # which takes `re`, and only a fault needs

    if not path:
        return None
    if host.is_jetson:
        release = numbers(host.read("/etc/nv_tegra_release"))
        cuda = described.newest_cuda(release[0], CUDA_OF_JETSON_LINUX) if release else None
        return DriverInfo(cuda, path) if cuda else None
    name = _release_of_dll(path) if host.system == "windows" else loader_path.driver_release(path)
    driver = described.driver_of(name or "")
    return driver._replace(path=path) if driver else None


def _gpus_by_name(host: Host) -> list[Gpu]:
    """Newest first, as CUDA numbers them. None if there is any doubt."""
    from ortboot._gpu import described

    names = nvidia_devices.model_names(host)
    found = sorted(((described.arch_of(name) or 0, name) for name in names), reverse=True)
    archs = {arch for arch, _ in found}
    if 0 in archs or (len(archs) > 1 and "CUDA_VISIBLE_DEVICES" in host.env):
        return []
    return [Gpu(number, name, arch) for number, (arch, name) in enumerate(found)]


def _release_of_dll(path: str) -> str:
    """Driver 560.94 is the file version 32.0.15.6094: the last five digits."""
    from ortboot._binary import pe

    try:
        version = pe.file_version(path)
    except BinaryError:
        return ""
    if not version:
        return ""
    *_, build, revision = version
    digits = f"{build}{revision:04}"[-5:]
    return f"{digits[:3]}.{digits[3:]}"


def _glibc() -> int | None:
    if sys.platform != "linux":
        return None
    try:
        _major, minor, *_ = numbers(os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (OSError, ValueError):
        return 0  # musl, for which there are no wheels
    return minor
