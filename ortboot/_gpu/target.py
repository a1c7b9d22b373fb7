"""The records that describe what an installation has to run on: a Python, a driver and GPUs."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple, Sequence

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


class DriverInfo(NamedTuple):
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


class Target(NamedTuple):
    """A machine to run on: either this one, or one that the user has described.

    A fact that is None is unknown, and is never a reason to refuse an installation.

    Attributes:
        system: "linux" or "windows", or the value of sys.platform on a system without CUDA.
        processor: The architecture, such as "x86_64" or "aarch64".
        python: The major and minor version of Python.
        jetson: Whether it is a Jetson.
        driver: Its NVIDIA driver.
        gpu: The GPU that was asked for, or else the first one.
        other_gpus: Its other GPUs, which a fix should suit as well.
        glibc: The minor version of its glibc 2.
        has_no_gpu: Whether it is known to have no NVIDIA GPU, which `gpu` being None does not say.
        is_described: Whether the user described it, as with `--gpu` and `--driver`.
    """

    system: str
    processor: str
    python: tuple[int, int]
    jetson: bool = False
    driver: DriverInfo | None = None
    gpu: Gpu | None = None
    other_gpus: tuple[Gpu, ...] = ()
    glibc: int | None = None
    has_no_gpu: bool = False
    is_described: bool = False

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
        return self._replace(gpu=gpus[first], other_gpus=others)

    def split_by_arch(self) -> list[Target]:
        """Return a target with one GPU for each compute capability, or this one if it has none."""
        by_arch: dict[int | None, Target] = {}
        for gpu in (self.gpu, *self.other_gpus):
            target = self._replace(gpu=gpu, other_gpus=())
            by_arch.setdefault(target.arch, target)
        return list(by_arch.values())

    @property
    def arch(self) -> int | None:
        """The compute capability of `gpu` as a number, or None if it is unknown."""
        return self.gpu.arch if self.gpu and self.gpu.arch else None

    def __str__(self) -> str:
        if self.has_no_gpu:
            return "this machine, which has no NVIDIA GPU"
        gpus = dict.fromkeys(f"{gpu.name} ({gpu.capability})" for gpu in self.gpus)
        return f"{', '.join(gpus) or 'any GPU'} with {self.driver or 'any driver'}"

    def driver_runs(self, cuda_major: int) -> bool:
        """Return whether the driver runs libraries of a CUDA major, or is unknown.

        The minor does not matter: https://docs.nvidia.com/deploy/cuda-compatibility/
        """
        if self.driver is None or self.driver.cuda is None:
            return True
        newest_major, _ = self.driver.cuda
        return cuda_major <= newest_major

    def driver_compiles(self, ptx_of_cuda: tuple[int, int]) -> bool:
        """Return whether the driver compiles PTX of a CUDA major and minor, or is unknown."""
        return self.driver is None or self.driver.cuda is None or ptx_of_cuda <= self.driver.cuda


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
