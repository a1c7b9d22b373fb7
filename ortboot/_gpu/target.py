"""What an installation has to run on. It may be this machine, or one that is only described."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple, Sequence

from ortboot._system.host import Host, version_numbers


class Gpu(NamedTuple):
    id: int
    name: str
    arch: int  # 86 for compute capability 8.6; 0 if the driver would not say
    uuid: str = ""  # as nvidia-smi writes it

    @property
    def capability(self) -> str:
        major, minor = divmod(self.arch, 10)
        return f"{major}.{minor}"

    def __str__(self) -> str:
        return f"GPU {self.id} ({self.name}, compute capability {self.capability})"


class DriverInfo(NamedTuple):
    cuda: tuple[int, int] | None  # the newest CUDA that it runs
    path: str = ""
    release: str = ""  # such as "535.104.05", where `cuda` was looked up by it

    def __str__(self) -> str:
        name = f"driver {self.release}" if self.release else "this driver"
        return "{} (CUDA {}.{})".format(name, *self.cuda) if self.cuda else name


class Target(NamedTuple):
    """None stands for unknown, and is never a reason to refuse."""

    system: str  # "linux", "windows", or sys.platform on a system without CUDA
    processor: str  # "x86_64", "aarch64"
    python: tuple[int, int]
    jetson: bool = False
    driver: DriverInfo | None = None
    gpu: Gpu | None = None
    other_gpus: tuple[Gpu, ...] = ()  # which a fix is to serve as well
    glibc: int | None = None  # its minor
    has_no_gpu: bool = False  # known, which `gpu` being None is not
    is_described: bool = False  # by the user, rather than read from this machine

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return (self.gpu, *self.other_gpus) if self.gpu else ()

    def with_gpus(self, gpus: Sequence[Gpu], first: int = 0) -> Target:
        if first >= len(gpus):
            return self
        others = tuple(gpu for gpu in gpus if gpu is not gpus[first])
        return self._replace(gpu=gpus[first], other_gpus=others)

    def split_by_arch(self) -> list[Target]:
        """One for each kind of GPU; or this one, if no GPU is known."""
        kinds: dict[int | None, Target] = {}
        for gpu in (self.gpu, *self.other_gpus):
            one = self._replace(gpu=gpu, other_gpus=())
            kinds.setdefault(one.arch, one)
        return list(kinds.values())

    @property
    def arch(self) -> int | None:
        return self.gpu.arch if self.gpu and self.gpu.arch else None

    def __str__(self) -> str:
        if self.has_no_gpu:
            return "this machine, which has no NVIDIA GPU"
        gpus = dict.fromkeys(f"{gpu.name} ({gpu.capability})" for gpu in self.gpus)
        return f"{', '.join(gpus) or 'any GPU'} with {self.driver or 'any driver'}"

    def driver_runs(self, cuda_major: int) -> bool:
        # Any minor of the same major will do: https://docs.nvidia.com/deploy/cuda-compatibility/
        if self.driver is None or self.driver.cuda is None:
            return True
        newest_major, _ = self.driver.cuda
        return cuda_major <= newest_major

    def driver_compiles(self, ptx_of_cuda: tuple[int, int]) -> bool:
        """PTX is the exception to that rule: here the minor counts."""
        return self.driver is None or self.driver.cuda is None or ptx_of_cuda <= self.driver.cuda


def this_python(host: Host) -> Target:
    python = (sys.version_info.major, sys.version_info.minor)
    return Target(host.system, host.processor, python, host.is_jetson, glibc=_glibc())


def _glibc() -> int | None:
    if sys.platform != "linux":
        return None
    try:
        _major, minor, *_ = version_numbers(os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (OSError, ValueError):
        return 0  # musl, for which there are no wheels
    return minor
