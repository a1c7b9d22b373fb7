"""Where the operating system's loader looks for a library that is asked for by name.

Linux: https://man7.org/linux/man-pages/man8/ld.so.8.html
Windows: https://learn.microsoft.com/en-us/windows/win32/dlls/dynamic-link-library-search-order
"""

from __future__ import annotations

import os
import struct
from typing import Iterator

from ortboot import _binary
from ortboot._data import libraries
from ortboot._data.libraries import HWCAPS
from ortboot._system.host import Host, absolute_path, path_entries, read_bytes, version_numbers


def loader_folders(host: Host) -> Iterator[tuple[str, str]]:
    """Each folder in the loader's order, and how the loader comes to know of it."""
    if host.system == "windows":
        yield os.path.dirname(host.executable), "system"
        yield host.system32, "system"
        for path in path_entries(host.env, "PATH"):
            yield path.strip('"'), "PATH"
        return
    for path in library_path(host):
        yield from ((folder, "LD_LIBRARY_PATH") for folder in with_hwcaps(path, host))
    for path in cache_folders(read_bytes(host.root + "/etc/ld.so.cache")):
        yield from ((folder, "ld.so.cache") for folder in with_hwcaps(host.root + path, host))
    for pattern in libraries.LINUX_LOADER_FOLDERS:
        path = host.root + pattern.format(processor=host.processor)
        yield from ((folder, "system") for folder in with_hwcaps(path, host))


def with_hwcaps(folder: str, host: Host) -> list[str]:
    """A folder, after those below it that have builds for this processor's newer instructions."""
    folders, hwcaps = [folder], os.path.join(folder, libraries.HWCAPS)
    if os.path.isdir(hwcaps):
        flags = set(host.read("/proc/cpuinfo").split())
        for level, needed in libraries.HWCAPS_LEVELS.items():
            if not flags.issuperset(needed.split()):
                break
            folders.insert(0, os.path.join(hwcaps, level))
    return folders


def library_path(host: Host) -> list[str]:
    """LD_LIBRARY_PATH as it was at start-up, which is when the loader read it; then as it is."""
    at_start = {}
    for row in host.read("/proc/self/environ").split("\0"):
        name, _, value = row.partition("=")
        at_start[name] = value
    entries = path_entries(at_start, "LD_LIBRARY_PATH") + path_entries(host.env, "LD_LIBRARY_PATH")
    python = os.path.realpath(host.executable) if host.executable else ""
    return [path for entry in entries for path in _expand(entry, python, host.processor)]


def rpath_folders(path: str, binary: _binary.Binary) -> list[str]:
    """A binary's RPATH and RUNPATH."""
    entries = binary.search_path
    return [folder for entry in entries for folder in _expand(entry, path, binary.processor)]


def driver_file(host: Host) -> str:
    """The driver library that the process has or would get, or ""."""
    for path in host.loaded:
        if libraries.stem_of(os.path.basename(path).lower()) in libraries.DRIVER_STEMS:
            return path
    folders = [folder for folder, _ in loader_folders(host)]
    folders += [host.root + folder for folder in libraries.DRIVER_FOLDERS]
    for folder in dict.fromkeys(folders):
        path = absolute_path(os.path.join(folder, libraries.DRIVER_NAMES.get(host.system, "")))
        if os.path.isfile(path) and not _is_for_another_processor(path, host):
            return path
    return ""


def driver_release(path: str) -> str | None:
    """On Linux, libcuda.so.1 is a link to a file such as libcuda.so.580.95.05."""
    version = libraries.parse_name(os.path.basename(os.path.realpath(path))).version
    return version if len(version_numbers(version)) > 1 else None


def _expand(entry: str, owner: str, processor: str) -> list[str]:
    """Fill in the loader's tokens. `owner` is the file whose folder $ORIGIN stands for."""
    entry = entry.replace("${ORIGIN}", "$ORIGIN").replace("${LIB}", "$LIB")
    libs = [lib.format(processor=processor) for lib in libraries.LIB_TOKEN]
    entries = dict.fromkeys(entry.replace("$LIB", lib) for lib in libs)
    return [entry.replace("$ORIGIN", os.path.dirname(owner)) for entry in entries]


def _is_for_another_processor(path: str, host: Host) -> bool:
    """The loader passes over such a file, as it does the 32-bit driver."""
    try:
        return _binary.read(path).processor != host.processor
    except _binary.BinaryError as cause:
        return isinstance(cause, _binary.WrongProcessor)


MAGIC = b"glibc-ld.so.cache1.1"  # before glibc 2.32, a table in an older format comes first
HEADER = "=20xI24x"  # the number of entries
ENTRY = "=4xII12x"  # where the name and the path lie, counted from the header
OUR_PREFIXES = (b"libcu", b"libnv", b"libnccl")


def cache_folders(cache: bytes) -> list[str]:
    """The cache orders only the copies of each name. This order agrees with all of those."""
    by_name: dict[str, list[str]] = {}
    for path in _our_paths(cache):
        folder, name = os.path.split(path)
        if os.path.basename(os.path.dirname(folder)) == HWCAPS:
            # Whether the processor can run that copy is judged as for any other folder.
            folder = os.path.dirname(os.path.dirname(folder))
        if folder not in by_name.setdefault(name, []):
            by_name[name].append(folder)

    ordered, queues = [], list(by_name.values())
    while queues:
        behind_another = {folder for queue in queues for folder in queue[1:]}
        first = next((queue[0] for queue in queues if queue[0] not in behind_another), queues[0][0])
        ordered.append(first)
        queues = [[folder for folder in queue if folder != first] for queue in queues]
        queues = [queue for queue in queues if queue]
    return ordered


def _our_paths(cache: bytes) -> Iterator[str]:
    """None for a damaged cache, which the loader ignores too."""
    _, magic, rest = cache.partition(MAGIC)
    cache, header_size = magic + rest, struct.calcsize(HEADER)
    if len(cache) < header_size:
        return
    (count,) = struct.unpack_from(HEADER, cache)
    end = header_size + count * struct.calcsize(ENTRY)
    if end > len(cache):
        return
    for name_at, path_at in struct.iter_unpack(ENTRY, cache[header_size:end]):
        if cache.startswith(OUR_PREFIXES, name_at):
            yield os.fsdecode(cache[path_at : cache.find(b"\0", path_at)])
