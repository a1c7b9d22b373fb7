"""Explaining why the NVIDIA driver failed, from its status and from what the machine shows."""

from __future__ import annotations

import os

from ortboot._data import statuses
from ortboot._data.libraries import DRIVER_NAMES
from ortboot._errors import Problem, Run, SetVariable
from ortboot._gpu import machine
from ortboot._system import limits
from ortboot._system.host import Host, absolute_path, is_same_path, path_entries

CONTAINER_HINT = "Start the container with `--gpus all`, or ask Kubernetes for nvidia.com/gpu."
DOES_NOT_START = Problem(
    "driver-broken",
    "The NVIDIA driver does not start.",
    ("See what `nvidia-smi` and `dmesg` say.",),
)


def driver_missing(host: Host) -> Problem:
    """Return the problem of a machine that has no driver library, with advice that suits it."""
    if machine.count_pci_gpus(host) == 0 and not host.is_wsl:
        hint = "This machine seems to have no NVIDIA GPU."
    elif host.is_container:
        hint = f"A container gets it from its host. {CONTAINER_HINT}"
    elif host.is_wsl:
        hint = "Install the NVIDIA driver on Windows, not inside WSL."
    else:
        hint = "Install NVIDIA's driver; pip and conda cannot."
    summary = f"There is no NVIDIA driver: {DRIVER_NAMES[host.system]} was not found."
    return Problem("driver-missing", summary, (hint, _describe_machine(host)))


def driver_unloadable(host: Host, reason: str) -> Problem:
    """Return the problem of a driver library that is there, but cannot be loaded."""
    evidence = (reason, "Reinstall the driver.", _describe_machine(host))
    return Problem("driver-broken", "The NVIDIA driver cannot be loaded.", evidence)


def gpu_prohibited(device_id: int, bus_address: str) -> Problem:
    """Return the problem of a GPU whose compute mode keeps every process out."""
    summary = f"GPU {device_id} is in the compute mode 'prohibited', so no process may use it."
    remedy = "Choose another GPU, or have the mode changed."
    change = Run(("sudo", "nvidia-smi", "--id", bus_address, "--compute-mode", "DEFAULT"))
    return Problem("no-device", summary, (remedy,), steps=(change,))


def init_failed(host: Host, path: str, status: int, status_name: str) -> Problem:
    """Return the problem behind a failure of cuInit.

    Args:
        host: The machine.
        path: The path of the driver library.
        status: The number that the driver returned.
        status_name: The driver's own name for that number, if it gave one.
    """
    if status in (statuses.NO_DEVICE, statuses.INVALID_DEVICE):
        return _with_status(_why_no_device(host), host, path, status, status_name)
    # cuInit takes none of the GPU's memory, but it reserves over 10 GiB of addresses.
    limit = limits.memory_limit_reached() if status == statuses.OUT_OF_MEMORY else None
    problem = limit or _problem_for_status(host, path, status)
    return _with_status(problem, host, path, status, status_name)


def context_failed(host: Host, path: str, status: int, status_name: str) -> Problem:
    """Return the problem behind a failure to create a context. See `init_failed` for arguments."""
    return _with_status(_problem_for_status(host, path, status), host, path, status, status_name)


def _with_status(problem: Problem, host: Host, path: str, status: int, status_name: str) -> Problem:
    """Add the driver's status, its path and a description of the machine to a problem."""
    evidence = (
        f"CUDA failure {status} {status_name}".rstrip(),
        f"Driver library: {path}",
        _describe_machine(host),
    )
    return problem.with_evidence(*evidence)._replace(driver_status=status)


def _problem_for_status(host: Host, path: str, status: int) -> Problem:
    """Return the usual problem for a status, or blame a stub or compat library on the path."""
    folder = os.path.dirname(path)
    if "stubs" in folder.split(os.sep):
        # Older stub libraries fail with an arbitrary status.
        status = statuses.STUB_LIBRARY
    problem = statuses.STARTUP_PROBLEMS.get(status, DOES_NOT_START)
    mismatches_kernel_module = status in (
        statuses.SYSTEM_DRIVER_MISMATCH,
        statuses.COMPAT_NOT_SUPPORTED_ON_DEVICE,
    )
    is_compat = any(part.endswith("compat") for part in folder.split(os.sep))
    if status == statuses.STUB_LIBRARY or (mismatches_kernel_module and is_compat):
        remedy = f"Take {folder} off the loader's path."
        return problem._replace(evidence=(remedy,), steps=_steps_to_remove_from_path(host, folder))
    return problem


