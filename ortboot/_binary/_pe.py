"""The few parts of a Windows DLL that decide whether and how it loads."""

from __future__ import annotations

from typing import Iterator

from ._file import Binary, BinaryError, File, Span, file_offset

MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64"}
PE32_PLUS = 0x20B
IMPORTS, DELAY_IMPORTS = 1, 13
# For each directory: its entries' size, and a layout that picks out the DLL's name and symbols.
ENTRIES = {IMPORTS: (20, "<12xI", "<I"), DELAY_IMPORTS: (32, "<4xI", "<16xI")}
BY_ORDINAL = 1 << 63
MOST_LIBRARIES, MOST_SYMBOLS = 1024, 1 << 16


class Image:
    def __init__(self, file: File) -> None:
        self.file = file
        (at,) = file.unpack("<I", 0x3C)
        signature, self.machine, count, optional_size, magic, *self.linker = file.unpack(
            "<4sHH12xH2xHBB", at
        )
        if signature != b"PE\0\0":
            raise BinaryError("is not a shared library")
        if magic != PE32_PLUS:
            raise BinaryError("is for another processor (not 64-bit)")
        (directories,) = file.unpack("<I", at + 132)
        self.directories = dict(enumerate(file.table("<I4x", at + 136, min(directories, 16))))
        self.sections: dict[bytes, Span] = {}
        self.segments: list[tuple[int, Span]] = []
        table = file.table("<8s4xIII16x", at + 24 + optional_size, min(count, 96))
        for name, address, size, start in table:
            file.require(start + size)
            self.sections[name.rstrip(b"\0")] = Span(start, size)
            self.segments.append((address, Span(start, size)))

    def libraries(self, directory: int) -> Iterator[tuple[str, int]]:
        """Each DLL in an import directory, with the address of its list of symbols."""
        (address,) = self.directories.get(directory, (0,))
        size, name_layout, symbols_layout = ENTRIES[directory]
        for index in range(MOST_LIBRARIES if address else 0):
            at = file_offset(self.segments, address) + index * size
            (name,) = self.file.unpack(name_layout, at)
            if not name:
                return
            (symbols,) = self.file.unpack(symbols_layout, at)
            yield self.file.string(file_offset(self.segments, name)), symbols

    def symbols(self, address: int) -> Iterator[str]:
        for index in range(MOST_SYMBOLS if address else 0):
            (entry,) = self.file.unpack("<Q", file_offset(self.segments, address) + 8 * index)
            if not entry:
                return
            if not entry & BY_ORDINAL:
                yield self.file.string(file_offset(self.segments, entry) + 2, 8192)


def parse(file: File) -> Binary:
    image = Image(file)
    return Binary(
        system="windows",
        machine=MACHINES.get(image.machine, f"PE machine {image.machine:#x}"),
        needed=tuple(name for name, _ in image.libraries(IMPORTS)),
        strings=image.sections.get(b".rdata", Span()),
        gpu_code=image.sections.get(b".nv_fatb", Span()),
        delayed=tuple(name for name, _ in image.libraries(DELAY_IMPORTS)),
        resources=image.sections.get(b".rsrc", Span()),
        linker=tuple(image.linker),
    )


def imported_symbols(path: str, library: str) -> Iterator[str]:
    """The functions that a DLL takes from another."""
    with File(path) as file:
        image = Image(file)
        yield from image.symbols(dict(image.libraries(IMPORTS)).get(library, 0))


def file_version(path: str) -> tuple[int, ...]:
    """The version that Explorer shows for a DLL, or () if it has none."""
    with File(path) as file:
        span = parse(file).resources
        at = file.find(b"\xbd\x04\xef\xfe", span.start, span.start + span.size)  # VS_FIXEDFILEINFO
        if at is None:
            return ()
        minor, major, _, build = file.unpack("<8x4H", at)
        return major, minor, build
