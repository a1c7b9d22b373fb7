"""Where the operating system's loader looks for a library that is asked for by name.

Linux: https://man7.org/linux/man-pages/man8/ld.so.8.html
Windows: https://learn.microsoft.com/en-us/windows/win32/dlls/dynamic-link-library-search-order
"""

from __future__ import annotations

import os
from typing import Iterator

from ortboot import _binary
from ortboot._data import libraries, locations
from ortboot._system import ld_cache
from ortboot._system.host import Host, absolute, numbers, path_entries, read_bytes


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
    for path in ld_cache.folders(read_bytes(host.root + "/etc/ld.so.cache")):
        yield from ((folder, "ld.so.cache") for folder in with_hwcaps(host.root + path, host))
    for pattern in locations.LINUX_LOADER_FOLDERS:
        path = host.root + pattern.format(processor=host.processor)
        yield from ((folder, "system") for folder in with_hwcaps(path, host))


def with_hwcaps(folder: str, host: Host) -> list[str]:
    """A folder, after those below it that have builds for this processor's newer instructions."""
    folders, hwcaps = [folder], os.path.join(folder, locations.HWCAPS)
    if os.path.isdir(hwcaps):
        flags = set(host.read("/proc/cpuinfo").split())
        for level, needed in locations.HWCAPS_LEVELS.items():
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
    folders += [host.root + folder for folder in locations.DRIVER_FOLDERS]
    for folder in dict.fromkeys(folders):
        path = absolute(os.path.join(folder, libraries.DRIVER_NAMES.get(host.system, "")))
        if os.path.isfile(path) and not _is_for_another_processor(path, host):
            return path
    return ""


def driver_release(path: str) -> str | None:
    """On Linux, libcuda.so.1 is a link to a file such as libcuda.so.580.95.05."""
    version = libraries.split(os.path.basename(os.path.realpath(path))).version
    return version if len(numbers(version)) > 1 else None


def _expand(entry: str, owner: str, processor: str) -> list[str]:
    """Fill in the loader's tokens. `owner` is the file whose folder $ORIGIN stands for."""
    entry = entry.replace("${ORIGIN}", "$ORIGIN").replace("${LIB}", "$LIB")
    libs = [lib.format(processor=processor) for lib in locations.LIB_TOKEN]
    entries = dict.fromkeys(entry.replace("$LIB", lib) for lib in libs)
    return [entry.replace("$ORIGIN", os.path.dirname(owner)) for entry in entries]


def _is_for_another_processor(path: str, host: Host) -> bool:
    """The loader passes over such a file, as it does the 32-bit driver."""
    try:
        return _binary.read(path).processor != host.processor
    except _binary.BinaryError as cause:
        return isinstance(cause, _binary.WrongProcessor)
