"""Turning the driver's bare error numbers into causes, with the machine's evidence."""

from __future__ import annotations

import os

from ortboot._data import statuses
from ortboot._data.libraries import DRIVER_NAMES
from ortboot._errors import Problem, Run, SetVariable
from ortboot._gpu import machine
from ortboot._system import limits
from ortboot._system.host import Host, absolute_path, path_entries

CONTAINER_HINT = "Start the container with `--gpus all`, or ask Kubernetes for nvidia.com/gpu."
DESCRIPTORS_TO_START = 64  # one GPU takes about 35
DOES_NOT_START = Problem(
    "driver-broken",
    "The NVIDIA driver does not start.",
    ("See what `nvidia-smi` and `dmesg` say.",),
)


def driver_missing(host: Host) -> Problem:
    if machine.count_on_bus(host) == 0 and not host.is_wsl:
        hint = "This machine seems to have no NVIDIA GPU."
    elif host.is_container:
        hint = f"A container gets it from its host. {CONTAINER_HINT}"
    elif host.is_wsl:
        hint = "Install the NVIDIA driver on Windows, not inside WSL."
    else:
        hint = "Install NVIDIA's driver; pip and conda cannot."
    summary = f"There is no NVIDIA driver: {DRIVER_NAMES[host.system]} was not found."
    return Problem("driver-missing", summary, (hint, _facts(host)))


def driver_unloadable(host: Host, reason: str) -> Problem:
    evidence = (reason, "Reinstall the driver.", _facts(host))
    return Problem("driver-broken", "The NVIDIA driver cannot be loaded.", evidence)


def gpu_prohibited(device_id: int, bus_address: str) -> Problem:
    summary = f"GPU {device_id} is in the compute mode 'prohibited', so no process may use it."
    remedy = "Choose another GPU, or have the mode changed."
    change = Run(("sudo", "nvidia-smi", "--id", bus_address, "--compute-mode", "DEFAULT"))
    return Problem("no-device", summary, (remedy,), steps=(change,))


def init_failed(host: Host, path: str, status: int, label: str) -> Problem:
    """`path` is the driver library, and `label` its own name for the status."""
    if status in (statuses.NO_DEVICE, statuses.INVALID_DEVICE):
        return _with_status(_no_device(host), host, path, status, label)
    # cuInit takes none of the GPU's memory, but it reserves over 10 GiB of addresses.
    limit = limits.memory_limit_reached() if status == statuses.OUT_OF_MEMORY else None
    return _with_status(limit or _cause(host, path, status), host, path, status, label)


def context_failed(host: Host, path: str, status: int, label: str) -> Problem:
    return _with_status(_cause(host, path, status), host, path, status, label)


def too_few_descriptors(status: int) -> Problem | None:
    """To be asked first, as gathering any other evidence takes descriptors."""
    if status not in (statuses.OPERATING_SYSTEM, statuses.UNKNOWN):
        return None
    free = limits.free_descriptors()
    if free is None or free >= DESCRIPTORS_TO_START:
        return None
    return limits.out_of_descriptors().with_evidence(f"CUDA failure {status}, with {free} free.")


def _with_status(problem: Problem, host: Host, path: str, status: int, label: str) -> Problem:
    evidence = (f"CUDA failure {status} {label}".rstrip(), f"Driver library: {path}", _facts(host))
    return problem.with_evidence(*evidence)._replace(driver_status=status)


def _cause(host: Host, path: str, status: int) -> Problem:
    folder = os.path.dirname(path)
    if "stubs" in folder.split(os.sep):  # older stubs fail with any number
        status = statuses.STUB_LIBRARY
    problem = statuses.STARTUP_PROBLEMS.get(status, DOES_NOT_START)
    at_odds_with_kernel = status in (
        statuses.SYSTEM_DRIVER_MISMATCH,
        statuses.COMPAT_NOT_SUPPORTED_ON_DEVICE,
    )
    is_compat = any(part.endswith("compat") for part in folder.split(os.sep))
    if status == statuses.STUB_LIBRARY or (at_odds_with_kernel and is_compat):
        remedy = f"Take {folder} off the loader's path."
        return problem._replace(evidence=(remedy,), steps=_take_off_the_path(host, folder))
    return problem


def _no_device(host: Host) -> Problem:
    """The variable is blamed only where the machine has a GPU to hide."""
    if machine.device_files(host):
        problem = _forbidden_devices(host) or _hidden_by_variable(host) or _no_kernel_module(host)
    else:
        problem = _no_gpu_given(host) or _no_kernel_module(host) or _hidden_by_variable(host)
    return problem or statuses.PROBLEMS[statuses.NO_DEVICE]


def _forbidden_devices(host: Host) -> Problem | None:
    paths = [f"{host.root}/dev/{name}" for name in machine.device_files(host)]
    if any(os.access(path, os.R_OK | os.W_OK) for path in paths):
        return None
    remedy = "Join the group that owns them. In a container that had the GPU before, restart it."
    return Problem("no-device", "This user may not open the GPU's device files in /dev.", (remedy,))


def _no_gpu_given(host: Host) -> Problem | None:
    if any(map(host.exists, machine.OTHER_KINDS)):
        return None
    if host.is_container:
        return Problem("no-device", "This container was given no GPU.", (CONTAINER_HINT,))
    if machine.count_on_bus(host) == 0 and not host.is_wsl:
        summary = "The driver is installed, but this machine has no NVIDIA GPU attached."
        return Problem("no-device", summary, ("Attach one, or pass fallback='cpu'.",))
    return None


def _no_kernel_module(host: Host) -> Problem | None:
    if not machine.count_on_bus(host) or machine.kernel_module(host):
        return None
    summary = "There is a GPU, but no driver is running: NVIDIA's kernel module is not loaded."
    remedy = "Load it. If that fails, a kernel update or Secure Boot is the usual cause."
    return Problem("no-device", summary, (remedy,), steps=(Run(("sudo", "modprobe", "nvidia")),))


def _hidden_by_variable(host: Host) -> Problem | None:
    visible = host.env.get("CUDA_VISIBLE_DEVICES")
    if visible is None or machine.shows_a_gpu(visible, host):
        return None
    summary = f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU from this process."
    return Problem("no-device", summary, steps=(SetVariable("CUDA_VISIBLE_DEVICES", ""),))


def _take_off_the_path(host: Host, folder: str) -> tuple[SetVariable, ...]:
    entries, real_folder = path_entries(host.env, "LD_LIBRARY_PATH"), os.path.realpath(folder)
    kept = [
        entry for entry in entries if os.path.realpath(absolute_path(entry) or "/") != real_folder
    ]
    if kept == entries:
        return ()
    return (SetVariable("LD_LIBRARY_PATH", os.pathsep.join(kept)),)


def _facts(host: Host) -> str:
    variables = [name for name in host.env if name.endswith("_VISIBLE_DEVICES")]
    facts = [f"{name}={host.env[name]!r}" for name in variables]
    if host.system == "linux":
        count = machine.count_on_bus(host)
        facts += [
            f"NVIDIA GPUs on the PCI bus: {'unknown' if count is None else count}",
            f"kernel module: {machine.kernel_module(host) or 'not loaded'}",
            f"device files: {' '.join(machine.device_files(host)) or 'none'}",
        ]
    return "; ".join(facts)
