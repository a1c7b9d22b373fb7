"""Turning the driver's bare error numbers into causes, with the machine's evidence."""

from __future__ import annotations

import os

from ortboot._facts.libraries import DRIVER_NAMES
from ortboot._machine.host import Host, path_entries
from ortboot._problem import Problem, Run, SetVariable

# CUresult: https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__TYPES.html
SUCCESS = 0
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
STUB_LIBRARY = 34
INSUFFICIENT_DRIVER = 35
DEVICE_UNAVAILABLE = 46
NO_DEVICE = 100
INVALID_DEVICE = 101
OPERATING_SYSTEM = 304
NOT_FOUND = 500
SYSTEM_NOT_READY = 802
SYSTEM_DRIVER_MISMATCH = 803
COMPAT_NOT_SUPPORTED_ON_DEVICE = 804
UNKNOWN = 999

MEANINGS = {
    OUT_OF_MEMORY: ("out-of-memory", "The GPU has too little free memory even to start CUDA."),
    STUB_LIBRARY: (
        "driver-broken",
        "The driver library is the toolkit's stub, which is only for linking.",
    ),
    INSUFFICIENT_DRIVER: ("driver-too-old", "The NVIDIA driver is too old."),
    DEVICE_UNAVAILABLE: (
        "no-device",
        "The GPU is busy: it is in exclusive mode and another process has it.",
    ),
    OPERATING_SYSTEM: (
        "driver-broken",
        "The system refused the driver a resource; a sandbox can do that.",
    ),
    SYSTEM_NOT_READY: (
        "driver-broken",
        "The GPUs are not ready; start the nvidia-fabricmanager service.",
    ),
    SYSTEM_DRIVER_MISMATCH: (
        "driver-broken",
        "The driver library and the kernel module are of different releases. "
        "After a driver update, a reboot cures that.",
    ),
    COMPAT_NOT_SUPPORTED_ON_DEVICE: (
        "driver-broken",
        "The driver library is newer than the kernel module, which only data-centre GPUs allow.",
    ),
    UNKNOWN: ("driver-broken", "The driver failed. After a suspend, reload nvidia_uvm or reboot."),
}
FORKED = Problem(
    "forked",
    "This process was forked after its parent had started CUDA, so it cannot use CUDA.",
    (
        "Call only ortboot.preload() before the fork and create sessions after it, or use "
        "multiprocessing's 'spawn' method.",
    ),
)
CONTAINER_HINT = "Start the container with `--gpus all`, or ask Kubernetes for nvidia.com/gpu."

# https://docs.kernel.org/PCI/sysfs-pci.html
PCI_DEVICES, NVIDIA_VENDOR, DISPLAY_CLASS = "/sys/bus/pci/devices", "0x10de", "0x03"


def absent(host: Host) -> Problem:
    if _gpus_on_bus(host) == 0 and not _in_wsl(host):
        hint = "This machine seems to have no NVIDIA GPU."
    elif _in_container(host):
        hint = f"A container gets it from its host. {CONTAINER_HINT}"
    elif _in_wsl(host):
        hint = "Install the NVIDIA driver on Windows, not inside WSL."
    else:
        hint = "Install NVIDIA's driver; pip and conda cannot."
    summary = f"There is no NVIDIA driver: {DRIVER_NAMES[host.system]} was not found."
    return Problem("driver-missing", summary, (hint, _facts(host)))


def unloadable(host: Host, reason: str) -> Problem:
    return Problem("driver-broken", "The NVIDIA driver cannot be loaded.", (reason, _facts(host)))


def from_status(host: Host, path: str, status: int, label: str) -> Problem:
    """`path` is the driver library, and `label` its own name for the status."""
    if status in (NO_DEVICE, INVALID_DEVICE):
        problem = _no_device(host)
    else:
        problem = _does_not_start(host, path, status)
    evidence = (f"CUDA failure {status} {label}".rstrip(), f"Driver library: {path}", _facts(host))
    return problem._replace(evidence=evidence, driver_status=status)


