"""This machine as a target, as far as files tell. The driver knows better, but must be started."""

from __future__ import annotations

from ortboot._binary import BinaryError
from ortboot._data.gpus import CUDA_OF_JETSON_LINUX
from ortboot._data.libraries import DRIVER_NAMES
from ortboot._gpu.target import DriverInfo, Gpu, Target, this_python
from ortboot._system import loader_path
from ortboot._system.host import Host, version_numbers


def this_machine(host: Host) -> Target:
    target = this_python(host)
    if host.system not in DRIVER_NAMES:
        return target._replace(has_no_gpu=True)
    path = loader_path.driver_file(host)
    if not path and not any_sign_of_a_gpu(host):
        return target._replace(has_no_gpu=True)
    return target._replace(driver=driver_from_files(path, host)).with_gpus(_gpus_by_name(host))


def driver_from_files(path: str, host: Host) -> DriverInfo | None:
    from ortboot._gpu import names as described

    if not path:
        return None
    if host.is_jetson:
        release = version_numbers(host.read("/etc/nv_tegra_release"))
        cuda = described.newest_cuda(release[0], CUDA_OF_JETSON_LINUX) if release else None
        return DriverInfo(cuda, path) if cuda else None
    name = _release_of_dll(path) if host.system == "windows" else loader_path.driver_release(path)
    driver = described.parse_driver(name or "")
    return driver._replace(path=path) if driver else None


def _gpus_by_name(host: Host) -> list[Gpu]:
    """Newest first, as CUDA numbers them. None if there is any doubt."""
    from ortboot._gpu import names as described

    names = model_names(host)
    found = sorted(((described.parse_arch(name) or 0, name) for name in names), reverse=True)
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


# https://docs.kernel.org/PCI/sysfs-pci.html
PCI_DEVICES, NVIDIA_VENDOR, DISPLAY_CLASS = "/sys/bus/pci/devices", "0x10de", "0x03"
KERNEL_MODULE = "/proc/driver/nvidia"
OTHER_KINDS = ("/dev/dxg", "/dev/nvmap")  # WSL2 and Jetson have these in place of /dev/nvidia0


def count_on_bus(host: Host) -> int | None:
    devices = [f"{PCI_DEVICES}/{name}" for name in host.list(PCI_DEVICES)]
    if not devices or host.is_jetson:  # a Jetson's GPU is on no bus
        return None
    nvidia = [path for path in devices if host.read(f"{path}/vendor").strip() == NVIDIA_VENDOR]
    return len([path for path in nvidia if host.read(f"{path}/class").startswith(DISPLAY_CLASS)])


def kernel_module(host: Host) -> str:
    """The running module's release, such as "580.95.05", or ""."""
    for word in host.read(f"{KERNEL_MODULE}/version").split():
        if "." in word and word.replace(".", "").isdecimal():
            return word
    return ""


def device_files(host: Host) -> list[str]:
    """Those of GPUs, such as nvidia0; not nvidiactl."""
    names = [name for name in host.list("/dev") if name.startswith("nvidia")]
    return [name for name in names if name[len("nvidia") :].isdecimal()]


def any_sign_of_a_gpu(host: Host) -> bool:
    return bool(count_on_bus(host) or device_files(host) or kernel_module(host) or host.is_jetson)


def model_names(host: Host) -> list[str]:
    """Such as "Tesla T4", one for each GPU."""
    lines = [line for text in _descriptions(host) for line in text.splitlines()]
    return [line.partition(":")[2].strip() for line in lines if line.startswith("Model:")]


def process_has_used_gpu(host: Host) -> bool:
    """Whether this process, or one that it was forked from, has used a GPU."""
    maps = host.read("/proc/self/maps")
    return any(path in maps for path in ("/dev/nvidiactl", *OTHER_KINDS))


def shows_a_gpu(cuda_visible_devices: str, host: Host) -> bool:
    """CUDA reads the list up to its first bad entry, and refuses one that repeats itself.

    https://docs.nvidia.com/cuda/cuda-programming-guide/05-appendices/environment-variables.html
    """
    entries = [entry.strip() for entry in cuda_visible_devices.split(",")]
    if len(set(entries)) < len(entries):
        return False
    if entries[0].isdecimal():
        return int(entries[0]) < (len(device_files(host)) or count_on_bus(host) or 1)
    is_a_uuid = entries[0].startswith("GPU-")
    return is_a_uuid and any(entries[0] in text for text in _descriptions(host))


def _descriptions(host: Host) -> list[str]:
    gpus = f"{KERNEL_MODULE}/gpus"
    return [host.read(f"{gpus}/{name}/information") for name in host.list(gpus)]
