"""Reading shared libraries without loading them.

The readers are our own because importing pyelftools takes longer than all of `preload()`.
"""

from __future__ import annotations

from ortboot._binary import elf
from ortboot._binary.file import (
    SHORTAGES,
    Binary,
    BinaryError,
    BinaryFile,
    Forbidden,
    Span,
    WrongProcessor,
)

__all__ = [
    "SHORTAGES",
    "Binary",
    "BinaryError",
    "Forbidden",
    "Span",
    "WrongProcessor",
    "around",
    "find",
    "read",
]

PE_MAGIC = b"MZ"


def read(path: str) -> Binary:
    """Describe a library, or raise BinaryError saying why no loader should be given it."""
    with BinaryFile(path) as file:
        start = file.read(0, min(file.size, len(elf.MAGIC)))
        if start == elf.MAGIC:
            return elf.parse(file)
        if start.startswith(PE_MAGIC):
            from ortboot._binary import pe

            return pe.parse(file)
        raise BinaryError("is not a shared library" if start else "is empty")


def find(path: str, span: Span, needle: bytes, length: int = 0) -> bytes | None:
    """The `length` bytes that follow the first `needle` in a part of a file, if there is one."""
    with BinaryFile(path) as file:
        at = file.find(needle, span.start, span.end)
        if at is None:
            return None
        at += len(needle)
        return file.read(at, min(length, file.size - at))


def around(path: str, span: Span, needle: bytes, reach: int) -> bytes:
    """What lies within `reach` of the first `needle` in a part of a file; b"" if there is none."""
    with BinaryFile(path) as file:
        at = file.find(needle, span.start, span.end)
        if at is None:
            return b""
        start, end = max(at - reach, span.start), min(at + reach, span.end)
        return file.read(start, end - start)
