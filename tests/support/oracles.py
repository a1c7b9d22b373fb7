"""What independent readers say of a library, and what any damage to one may lead to."""

import tracemalloc

import pefile
from elftools.elf.elffile import ELFFile
from hypothesis import settings
from hypothesis import strategies as st

from ortboot import _binary
from ortboot._binary import fatbin

seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)


def check_elf(path):
    """Check that ortboot reads an ELF file as pyelftools does."""
    ours = _binary.read(str(path))
    with open(path, "rb") as file:
        elf = ELFFile(file)
        tags = list(elf.get_section_by_name(".dynamic").iter_tags())
        versions = elf.get_section_by_name(".gnu.version_r")
        needed = [tag.needed for tag in tags if hasattr(tag, "needed")]
        needed += [need.name for need, _ in versions.iter_versions()] if versions else []
        assert ours.needed == tuple(dict.fromkeys(needed))
        assert ours.soname == "".join(getattr(tag, "soname", "") for tag in tags)
        paths = (getattr(tag, "rpath", "") or getattr(tag, "runpath", "") for tag in tags)
        assert ":".join(ours.search_path) == ":".join(filter(None, paths))
        assert ours.processor == elf["e_machine"][3:].lower()
        for span, name in ((ours.strings, ".rodata"), (ours.gpu_code, ".nv_fatbin")):
            section = elf.get_section_by_name(name)
            assert span == ((section["sh_offset"], section["sh_size"]) if section else (0, 0))


def check_pe(path):
    """Check that ortboot reads a DLL as pefile does."""
    ours = _binary.read(str(path))
    with pefile.PE(str(path), fast_load=True) as pe:
        pe.parse_data_directories([1, 13])
        for names, directory in ((ours.needed, "IMPORT"), (ours.delayed, "DELAY_IMPORT")):
            entries = getattr(pe, f"DIRECTORY_ENTRY_{directory}", ())
            assert names == tuple(entry.dll.decode() for entry in entries)
        assert ours.processor == {0x8664: "x86_64", 0xAA64: "aarch64"}[pe.FILE_HEADER.Machine]


def mapped_size(path):
    """Return how many bytes of an ELF file the loader maps."""
    with open(path, "rb") as file:
        return max(s["p_offset"] + s["p_filesz"] for s in ELFFile(file).iter_segments("PT_LOAD"))


def check_damaged(path, data):
    """Overwrite some bytes. No exception but BinaryError may follow, and little use of memory."""
    content = bytearray(path.read_bytes())
    places = st.integers(0, 700) | st.integers(0, len(content) - 1)
    patches = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\0" * 8])
    for at, patch in data.draw(st.lists(st.tuples(places, patches), min_size=1, max_size=20)):
        content[at : at + len(patch)] = patch
    path.write_bytes(content)
    tracemalloc.start()
    try:
        list(fatbin.gpu_code(str(path)))
    except _binary.BinaryError as refusal:
        assert str(refusal).split()[0] in ("is", "has")
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 1 << 23
