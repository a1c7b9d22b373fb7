"""The records that describe what an installation has to run on: a Python, a driver and GPUs."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple, Optional, Sequence, Tuple

from ortboot._data import gpus as gpu_tables
from ortboot._system.host import Host, version_numbers


class Gpu(NamedTuple):
    """One GPU.

    Attributes:
        id: Its number in CUDA, counted among the GPUs that the process can see.
        name: Its model, such as "Tesla T4".
        arch: Its compute capability as a number, such as 86 for 8.6, or 0 if that is unknown.
        uuid: Its UUID as nvidia-smi writes it, if that is known.
    """

    id: int
    name: str
    arch: int
    uuid: str = ""

    @property
    def capability(self) -> str:
        """The compute capability as people write it, such as "8.6"."""
        major, minor = divmod(self.arch, 10)
        return f"{major}.{minor}"

    def __str__(self) -> str:
        return f"GPU {self.id} ({self.name}, compute capability {self.capability})"


class Driver(NamedTuple):
    """An NVIDIA driver.

    Attributes:
        cuda: The major and minor of the newest CUDA that it runs, or None if that is unknown.
        path: The path of the driver library, if it is on this machine.
        release: Its own version, such as "535.104.05", if that is known.
    """

    cuda: tuple[int, int] | None
    path: str = ""
    release: str = ""

    def __str__(self) -> str:
        name = f"driver {self.release}" if self.release else "this driver"
        return "{} (CUDA {}.{})".format(name, *self.cuda) if self.cuda else name


# A machine that the user has described is a GPU and its driver. Either may be unknown.
Machine = Tuple[Optional[Gpu], Optional[Driver]]


class Target(NamedTuple):
    """A machine to run on: either this one, or one or more that the user has described.

    A fact that is None is unknown, and is never a reason to refuse an installation.

    Attributes:
        system: "linux" or "windows", or the value of sys.platform on a system without CUDA.
        processor: The architecture, such as "x86_64" or "aarch64".
        python: The major and minor version of Python.
        jetson: Whether it is a Jetson.
        driver: Its NVIDIA driver, or the oldest known one if there are several machines.
        gpu: The GPU that was asked for, or else the first one.
        other_gpus: Its other GPUs, which a fix should suit as well.
        glibc: The minor version of its glibc 2.
        has_no_gpu: Whether it is known to have no NVIDIA GPU, which `gpu` being None does not say.
        is_described: Whether the user described it, as with `--gpu` and `--driver`.
        machines: Each described GPU with its own driver. It is empty unless the drivers differ.
    """

    system: str
    processor: str
    python: tuple[int, int]
    jetson: bool = False
    driver: Driver | None = None
    gpu: Gpu | None = None
    other_gpus: tuple[Gpu, ...] = ()
    glibc: int | None = None
    has_no_gpu: bool = False
    is_described: bool = False
    machines: tuple[Machine, ...] = ()

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """All the known GPUs, with `gpu` first."""
        return (self.gpu, *self.other_gpus) if self.gpu else ()

    def with_gpus(self, gpus: Sequence[Gpu], first: int = 0) -> Target:
        """Return a copy with these GPUs, of which the one at index `first` becomes `gpu`.

        If there is no such index, return the target unchanged.
        """
        if first >= len(gpus):
            return self
        others = tuple(gpu for gpu in gpus if gpu is not gpus[first])
        return self._replace(gpu=gpus[first], other_gpus=others, machines=())

    def describing(self, machines: Sequence[Machine]) -> Target:
        """Return a target for the machines that the user has described, on this system and Python.

        Each machine is a GPU and its driver, either of which may be unknown. The GPUs are numbered
        in order.
        """
        gpus: list[Gpu] = []
        numbered = []
        for gpu, driver in machines:
            if gpu:
                gpu = gpu._replace(id=len(gpus))
                gpus.append(gpu)
            numbered.append((gpu, driver))
        drivers = dict.fromkeys(driver for _, driver in machines)
        return self._replace(
            driver=min(filter(None, drivers), key=_age_order, default=None),
            gpu=gpus[0] if gpus else None,
            other_gpus=tuple(gpus[1:]),
            has_no_gpu=False,
            is_described=True,
            machines=tuple(numbered) if len(drivers) > 1 else (),
        )

    def split_by_gpu(self) -> list[Target]:
        """Return a target for each GPU, with that GPU's own driver. The list is never empty."""
        # Setting `driver` to None asks about any driver, and so sets the machines' own aside too.
        if self.machines and self.driver:
            pairs = self.machines
        else:
            pairs = tuple((gpu, self.driver) for gpu in (self.gpu, *self.other_gpus))
        return [
            self._replace(gpu=gpu, driver=driver, other_gpus=(), machines=())
            for gpu, driver in pairs
        ]

    def split_by_arch(self) -> list[Target]:
        """Return a target with one GPU for each distinct pair of compute capability and driver."""
        distinct: dict[tuple[int | None, Driver | None], Target] = {}
        for target in self.split_by_gpu():
            distinct.setdefault((target.arch, target.driver), target)
        return list(distinct.values())

    def why_impossible(self) -> str:
        """Return a sentence that says why a machine of this target cannot exist, or else ""."""
        if self.driver and self.driver.path:
            return ""  # The driver was found on this machine, which evidently exists.
        for target in self.split_by_gpu():
            reason = target.gpu and _why_impossible(target.gpu, target.driver, self.processor)
            if reason:
                return reason
        return ""

    @property
    def arch(self) -> int | None:
        """The compute capability of `gpu` as a number, or None if it is unknown."""
        return self.gpu.arch if self.gpu and self.gpu.arch else None

    def __str__(self) -> str:
        if self.has_no_gpu:
            return "this machine, which has no NVIDIA GPU"
        if self.machines and self.driver:
            return " and ".join(dict.fromkeys(map(str, self.split_by_gpu())))
        gpus = dict.fromkeys(f"{gpu.name} ({gpu.capability})" for gpu in self.gpus)
        return f"{', '.join(gpus) or 'any GPU'} with {self.driver or 'any driver'}"

    def driver_runs(self, cuda_major: int) -> bool:
        """Return whether the driver runs libraries of a CUDA major, or is unknown.

        The minor does not matter: https://docs.nvidia.com/deploy/cuda-compatibility/
        """
        if self.driver is None or self.driver.cuda is None:
            return True
        newest_major, _ = self.driver.cuda
        if cuda_major == newest_major == 11:
            oldest = gpu_tables.OLDEST_DRIVER_FOR_CUDA_11.get(self.system, "")
            return not _is_certainly_older(self.driver.release, oldest)
        return cuda_major <= newest_major

    def driver_compiles(self, ptx_of_cuda: tuple[int, int]) -> bool:
        """Return whether the driver compiles PTX of a CUDA major and minor, or is unknown."""
        return self.driver is None or self.driver.cuda is None or ptx_of_cuda <= self.driver.cuda


