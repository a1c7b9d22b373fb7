"""Turning the driver's bare error numbers into causes, with the machine's evidence."""

from __future__ import annotations

import os

from . import _catalog, _shell
from ._errors import OrtbootError, error
from ._host import Host, numbers

NOT_INITIALIZED, NO_DEVICE, INVALID_DEVICE = 3, 100, 101
STUB, BUSY, MODULE_MISMATCH, NOT_FORWARD_COMPATIBLE = 34, 46, 803, 804
STATUSES = {
    2: ("out-of-memory", "The GPU has too little free memory even to start CUDA."),
    STUB: ("driver-broken", "The driver library is the toolkit's stub, which is only for linking."),
    35: ("driver-too-old", "The NVIDIA driver is too old."),
    BUSY: ("no-device", "The GPU is busy: it is in exclusive mode and another process has it."),
    304: ("driver-broken", "The system refused the driver a resource; a sandbox can do that."),
    802: ("driver-broken", "The GPUs are not ready; start the nvidia-fabricmanager service."),
    MODULE_MISMATCH: (
        "driver-broken",
        "The driver library and the kernel module are of different releases. "
        "After a driver update, a reboot cures that.",
    ),
    NOT_FORWARD_COMPATIBLE: (
        "driver-broken",
        "The driver library is newer than the kernel module, which only data-centre GPUs allow.",
    ),
    999: ("driver-broken", "The driver failed. After a suspend, reload nvidia_uvm or reboot."),
}
CONTAINER_HINT = "Start the container with `--gpus all`, or ask Kubernetes for nvidia.com/gpu."
COMPAT_FOLDER = "/usr/local/cuda/compat"


def absent(host: Host) -> OrtbootError:
    if _gpus_on_bus(host) == 0 and not _in_wsl(host):
        hint = "This machine seems to have no NVIDIA GPU."
    elif _in_container(host):
        hint = f"A container gets it from its host. {CONTAINER_HINT}"
    elif _in_wsl(host):
        hint = "Install the NVIDIA driver on Windows, not inside WSL."
    else:
        hint = "Install NVIDIA's driver; pip and conda cannot."
    name = _catalog.DRIVER_NAMES[host.system]
    return error(
        "driver-missing", f"There is no NVIDIA driver: {name} was not found.", hint, *_facts(host)
    )


def unloadable(host: Host, reason: str) -> OrtbootError:
    return error("driver-broken", "The NVIDIA driver cannot be loaded.", reason, *_facts(host))


def forked() -> OrtbootError:
    return error(
        "forked",
        "This process was forked after its parent had started CUDA, so it cannot use CUDA.",
        "Call only ortboot.preload() before the fork and create sessions after it, or use "
        "multiprocessing's 'spawn' method.",
    )


def too_old(host: Host, path: str, version: tuple[int, ...], cuda: int) -> OrtbootError:
    branch = _catalog.DRIVER_BRANCHES.get(cuda)
    compat = [name for name in host.list(COMPAT_FOLDER) if name.startswith("libcuda.so.")]
    usable = branch and any(numbers(name)[:1] >= (branch,) for name in compat)
    return error(
        "driver-too-old",
        f"The NVIDIA driver supports CUDA {version[0]}.{version[1]}, "
        f"but this ONNX Runtime is built for CUDA {cuda}.",
        f"Update the driver{f' to {branch} or later' if branch else ''}, or use an older build.",
        f"On a data-centre GPU, putting {COMPAT_FOLDER} on LD_LIBRARY_PATH also works."
        if usable
        else "",
        f"Driver library: {path}",
        predicted=True,
    )


def from_status(host: Host, path: str, status: int, label: str) -> OrtbootError:
    evidence = [f"CUDA failure {status} {label}".rstrip(), f"Driver library: {path}", *_facts(host)]
    if status in (NO_DEVICE, INVALID_DEVICE):
        summary, fix = _why_no_device(host)
        return error("no-device", summary, *evidence, fix=fix)
    if "stubs" in path.split(os.sep):
        status = STUB
    code, summary = STATUSES.get(status, ("driver-broken", "The NVIDIA driver does not start."))
    fix = []
    if status == STUB or (status in (MODULE_MISMATCH, NOT_FORWARD_COMPATIBLE) and "compat" in path):
        summary += f" Take {os.path.dirname(path)} off the loader's path."
        fix = _without_folder_of(host, path)
    problem = error(code, summary, *evidence, fix=fix)
    problem._busy = status == BUSY
    return problem


def _why_no_device(host: Host) -> tuple[str, list[str]]:
    visible = host.env.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and (visible != "0" or _device_files(host)):
        summary = f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU from this process."
        return summary, [_shell.assign(host, "CUDA_VISIBLE_DEVICES", "")]
    if _device_files(host):
        if not all(
            os.access(f"{host.root}/dev/{n}", os.R_OK | os.W_OK) for n in _device_files(host)
        ):
            return "This user may not open the GPU's device files in /dev.", []
    elif _in_container(host):
        return f"This container was given no GPU. {CONTAINER_HINT}", []
    elif _gpus_on_bus(host) and not _kernel_module(host):
        return (
            "There is a GPU, but no driver is running: NVIDIA's kernel module is not loaded. "
            "A kernel update or Secure Boot is the usual cause.",
            ["sudo modprobe nvidia"],
        )
    elif _gpus_on_bus(host) == 0 and not _in_wsl(host):
        return "The driver is installed, but this machine has no NVIDIA GPU attached.", []
    return "The driver is installed, but it finds no GPU. See what `nvidia-smi` says.", []


def _without_folder_of(host: Host, path: str) -> list[str]:
    entries = host.env.get("LD_LIBRARY_PATH", "").split(":")
    kept = [e for e in entries if os.path.realpath(e) != os.path.realpath(os.path.dirname(path))]
    return [_shell.assign(host, "LD_LIBRARY_PATH", ":".join(kept))] if kept != entries else []


def _facts(host: Host) -> list[str]:
    variables = [name for name in host.env if name.endswith("_VISIBLE_DEVICES")]
    facts = [f"{name}={host.env[name]!r}" for name in variables]
    if host.system == "linux":
        count = _gpus_on_bus(host)
        facts += [
            f"NVIDIA GPUs on the PCI bus: {'unknown' if count is None else count}",
            f"kernel module: {_kernel_module(host) or 'not loaded'}",
            f"device files: {' '.join(_device_files(host)) or 'none'}",
        ]
    return ["; ".join(facts)]


def _gpus_on_bus(host: Host) -> int | None:
    devices = [f"/sys/bus/pci/devices/{name}" for name in host.list("/sys/bus/pci/devices")]
    if not devices or host.exists("/etc/nv_tegra_release"):  # a Jetson's GPU is on no bus
        return None
    ids = [(host.read(f"{path}/vendor"), host.read(f"{path}/class")) for path in devices]
    return sum(vendor.strip() == "0x10de" and kind.startswith("0x03") for vendor, kind in ids)


def _kernel_module(host: Host) -> str:
    words = host.read("/proc/driver/nvidia/version").split()
    return next((word for word in words if word.replace(".", "").isdecimal() and "." in word), "")


def _device_files(host: Host) -> list[str]:
    return [name for name in host.list("/dev") if name[:6] == "nvidia" and name[6:].isdecimal()]


def _in_container(host: Host) -> bool:
    variables = ("KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES", "container")
    files = ("/.dockerenv", "/run/.containerenv")
    return any(name in host.env for name in variables) or any(map(host.exists, files))


def _in_wsl(host: Host) -> bool:
    return "microsoft" in host.read("/proc/sys/kernel/osrelease").lower()
