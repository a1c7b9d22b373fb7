"""Reading shared libraries without loading them.

ortboot has small readers of its own, because importing pyelftools takes longer than all of
`preload()`. A file that is missing or damaged gives a BinaryError.
"""

from __future__ import annotations

from ortboot._binary import elf
from ortboot._binary.file import (
    RESOURCE_ERRNOS,
    Binary,
    BinaryError,
    BinaryFile,
    Forbidden,
    Span,
    WrongProcessor,
)

__all__ = [
    "RESOURCE_ERRNOS",
    "Binary",
    "BinaryError",
    "Forbidden",
    "Span",
    "WrongProcessor",
    "read",
    "read_after",
    "read_around",
    "read_if_sound",
]

PE_MAGIC = b"MZ"


def read(path: str) -> Binary:
    """Describe an ELF or PE library, or raise a BinaryError that says why it must not be loaded."""
    with BinaryFile(path) as file:
        start = file.read(0, min(file.size, len(elf.MAGIC)))
        if start == elf.MAGIC:
            return elf.parse(file)
        if start.startswith(PE_MAGIC):
            from ortboot._binary import pe

            return pe.parse(file)
        raise BinaryError("is not a shared library" if start else "is empty")


def read_if_sound(path: str) -> Binary | None:
    """Describe a library, or return None if it is absent or damaged."""
    try:
        return read(path)
    except BinaryError:
        return None


def read_after(path: str, span: Span, needle: bytes, length: int = 0) -> bytes | None:
    """Return the `length` bytes after the first `needle` in a span, or None if there is none."""
    with BinaryFile(path) as file:
        offset = file.find(needle, span.start, span.end)
        if offset is None:
            return None
        offset += len(needle)
        return file.read(offset, min(length, file.size - offset))


def read_around(path: str, span: Span, needle: bytes, distance: int) -> bytes:
    """Return the bytes within `distance` of the first `needle` in a span, or b"" if none is."""
    with BinaryFile(path) as file:
        offset = file.find(needle, span.start, span.end)
        if offset is None:
            return b""
        start, end = max(offset - distance, span.start), min(offset + distance, span.end)
        return file.read(start, end - start)