def _is_certainly_older(release: str, other: str) -> bool:
    """Return whether a driver is older than another. A bare branch may be any of its releases."""
    numbers = version_numbers(release)
    return len(numbers) > 1 and numbers < version_numbers(other)[: len(numbers)]


def _age_order(driver: Driver) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return a key that sorts drivers from the oldest, with those of an unknown CUDA last."""
    # A bare branch such as 450 gets the benefit of the doubt, so it comes after 450.51.
    return driver.cuda or (sys.maxsize,), (*version_numbers(driver.release), sys.maxsize)


def _why_impossible(gpu: Gpu, driver: Driver | None, processor: str) -> str:
    """Return a sentence that says why a GPU cannot have a driver or a processor, or else ""."""
    name = f"{gpu.name} (compute capability {gpu.capability})"
    letters = "".join(filter(str.isalnum, gpu.name.lower()))
    is_superchip = any(model in letters for model in gpu_tables.ARM_ONLY_NAMES)
    if processor == "x86_64" and (is_superchip or gpu.arch in gpu_tables.ARM_ONLY_ARCHS):
        return f"{name} comes only with an Arm processor, but this Python is for x86-64."

    if not driver or not driver.release:
        return ""
    branch = gpu_tables.branch_of(version_numbers(driver.release)[0])
    first, last = gpu_tables.driver_range(gpu.arch)
    if first and branch < first:
        return f"{name} needs driver {first} or later, so it cannot have driver {driver.release}."
    if last and branch > last:
        return f"The last driver for {name} is {last}, so it cannot have driver {driver.release}."
    return ""


def this_python(host: Host) -> Target:
    """Return a target for this system and Python, with the driver and the GPUs still unknown."""
    python = (sys.version_info.major, sys.version_info.minor)
    return Target(host.system, host.processor, python, host.is_jetson, glibc=_glibc_minor())


def _glibc_minor() -> int | None:
    """Return the minor version of glibc, 0 on a Linux without glibc, or None on other systems."""
    if sys.platform != "linux":
        return None
    try:
        _major, minor, *_ = version_numbers(os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (OSError, ValueError):
        return 0  # This is musl, for which there are no wheels.
    return minor
