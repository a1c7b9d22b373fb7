"""Bounded access to a file that may be damaged, and what the parsers make of it."""

from __future__ import annotations

import errno
import os
import stat
import struct
from typing import Any, NamedTuple

LARGEST_READ = 4 * 2**20  # no sound header asks for more
SEARCH_BLOCK = 256 * 2**10
LONGEST_NAME = 512
# These say nothing of a file, so no reader may take them for its absence or for damage.
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class BinaryError(ValueError):
    """Its text completes a sentence that starts with the file's name."""


class WrongProcessor(BinaryError):
    """The file may be sound, but it is not for a 64-bit little-endian processor."""


class Forbidden(BinaryError):
    """The file may be sound, but this user may not read it."""


class Span(NamedTuple):
    start: int = 0
    size: int = 0

    @property
    def end(self) -> int:
        return self.start + self.size


class Binary(NamedTuple):
    system: str
    processor: str
    needed: tuple[str, ...]
    strings: Span  # constant data
    gpu_code: Span
    soname: str = ""
    search_path: tuple[str, ...] = ()  # RPATH and RUNPATH, with $ORIGIN left in
    delayed: tuple[str, ...] = ()  # DLLs that are loaded on first use
    resources: Span = Span()
    linker: tuple[int, ...] = ()  # the version of Microsoft's linker


class BinaryFile:
    """Reads rather than maps, because touching a map past the end of a file raises SIGBUS."""

    def __init__(self, path: str) -> None:
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # opening a named pipe would block
                raise BinaryError("is not a regular file")
            self._file = open(path, "rb")  # noqa: SIM115
        except PermissionError as cause:
            raise Forbidden("may not be read by this user") from cause
        except OSError as cause:
            if cause.errno in SHORTAGES:
                raise
            raise BinaryError(f"cannot be read ({cause.strerror})") from cause
        self.size = status.st_size

    def __enter__(self) -> BinaryFile:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def require(self, end: int) -> None:
        if end > self.size:
            raise BinaryError(f"is truncated ({self.size:,} bytes of at least {end:,})")

    def read(self, start: int, size: int) -> bytes:
        if start < 0 or not 0 <= size <= LARGEST_READ:
            raise BinaryError("has a damaged header")
        self.require(start + size)
        try:
            self._file.seek(start)
            data = self._file.read(size)
        except OSError as cause:
            raise BinaryError(f"cannot be read ({cause.strerror})") from cause
        if len(data) < size:
            raise BinaryError("shrank while it was being read")
        return data

    def unpack(self, layout: str, start: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(start, struct.calcsize(layout)))

    def table(self, layout: str, start: int, count: int) -> list[tuple[Any, ...]]:
        return list(struct.iter_unpack(layout, self.read(start, struct.calcsize(layout) * count)))

    def string(self, start: int, limit: int = LONGEST_NAME) -> str:
        self.require(start + 1)
        text, end, _ = self.read(start, min(limit, self.size - start)).partition(b"\0")
        if not end:
            raise BinaryError("has a damaged string table")
        return text.decode("utf-8", "surrogateescape")

    def find(self, needle: bytes, start: int, end: int) -> int | None:
        end = min(end, self.size)
        for at in range(start, end, SEARCH_BLOCK):
            found = self.read(at, min(SEARCH_BLOCK + len(needle), end - at)).find(needle)
            if found >= 0:
                return at + found
        return None


def file_offset(segments: list[tuple[int, Span]], address: int) -> int:
    """Translate an address, given where each part of the file is placed in memory."""
    for base, span in segments:
        if base <= address < base + span.size:
            return span.start + address - base
    raise BinaryError("has a damaged header")
