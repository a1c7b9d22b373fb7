"""What Linux shows of NVIDIA's GPUs without the driver library being asked."""

from __future__ import annotations

from ortboot._system.host import Host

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


def is_mapped(host: Host) -> bool:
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
