"""Which GPUs the code in a library is for, from the headers of its fat binaries."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from ._file import BinaryError, File, Span

MAGIC = b"\x50\xed\x55\xba"
PTX, SASS = 1, 2
VARIANTS = {0x100000: "a", 0x200000: "f"}
CONTAINER_HEADER, ENTRY_HEADER = 16, 48


class Target(NamedTuple):
    arch: int  # 86 for compute capability 8.6
    variant: str = ""  # "a": this GPU only; "f": its family only
    ptx: bool = False

    def runs_on(self, arch: int) -> bool:
        if self.variant == "a":
            return arch == self.arch
        portable = self.ptx and not self.variant  # the driver compiles it for any later GPU
        return arch >= self.arch and (portable or arch // 10 == self.arch // 10)

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.arch}{self.variant}"


def targets(file: File, span: Span) -> Iterator[Target]:
    at: int | None = span.start
    end = span.start + span.size
    while at is not None and at + CONTAINER_HEADER <= end:
        magic, header, size = file.unpack("<4s2xHQ", at)
        if magic != MAGIC:  # padding, tens of megabytes of it in some DLLs
            at = file.find(MAGIC, at + 1, end)
            continue
        container_end = at + header + size
        if header < CONTAINER_HEADER or container_end > end:
            raise BinaryError("has damaged GPU code")
        at += header
        while at < container_end:
            kind, header, size, arch, flags = file.unpack("<H2xIQ12xI8xQ", at)
            if header < ENTRY_HEADER:
                raise BinaryError("has damaged GPU code")
            if kind in (PTX, SASS):
                variant = "".join(letter for bit, letter in VARIANTS.items() if flags & bit)
                yield Target(arch, variant, kind == PTX)
            at += header + size
