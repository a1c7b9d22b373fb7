"""The few parts of 64-bit little-endian ELF that decide whether and how a library loads.

The System V ABI, chapters 4 and 5: https://refspecs.linuxfoundation.org/elf/gabi4+/contents.html
Version needs: https://refspecs.linuxfoundation.org/LSB_5.0.0/LSB-Core-generic/LSB-Core-generic/symversion.html
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from ortboot._binary.file import Binary, BinaryError, BinaryFile, Span, WrongProcessor, file_offset

# Each layout skips all but the fields named above it.
# Elf64_Ehdr: EI_CLASS, EI_DATA, e_type, e_machine
IDENTITY = "<4xBB10xHH"
# Elf64_Ehdr again: e_phoff, e_shoff, e_phnum, e_shnum, e_shstrndx
TABLES = "<32xQQ8xH2xHH"
# Elf64_Phdr: p_type, p_offset, p_vaddr, p_filesz
PROGRAM_HEADER = "<I4xQQ8xQ16x"
# Elf64_Shdr: sh_name, sh_offset, sh_size
SECTION_HEADER = "<I20xQQ24x"
# Elf64_Dyn: d_tag, d_val
DYNAMIC_ENTRY = "<QQ"
# Elf64_Verneed: vn_file, vn_next
VERSION_NEED = "<4xI4xI"
# Elf64_Sym: st_name, st_shndx, st_value
SYMBOL = "<I2xHQ8x"

MAGIC = b"\x7fELF"
ELFCLASS64, ELFDATA2LSB = 2, 1
ET_EXEC, ET_DYN = 2, 3
PROCESSORS = {21: "ppc64le", 62: "x86_64", 183: "aarch64"}  # by e_machine
PT_LOAD, PT_DYNAMIC = 1, 2
DT_NULL, DT_NEEDED, DT_STRTAB, DT_SONAME, DT_RPATH, DT_RUNPATH = 0, 1, 5, 14, 15, 29
DT_VERNEED, DT_VERNEEDNUM = 0x6FFFFFFE, 0x6FFFFFFF
SHN_UNDEF = 0

MOST_ENTRIES = 1024  # real tables have a few dozen
LONGEST_SEARCH_PATH = 2**16


class Symbols(NamedTuple):
    imported: set[bytes]
    exported: dict[bytes, int]  # the address of each


def parse(file: BinaryFile) -> Binary:
    bits, byte_order, kind, machine = file.unpack(IDENTITY, 0)
    if (bits, byte_order) != (ELFCLASS64, ELFDATA2LSB):
        raise WrongProcessor("is for another processor (not 64-bit little-endian)")
    if kind not in (ET_EXEC, ET_DYN):
        raise BinaryError("is not a shared library")

    segments, dynamic = _segments(file)
    entries = _dynamic_entries(file, dynamic)
    tags = dict(entries)
    if DT_STRTAB not in tags:
        raise BinaryError("is not a shared library (it has no dynamic section)")
    strings = file_offset(segments, tags[DT_STRTAB])

    needed = [value for tag, value in entries if tag == DT_NEEDED]
    if DT_VERNEED in tags:  # ORT 1.11 to 1.15 name their CUDA libraries only here
        start = file_offset(segments, tags[DT_VERNEED])
        needed += _version_needs(file, start, tags.get(DT_VERNEEDNUM, 0))

    search_path = []
    for tag in (DT_RPATH, DT_RUNPATH):
        if tag in tags:
            search_path += file.string(strings + tags[tag], LONGEST_SEARCH_PATH).split(":")

    spans = _sections(file)
    return Binary(
        system="linux",
        processor=PROCESSORS.get(machine, f"ELF machine {machine}"),
        needed=tuple(dict.fromkeys(file.string(strings + name) for name in needed)),
        strings=spans.get(b".rodata", Span()),
        gpu_code=spans.get(b".nv_fatbin", Span()),
        soname=file.string(strings + tags[DT_SONAME]) if DT_SONAME in tags else "",
        search_path=tuple(search_path),
    )


def symbols(path: str) -> Symbols:
    with BinaryFile(path) as file:
        sections = _sections(file)
        table, names = sections.get(b".dynsym", Span()), sections.get(b".dynstr", Span())
        rows = file.table(SYMBOL, table.start, table.size // struct.calcsize(SYMBOL))
        text = file.read(*names)
    result = Symbols(set(), {})
    for name_at, section, address in rows:
        name = text[name_at : text.find(b"\0", name_at)]
        if section == SHN_UNDEF:
            result.imported.add(name)
        else:
            result.exported[name] = address
    return result


def read_at(path: str, address: int, size: int) -> bytes:
    """What the loader would put at an address."""
    with BinaryFile(path) as file:
        segments, _ = _segments(file)
        return file.read(file_offset(segments, address), size)


def _segments(file: BinaryFile) -> tuple[list[tuple[int, Span]], Span]:
    """Those that are loaded, each with its address; and the dynamic one."""
    programs_at, _, programs, _, _ = file.unpack(TABLES, 0)
    segments, dynamic = [], Span()
    for role, start, address, size in file.table(PROGRAM_HEADER, programs_at, programs):
        if role == PT_LOAD:
            file.require(start + size)  # the loader maps it unchecked, then dies of SIGBUS
            segments.append((address, Span(start, size)))
        elif role == PT_DYNAMIC:
            dynamic = Span(start, size)
    return segments, dynamic


def _dynamic_entries(file: BinaryFile, dynamic: Span) -> list[tuple[int, int]]:
    count = min(dynamic.size // struct.calcsize(DYNAMIC_ENTRY), MOST_ENTRIES)
    entries = []
    for tag, value in file.table(DYNAMIC_ENTRY, dynamic.start, count):
        if tag == DT_NULL:
            break
        entries.append((tag, value))
    return entries


def _version_needs(file: BinaryFile, at: int, count: int) -> list[int]:
    """Where the name of each library lies in the string table."""
    names = []
    for _ in range(min(count, MOST_ENTRIES)):
        name, to_next = file.unpack(VERSION_NEED, at)
        names.append(name)
        at += to_next
    return names


def _sections(file: BinaryFile) -> dict[bytes, Span]:
    _, start, _, count, names_index = file.unpack(TABLES, 0)
    try:
        table = file.table(SECTION_HEADER, start, min(count, MOST_ENTRIES))
        _, names_at, names_size = table[names_index]
        names = file.read(names_at, names_size)
    except (BinaryError, IndexError):
        return {}  # the loader never looks at sections, so their loss is no reason to refuse
    return {names[name : names.find(b"\0", name)]: Span(at, size) for name, at, size in table}
