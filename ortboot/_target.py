"""What an installation has to run on. It may be this machine, or one that is only described."""

from __future__ import annotations

from typing import NamedTuple


class Gpu(NamedTuple):
    id: int
    name: str
    arch: int  # 86 for compute capability 8.6; 0 if the driver would not say

    @property
    def capability(self) -> str:
        major, minor = divmod(self.arch, 10)
        return f"{major}.{minor}"

    def __str__(self) -> str:
        return f"GPU {self.id} ({self.name}, compute capability {self.capability})"


class DriverInfo(NamedTuple):
    cuda: tuple[int, int] | None  # the newest CUDA that it runs
    path: str = ""


class Target(NamedTuple):
    """None stands for unknown, and is never a reason to refuse."""

    system: str  # "linux", "windows", or sys.platform on a system without CUDA
    processor: str  # "x86_64", "aarch64"
    python: tuple[int, int]
    jetson: bool = False
    driver: DriverInfo | None = None
    gpu: Gpu | None = None

    @property
    def arch(self) -> int | None:
        return self.gpu.arch if self.gpu and self.gpu.arch else None

    def driver_runs(self, cuda_major: int) -> bool:
        # Any minor of the same major will do: https://docs.nvidia.com/deploy/cuda-compatibility/
        if self.driver is None or self.driver.cuda is None:
            return True
        newest_major, _ = self.driver.cuda
        return cuda_major <= newest_major

    def driver_compiles(self, ptx_of_cuda: tuple[int, int]) -> bool:
        """PTX is the exception to that rule: here the minor counts."""
        return self.driver is None or self.driver.cuda is None or ptx_of_cuda <= self.driver.cuda