def _does_not_start(host: Host, path: str, status: int) -> Problem:
    if "stubs" in path.split(os.sep):  # older stubs fail with any number
        status = STUB_LIBRARY
    code, summary = MEANINGS.get(status, ("driver-broken", "The NVIDIA driver does not start."))
    at_odds_with_kernel = status in (SYSTEM_DRIVER_MISMATCH, COMPAT_NOT_SUPPORTED_ON_DEVICE)
    if status == STUB_LIBRARY or (at_odds_with_kernel and "compat" in path):
        folder = os.path.dirname(path)
        summary += f" Take {folder} off the loader's path."
        return Problem(code, summary, steps=_take_off_the_path(host, folder))
    return Problem(code, summary)


def _no_device(host: Host) -> Problem:
    visible, device_files = host.env.get("CUDA_VISIBLE_DEVICES"), _device_files(host)
    if visible is not None and (visible != "0" or device_files):
        summary = f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU from this process."
        return Problem("no-device", summary, steps=(SetVariable("CUDA_VISIBLE_DEVICES", ""),))
    if device_files:
        paths = [f"{host.root}/dev/{name}" for name in device_files]
        if not all(os.access(path, os.R_OK | os.W_OK) for path in paths):
            return Problem("no-device", "This user may not open the GPU's device files in /dev.")
    elif _in_container(host):
        return Problem("no-device", f"This container was given no GPU. {CONTAINER_HINT}")
    elif _gpus_on_bus(host) and not _kernel_module(host):
        summary = (
            "There is a GPU, but no driver is running: NVIDIA's kernel module is not loaded. "
            "A kernel update or Secure Boot is the usual cause."
        )
        return Problem("no-device", summary, steps=(Run(("sudo", "modprobe", "nvidia")),))
    elif _gpus_on_bus(host) == 0 and not _in_wsl(host):
        summary = "The driver is installed, but this machine has no NVIDIA GPU attached."
        return Problem("no-device", summary)
    summary = "The driver is installed, but it finds no GPU. See what `nvidia-smi` says."
    return Problem("no-device", summary)


def _take_off_the_path(host: Host, folder: str) -> tuple[SetVariable, ...]:
    entries = path_entries(host.env, "LD_LIBRARY_PATH")
    kept = [entry for entry in entries if os.path.realpath(entry) != os.path.realpath(folder)]
    if kept == entries:
        return ()
    return (SetVariable("LD_LIBRARY_PATH", os.pathsep.join(kept)),)


def _facts(host: Host) -> str:
    variables = [name for name in host.env if name.endswith("_VISIBLE_DEVICES")]
    facts = [f"{name}={host.env[name]!r}" for name in variables]
    if host.system == "linux":
        count = _gpus_on_bus(host)
        facts += [
            f"NVIDIA GPUs on the PCI bus: {'unknown' if count is None else count}",
            f"kernel module: {_kernel_module(host) or 'not loaded'}",
            f"device files: {' '.join(_device_files(host)) or 'none'}",
        ]
    return "; ".join(facts)


def _gpus_on_bus(host: Host) -> int | None:
    devices = [f"{PCI_DEVICES}/{name}" for name in host.list(PCI_DEVICES)]
    if not devices or host.is_jetson:  # a Jetson's GPU is on no bus
        return None
    nvidia = [path for path in devices if host.read(f"{path}/vendor").strip() == NVIDIA_VENDOR]
    return len([path for path in nvidia if host.read(f"{path}/class").startswith(DISPLAY_CLASS)])


def _kernel_module(host: Host) -> str:
    """The running module's release, such as "580.95.05", or ""."""
    for word in host.read("/proc/driver/nvidia/version").split():
        if "." in word and word.replace(".", "").isdecimal():
            return word
    return ""


def _device_files(host: Host) -> list[str]:
    """Those of GPUs, such as nvidia0; not nvidiactl."""
    names = [name for name in host.list("/dev") if name.startswith("nvidia")]
    return [name for name in names if name[len("nvidia") :].isdecimal()]


def _in_container(host: Host) -> bool:
    variables = ("KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES", "container")
    files = ("/.dockerenv", "/run/.containerenv")
    return any(name in host.env for name in variables) or any(map(host.exists, files))


def _in_wsl(host: Host) -> bool:
    return "microsoft" in host.read("/proc/sys/kernel/osrelease").lower()
