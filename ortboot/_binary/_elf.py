"""The few parts of 64-bit little-endian ELF that decide whether and how a library loads."""

from __future__ import annotations

from ._file import Binary, BinaryError, File, Span, file_offset

MACHINES = {21: "ppc64le", 62: "x86_64", 183: "aarch64"}
ET_EXEC, ET_DYN = 2, 3
PT_LOAD, PT_DYNAMIC = 1, 2
DT_NEEDED, DT_STRTAB, DT_SONAME, DT_RPATH, DT_RUNPATH = 1, 5, 14, 15, 29
DT_VERNEED, DT_VERNEEDNUM = 0x6FFFFFFE, 0x6FFFFFFF
MOST_ENTRIES = 1024  # real tables have a few dozen


def parse(file: File) -> Binary:
    bits, order, kind, machine, program_at, section_at, programs, sections, names = file.unpack(
        "<4xBB10xHH12xQQ8xH2xHH", 0
    )
    if (bits, order) != (2, 1):
        raise BinaryError("is for another processor (not 64-bit little-endian)")
    if kind not in (ET_EXEC, ET_DYN):
        raise BinaryError("is not a shared library")

    segments, dynamic = [], Span()
    for role, start, address, size in file.table("<I4xQQ8xQ16x", program_at, programs):
        if role == PT_LOAD:
            file.require(start + size)  # the loader maps it unchecked, then dies of SIGBUS
            segments.append((address, Span(start, size)))
        elif role == PT_DYNAMIC:
            dynamic = Span(start, size)

    entries = []
    for tag, value in file.table("<QQ", dynamic.start, min(dynamic.size // 16, MOST_ENTRIES)):
        if not tag:
            break
        entries.append((tag, value))
    tags = dict(entries)
    if DT_STRTAB not in tags:
        raise BinaryError("is not a shared library (it has no dynamic section)")
    strings = file_offset(segments, tags[DT_STRTAB])

    needed = [value for tag, value in entries if tag == DT_NEEDED]
    if DT_VERNEED in tags:  # ORT 1.11 to 1.15 name their CUDA libraries only here
        at = file_offset(segments, tags[DT_VERNEED])
        for _ in range(min(tags.get(DT_VERNEEDNUM, 0), MOST_ENTRIES)):
            name, step = file.unpack("<4xI4xI", at)
            needed.append(name)
            at += step

    paths = [
        file.string(strings + tags[tag], 1 << 16) for tag in (DT_RPATH, DT_RUNPATH) if tag in tags
    ]
    spans = _sections(file, section_at, sections, names)
    return Binary(
        system="linux",
        machine=MACHINES.get(machine, f"ELF machine {machine}"),
        needed=tuple(dict.fromkeys(file.string(strings + name) for name in needed)),
        strings=spans.get(".rodata", Span()),
        gpu_code=spans.get(".nv_fatbin", Span()),
        soname=file.string(strings + tags[DT_SONAME]) if DT_SONAME in tags else "",
        search_path=tuple(entry for path in paths for entry in path.split(":")),
    )


def _sections(file: File, start: int, count: int, names_index: int) -> dict[str, Span]:
    try:
        table = file.table("<I20xQQ24x", start, min(count, MOST_ENTRIES))
        _, names, _ = table[names_index]
        return {file.string(names + name): Span(at, size) for name, at, size in table}
    except (BinaryError, IndexError):
        return {}  # the loader never looks at sections, so their loss is no reason to refuse
