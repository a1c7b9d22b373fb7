"""Reading the few parts of a Windows DLL that decide whether and how it loads.

https://learn.microsoft.com/en-us/windows/win32/debug/pe-format
"""

from __future__ import annotations

import struct
from typing import Iterator

from ortboot._binary.file import Binary, BinaryError, BinaryFile, Span, WrongProcessor, file_offset

# These are `struct` formats. Each skips every field but those that are named in its comment.
# The MS-DOS stub: where the signature is
DOS_STUB = "<60xI"
# The signature and the COFF header: signature, Machine, NumberOfSections, SizeOfOptionalHeader
FILE_HEADER = "<4sHH12xH2x"
# The optional header of PE32+: Magic, the linker's major and minor, NumberOfRvaAndSizes
OPTIONAL_HEADER = "<HBB104xI"
# A data directory: VirtualAddress
DIRECTORY = "<I4x"
# A section header: Name, VirtualAddress, SizeOfRawData, PointerToRawData
SECTION_HEADER = "<8s4xIII16x"
# An entry of the import directory: its lookup table, Name
IMPORT_ENTRY = "<I8xI4x"
# An entry of the delay-load directory: Name
DELAY_IMPORT_ENTRY = "<4xI24x"
# An entry of a lookup table, which points to a hint and then a name
LOOKUP_ENTRY, HINT = "<Q", "<H"
# The minor, major and build in dwFileVersionMS and dwFileVersionLS:
# https://learn.microsoft.com/en-us/windows/win32/api/verrsrc/ns-verrsrc-vs_fixedfileinfo
FIXED_FILE_INFO = "<8xHHHH"
FIXED_FILE_INFO_SIGNATURE = b"\xbd\x04\xef\xfe"

SIGNATURE = b"PE\0\0"
PE32_PLUS = 0x20B
PROCESSORS = {0x8664: "x86_64", 0xAA64: "aarch64"}  # The keys are values of Machine.
IMPORT_DIRECTORY, DELAY_IMPORT_DIRECTORY = 1, 13
BY_ORDINAL = 1 << 63

# The format itself sets these limits.
MAX_DIRECTORIES, MAX_SECTIONS = 16, 96
# These limits are far above any real DLL, and keep a damaged one from being read for ever.
MAX_LIBRARIES, MAX_SYMBOLS, MAX_SYMBOL_BYTES = 1024, 2**16, 8192


class Image:
    """The headers of an open DLL, through which its import tables can be read."""

    def __init__(self, file: BinaryFile) -> None:
        self._file = file
        (offset,) = file.unpack(DOS_STUB, 0)
        signature, self.machine, sections, optional_size = file.unpack(FILE_HEADER, offset)
        if signature != SIGNATURE:
            raise BinaryError("is not a shared library")

        optional_offset = offset + struct.calcsize(FILE_HEADER)
        magic, *self.linker, directories = file.unpack(OPTIONAL_HEADER, optional_offset)
        if magic != PE32_PLUS:
            raise WrongProcessor("is for another processor (not 64-bit)")
        directories_offset = optional_offset + struct.calcsize(OPTIONAL_HEADER)
        table = file.table(DIRECTORY, directories_offset, min(directories, MAX_DIRECTORIES))
        self._directories = {index: address for index, (address,) in enumerate(table) if address}

        self.sections: dict[bytes, Span] = {}
        self._segments: list[tuple[int, Span]] = []
        sections_offset = optional_offset + optional_size
        table = file.table(SECTION_HEADER, sections_offset, min(sections, MAX_SECTIONS))
        for name, address, size, start in table:
            file.require(start + size)
            self.sections[name.rstrip(b"\0")] = Span(start, size)
            self._segments.append((address, Span(start, size)))

    def imports(self) -> Iterator[tuple[str, int]]:
        """Yield the name of each DLL that this one links, and the address of its lookup table."""
        for lookup_table, name in self._directory(IMPORT_DIRECTORY, IMPORT_ENTRY):
            yield self._file.string(self._offset(name)), lookup_table

    def delayed_imports(self) -> Iterator[str]:
        """Yield the name of each DLL that this one loads on first use."""
        for (name,) in self._directory(DELAY_IMPORT_DIRECTORY, DELAY_IMPORT_ENTRY):
            yield self._file.string(self._offset(name))

    def symbols(self, lookup_table: int) -> Iterator[str]:
        """Yield the names in a lookup table. Symbols that are imported by number are skipped."""
        for (entry,) in self._table(lookup_table, LOOKUP_ENTRY, MAX_SYMBOLS):
            if not entry & BY_ORDINAL:
                name_offset = self._offset(entry) + struct.calcsize(HINT)
                yield self._file.string(name_offset, MAX_SYMBOL_BYTES)

    def _directory(self, index: int, layout: str) -> Iterator[tuple[int, ...]]:
        """Yield the entries of a data directory, if the DLL has it."""
        if index in self._directories:
            yield from self._table(self._directories[index], layout, MAX_LIBRARIES)

    def _table(self, address: int, layout: str, limit: int) -> Iterator[tuple[int, ...]]:
        """Yield the entries of a table, up to the one whose last field is null."""
        start, size = self._offset(address), struct.calcsize(layout)
        for index in range(limit):
            entry = self._file.unpack(layout, start + index * size)
            if not entry[-1]:
                return
            yield entry

    def _offset(self, address: int) -> int:
        return file_offset(self._segments, address)


def parse(file: BinaryFile) -> Binary:
    """Describe an open DLL, or raise BinaryError if the loader could not use it."""
    image = Image(file)
    return Binary(
        system="windows",
        processor=PROCESSORS.get(image.machine, f"PE machine {image.machine:#x}"),
        needed=tuple(name for name, _ in image.imports()),
        strings=image.sections.get(b".rdata", Span()),
        gpu_code=image.sections.get(b".nv_fatb", Span()),
        delayed=tuple(image.delayed_imports()),
        resources=image.sections.get(b".rsrc", Span()),
        linker=tuple(image.linker),
    )


def imported_symbols(path: str, library: str) -> list[str]:
    """Return the names of the functions that the DLL at `path` imports from `library`."""
    with BinaryFile(path) as file:
        image = Image(file)
        lookup_table = dict(image.imports()).get(library)
        return list(image.symbols(lookup_table)) if lookup_table else []


def file_version(path: str) -> tuple[int, ...]:
    """Return the version that Explorer shows for a DLL, or () if it has none."""
    with BinaryFile(path) as file:
        resources = parse(file).resources
        offset = file.find(FIXED_FILE_INFO_SIGNATURE, resources.start, resources.end)
        if offset is None:
            return ()
        minor, major, revision, build = file.unpack(FIXED_FILE_INFO, offset)
        return major, minor, build, revision
