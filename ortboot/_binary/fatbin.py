"""Which GPUs the code in a library is for, from the headers of its fat binaries.

NVIDIA publishes no specification of the headers; `cuobjdump --list-elf --list-ptx` shows the same.
Which code runs where: https://docs.nvidia.com/cuda/cuda-compiler-driver-nvcc/#gpu-compilation
"""

from __future__ import annotations

import struct
from typing import Iterator, NamedTuple

from ortboot import _binary
from ortboot._binary.file import BinaryError, BinaryFile

# magic, size of this header, size of the entries that follow
CONTAINER_HEADER = "<4s2xHQ"
# kind, size of this header, size of the code that follows, its format's minor and major,
# architecture, flags
ENTRY_HEADER = "<H2xIQ8xHHI8xQ"

MAGIC = b"\x50\xed\x55\xba"
PTX, MACHINE_CODE = 1, 2
VARIANT_FLAGS = {0x100000: "a", 0x200000: "f"}
# PTX 7.x came with CUDA 11.x, 8.x with 12.x and so on, but for these:
# https://docs.nvidia.com/cuda/parallel-thread-execution/#release-notes
CUDA_MAJOR_LESS_PTX_MAJOR = 4
CUDA_OF_PTX = {
    (6, 3): (10, 0),
    (6, 4): (10, 1),
    (6, 5): (10, 2),
    (8, 6): (12, 7),
    (8, 7): (12, 8),
    (8, 8): (12, 9),
}


class GpuCode(NamedTuple):
    arch: int  # 86 for compute capability 8.6
    variant: str = ""  # "a": this GPU only; "f": its family only
    ptx: bool = False
    cuda: tuple[int, int] = (0, 0)  # for PTX, the oldest driver that can compile it

    def runs_on(self, arch: int) -> bool:
        if self.variant == "a":
            return arch == self.arch
        if arch < self.arch:
            return False
        if self.ptx and not self.variant:
            return True  # the driver compiles it for any later GPU
        return _major(arch) == _major(self.arch)

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.arch}{self.variant}"


def gpu_code(path: str) -> Iterator[GpuCode]:
    """What each piece of GPU code in a library was compiled for, read as it is consumed."""
    section = _binary.read(path).gpu_code
    least_header = struct.calcsize(CONTAINER_HEADER)
    with BinaryFile(path) as file:
        at: int | None = section.start
        while at is not None and at + least_header <= section.end:
            magic, header, size = file.unpack(CONTAINER_HEADER, at)
            if magic != MAGIC:  # padding, tens of megabytes of it in some DLLs
                at = file.find(MAGIC, at + 1, section.end)
                continue
            end = at + header + size
            if header < least_header or end > section.end:
                raise BinaryError("has damaged GPU code")
            yield from _entries(file, at + header, end)
            at = end


def _entries(file: BinaryFile, at: int, end: int) -> Iterator[GpuCode]:
    while at < end:
        kind, header, size, minor, major, arch, flags = file.unpack(ENTRY_HEADER, at)
        if header < struct.calcsize(ENTRY_HEADER):
            raise BinaryError("has damaged GPU code")
        if kind in (PTX, MACHINE_CODE):
            variant = "".join(letter for flag, letter in VARIANT_FLAGS.items() if flags & flag)
            cuda = _cuda_of_ptx(major, minor) if kind == PTX else (0, 0)
            yield GpuCode(arch, variant, kind == PTX, cuda)
        at += header + size


def _cuda_of_ptx(major: int, minor: int) -> tuple[int, int]:
    return CUDA_OF_PTX.get((major, minor), (major + CUDA_MAJOR_LESS_PTX_MAJOR, minor))


def _major(arch: int) -> int:
    return arch // 10