def _why_no_device(host: Host) -> Problem:
    """Return the likeliest reason why a working driver finds no GPU."""
    if machine.device_files(host):
        checks = (_check_device_permissions, _check_visible_devices, _check_kernel_module)
    else:
        # CUDA_VISIBLE_DEVICES is the last suspect where there may be no GPU for it to hide.
        checks = (_check_gpu_is_attached, _check_kernel_module, _check_visible_devices)
    for check in checks:
        problem = check(host)
        if problem:
            return problem
    return statuses.PROBLEMS[statuses.NO_DEVICE]


def _check_device_permissions(host: Host) -> Problem | None:
    """Return a problem if this user may open none of the GPUs' device files."""
    paths = [f"{host.root}/dev/{name}" for name in machine.device_files(host)]
    if any(os.access(path, os.R_OK | os.W_OK) for path in paths):
        return None
    remedy = "Join the group that owns them. In a container that had the GPU before, restart it."
    return Problem("no-device", "This user may not open the GPU's device files in /dev.", (remedy,))


def _check_gpu_is_attached(host: Host) -> Problem | None:
    """Return a problem if this container or machine has not been given a GPU."""
    if any(map(host.exists, machine.OTHER_DEVICE_FILES)):
        return None
    if host.is_container:
        return Problem("no-device", "This container was given no GPU.", (CONTAINER_HINT,))
    if machine.count_pci_gpus(host) == 0 and not host.is_wsl:
        summary = "The driver is installed, but this machine has no NVIDIA GPU attached."
        return Problem("no-device", summary, ("Attach one, or pass fallback='cpu'.",))
    return None


def _check_kernel_module(host: Host) -> Problem | None:
    """Return a problem if there is a GPU, but NVIDIA's kernel module is not loaded."""
    if not machine.count_pci_gpus(host) or machine.kernel_module_release(host):
        return None
    summary = "There is a GPU, but no driver is running: NVIDIA's kernel module is not loaded."
    remedy = "Load it. If that fails, a kernel update or Secure Boot is the usual cause."
    return Problem("no-device", summary, (remedy,), steps=(Run(("sudo", "modprobe", "nvidia")),))


def _check_visible_devices(host: Host) -> Problem | None:
    """Return a problem if CUDA_VISIBLE_DEVICES hides every GPU."""
    visible = host.env.get("CUDA_VISIBLE_DEVICES")
    if visible is None or machine.may_leave_a_gpu_visible(visible, host):
        return None
    summary = f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU from this process."
    return Problem("no-device", summary, steps=(SetVariable("CUDA_VISIBLE_DEVICES", ""),))


def _steps_to_remove_from_path(host: Host, folder: str) -> tuple[SetVariable, ...]:
    """Return the step that takes a folder out of LD_LIBRARY_PATH, if it is in there."""
    entries = path_entries(host.env, "LD_LIBRARY_PATH")
    kept = [entry for entry in entries if not is_same_path(absolute_path(entry) or "/", folder)]
    if kept == entries:
        return ()
    return (SetVariable("LD_LIBRARY_PATH", os.pathsep.join(kept)),)


def _describe_machine(host: Host) -> str:
    """Return one line of evidence: the relevant variables, and what Linux shows of the GPUs."""
    variables = [name for name in host.env if name.endswith("_VISIBLE_DEVICES")]
    facts = [f"{name}={host.env[name]!r}" for name in variables]
    if host.system == "linux":
        count = machine.count_pci_gpus(host)
        facts += [
            f"NVIDIA GPUs on the PCI bus: {'unknown' if count is None else count}",
            f"kernel module: {machine.kernel_module_release(host) or 'not loaded'}",
            f"device files: {' '.join(machine.device_files(host)) or 'none'}",
        ]
    return "; ".join(facts)
