"""Reading shared libraries without loading them."""

from __future__ import annotations

from typing import Iterator

from . import _elf, _fatbin, _pe
from ._fatbin import Target
from ._file import Binary, BinaryError, File, Span

__all__ = ["Binary", "BinaryError", "Span", "Target", "find", "gpu_code", "read"]


def read(path: str) -> Binary:
    """Describe a library, or raise BinaryError saying why no loader should be given it."""
    with File(path) as file:
        start = file.read(0, min(file.size, 4))
        if start == b"\x7fELF":
            return _elf.parse(file)
        if start[:2] == b"MZ":
            return _pe.parse(file)
        raise BinaryError("is not a shared library" if start else "is empty")


def find(path: str, span: Span, needle: bytes, length: int = 0) -> bytes | None:
    """The `length` bytes that follow the first `needle` in a part of a file, if there is one."""
    with File(path) as file:
        at = file.find(needle, span.start, span.start + span.size)
        if at is None:
            return None
        at += len(needle)
        return file.read(at, min(length, file.size - at))


def gpu_code(path: str) -> Iterator[Target]:
    """What each piece of GPU code in a library was compiled for, read as it is consumed."""
    span = read(path).gpu_code
    with File(path) as file:
        yield from _fatbin.targets(file, span)
