"""What files show about this machine's NVIDIA driver and GPUs.

The driver itself knows more, but it is slow to start, and a process that has started it can no
longer fork safely. Nothing here starts it.
"""

from __future__ import annotations

from ortboot._binary import BinaryError
from ortboot._data.libraries import DRIVER_NAMES
from ortboot._gpu.target import Driver, Gpu, Target, this_python
from ortboot._system import loader_path
from ortboot._system.host import Host

# https://docs.kernel.org/PCI/sysfs-pci.html
PCI_DEVICES = "/sys/bus/pci/devices"
NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"
KERNEL_MODULE_FOLDER = "/proc/driver/nvidia"
# WSL2 and Jetson have these in place of /dev/nvidia0.
OTHER_DEVICE_FILES = ("/dev/dxg", "/dev/nvmap")


def this_machine(host: Host) -> Target:
    """Return this machine as a target, with as much of its driver and GPUs as files show."""
    target = this_python(host)
    if host.system not in DRIVER_NAMES:
        return target._replace(has_no_gpu=True)
    path = loader_path.driver_file(host)
    if not path and not has_any_sign_of_a_gpu(host):
        return target._replace(has_no_gpu=True)
    return target._replace(driver=driver_from_files(path, host)).with_gpus(_gpus_from_files(host))


def driver_from_files(path: str, host: Host) -> Driver | None:
    """Describe the driver library at a path without loading it. Return None if that fails."""
    # `names` imports `re` and `difflib`, which are too slow for every start-up.
    from ortboot._gpu import names

    if not path:
        return None
    if host.is_jetson:
        driver = names.parse_jetson_release(host.read("/etc/nv_tegra_release"))
    elif host.system == "windows":
        driver = names.parse_driver(_windows_driver_release(path))
    else:
        driver = names.parse_driver(loader_path.driver_release(path) or "")
    return driver._replace(path=path) if driver else None


def _gpus_from_files(host: Host) -> list[Gpu]:
    """Return the GPUs that the kernel module lists, numbered as CUDA is likely to number them.

    Return none at all if a model is unknown, or if CUDA_VISIBLE_DEVICES may have reordered them.
    """
    from ortboot._gpu.names import parse_arch

    found = [(parse_arch(name) or 0, name) for name in _model_names(host)]
    if host.env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        found.sort(key=lambda pair: -pair[0])  # CUDA puts the fastest first, usually the newest.
    archs = {arch for arch, _ in found}
    if 0 in archs or (len(archs) > 1 and "CUDA_VISIBLE_DEVICES" in host.env):
        return []
    return [Gpu(number, name, arch) for number, (arch, name) in enumerate(found)]


def _windows_driver_release(path: str) -> str:
    """Return the release of a Windows driver library, or "" if it cannot be read.

    It is in the last five digits of the file's version: driver 560.94 has version 32.0.15.6094.
    """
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


def count_pci_gpus(host: Host) -> int | None:
    """Return the number of NVIDIA GPUs on the PCI bus, or None if the bus cannot tell."""
    devices = [f"{PCI_DEVICES}/{name}" for name in host.list(PCI_DEVICES)]
    if not devices or host.is_jetson:  # A Jetson's GPU is not on the PCI bus.
        return None
    nvidia = [path for path in devices if host.read(f"{path}/vendor").strip() == NVIDIA_VENDOR]
    return len([path for path in nvidia if host.read(f"{path}/class").startswith(DISPLAY_CLASS)])


def kernel_module_release(host: Host) -> str:
    """Return the release of NVIDIA's kernel module, such as "580.95.05", or "" if not loaded."""
    for word in host.read(f"{KERNEL_MODULE_FOLDER}/version").split():
        if "." in word and word.replace(".", "").isdecimal():
            return word
    return ""


def device_files(host: Host) -> list[str]:
    """Return the names of the GPUs' own files in /dev, such as nvidia0 but not nvidiactl."""
    return [name for name in host.list("/dev", "nvidia") if name[len("nvidia") :].isdecimal()]


def has_any_sign_of_a_gpu(host: Host) -> bool:
    """Return whether files show an NVIDIA GPU. The slowest look, at the bus, comes last."""
    return bool(
        device_files(host) or kernel_module_release(host) or host.is_jetson or count_pci_gpus(host)
    )


def _model_names(host: Host) -> list[str]:
    """Return the model of each GPU, such as "Tesla T4", in the order of the PCI bus."""
    lines = [line for text in _gpu_descriptions(host) for line in text.splitlines()]
    return [line.partition(":")[2].strip() for line in lines if line.startswith("Model:")]


def process_has_used_gpu(host: Host) -> bool:
    """Return whether this process, or one that it was forked from, has mapped a GPU's device."""
    maps = host.read("/proc/self/maps")
    return any(path in maps for path in ("/dev/nvidiactl", *OTHER_DEVICE_FILES))


def may_leave_a_gpu_visible(cuda_visible_devices: str, host: Host) -> bool:
    """Return False if the host's files show that a value of CUDA_VISIBLE_DEVICES selects no GPU.

    CUDA reads the list up to its first bad entry, and refuses a list that repeats an entry.
    https://docs.nvidia.com/cuda/cuda-programming-guide/05-appendices/environment-variables.html
    """
    entries = [entry.strip() for entry in cuda_visible_devices.split(",")]
    if len(set(entries)) < len(entries):
        return False
    if entries[0].isdecimal():
        return int(entries[0]) < (len(device_files(host)) or count_pci_gpus(host) or 1)
    if entries[0].startswith("GPU-"):
        descriptions = _gpu_descriptions(host)  # Windows and WSL have none.
        return not descriptions or any(entries[0] in text for text in descriptions)
    return entries[0].startswith("MIG-")  # Only the driver knows the names of MIG instances.


def _gpu_descriptions(host: Host) -> list[str]:
    """Return the text in which the kernel module describes each GPU."""
    gpus = f"{KERNEL_MODULE_FOLDER}/gpus"
    return [host.read(f"{gpus}/{name}/information") for name in host.list(gpus)]
