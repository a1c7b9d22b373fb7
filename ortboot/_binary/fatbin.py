"""Reading which GPUs the code in a library is for, from the headers of its CUDA fat binaries.

NVIDIA publishes no specification of the headers; `cuobjdump --list-elf --list-ptx` shows the same.
Which code runs where: https://docs.nvidia.com/cuda/cuda-compiler-driver-nvcc/#gpu-compilation
"""

from __future__ import annotations

import struct
from typing import Generator, Iterator, NamedTuple

from ortboot import _binary
from ortboot._binary.file import BinaryError, BinaryFile

# A fat binary starts with the magic, the size of this header and the size of all its entries.
CONTAINER_HEADER = "<4s2xHQ"
# An entry starts with its kind, the size of this header, the size of its code, the minor and major
# version of the code's format, the architecture and flags.
ENTRY_HEADER = "<H2xIQ8xHHI8xQ"

MAGIC = b"\x50\xed\x55\xba"
PTX, MACHINE_CODE = 1, 2
VARIANT_FLAGS = {0x100000: "a", 0x200000: "f"}
# PTX 7.x came with CUDA 11.x, 8.x with 12.x and so on. The table has the exceptions.
# https://docs.nvidia.com/cuda/parallel-thread-execution/#release-notes
PTX_TO_CUDA_MAJOR_OFFSET = 4
CUDA_OF_PTX = {
    (6, 3): (10, 0),
    (6, 4): (10, 1),
    (6, 5): (10, 2),
    (8, 6): (12, 7),
    (8, 7): (12, 8),
    (8, 8): (12, 9),
}


class GpuCode(NamedTuple):
    """What one piece of GPU code was compiled for.

    Attributes:
        arch: The compute capability as a number, such as 86 for 8.6.
        variant: "a" if it runs on that capability only, "f" if on its family only, or else "".
        ptx: Whether it is PTX, which the driver has to compile, and not machine code.
        cuda: For PTX, the oldest CUDA whose driver can compile it.
    """

    arch: int
    variant: str = ""
    ptx: bool = False
    cuda: tuple[int, int] = (0, 0)

    def runs_on(self, arch: int) -> bool:
        """Return whether this code can run on a GPU of the given compute capability."""
        if self.variant == "a":
            return arch == self.arch
        if arch < self.arch:
            return False
        if self.ptx and not self.variant:
            return True  # The driver can compile it for any later GPU.
        return _major(arch) == _major(self.arch)

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.arch}{self.variant}"


def gpu_code(path: str) -> Generator[GpuCode, None, None]:
    """Yield a record for each piece of GPU code in a library, reading the file lazily.

    A caller that stops early has to close the generator, as its finaliser would swallow Ctrl-C.
    """
    section = _binary.read(path).gpu_code
    min_header_size = struct.calcsize(CONTAINER_HEADER)
    with BinaryFile(path) as file:
        offset: int | None = section.start
        while offset is not None and offset + min_header_size <= section.end:
            magic, header_size, size = file.unpack(CONTAINER_HEADER, offset)
            if magic != MAGIC:
                # This is padding, of which some DLLs have tens of megabytes.
                offset = file.find(MAGIC, offset + 1, section.end)
                continue
            end = offset + header_size + size
            if header_size < min_header_size or end > section.end:
                raise BinaryError("has damaged GPU code")
            yield from _entries(file, offset + header_size, end)
            offset = end


def _entries(file: BinaryFile, offset: int, end: int) -> Iterator[GpuCode]:
    """Yield a record for each entry of one fat binary that holds PTX or machine code."""
    while offset < end:
        kind, header_size, size, minor, major, arch, flags = file.unpack(ENTRY_HEADER, offset)
        if header_size < struct.calcsize(ENTRY_HEADER):
            raise BinaryError("has damaged GPU code")
        if kind in (PTX, MACHINE_CODE):
            variant = "".join(letter for flag, letter in VARIANT_FLAGS.items() if flags & flag)
            cuda = _cuda_of_ptx(major, minor) if kind == PTX else (0, 0)
            yield GpuCode(arch, variant, kind == PTX, cuda)
        offset += header_size + size


def _cuda_of_ptx(major: int, minor: int) -> tuple[int, int]:
    """Return the version of CUDA that introduced a version of PTX."""
    return CUDA_OF_PTX.get((major, minor), (major + PTX_TO_CUDA_MAJOR_OFFSET, minor))


def _major(arch: int) -> int:
    return arch // 10
