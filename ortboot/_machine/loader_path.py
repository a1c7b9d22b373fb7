"""Where the operating system's loader looks for a library that is asked for by name.

Linux: https://man7.org/linux/man-pages/man8/ld.so.8.html
Windows: https://learn.microsoft.com/en-us/windows/win32/dlls/dynamic-link-library-search-order
"""

from __future__ import annotations

import os
from typing import Iterator

from ortboot import _binary
from ortboot._facts import libraries, locations
from ortboot._machine.host import Host, numbers, path_entries


def loader_folders(host: Host) -> Iterator[tuple[str, str]]:
    """Each folder in the loader's order, and how the loader comes to know of it."""
    if host.system == "windows":
        yield os.path.dirname(host.executable), "system"
        yield host.system32, "system"
        for path in path_entries(host.env, "PATH"):
            yield path.strip('"'), "PATH"
        return
    for path in library_path(host):
        yield path, "LD_LIBRARY_PATH"
    # Every version of the cache's format ends in a table of plain paths.
    for path in host.read("/etc/ld.so.cache").split("\0"):
        folder, _, name = path.rpartition("/")
        if folder.startswith("/") and name.startswith(("libcu", "libnv", "libnccl")):
            yield host.root + folder, "ld.so.cache"
    for path in locations.LINUX_LOADER_FOLDERS:
        yield host.root + path.format(processor=host.processor), "system"


def library_path(host: Host) -> list[str]:
    """LD_LIBRARY_PATH as it was at start-up, which is when the loader read it; then as it is."""
    at_start = {}
    for row in host.read("/proc/self/environ").split("\0"):
        name, _, value = row.partition("=")
        at_start[name] = value
    return path_entries(at_start, "LD_LIBRARY_PATH") + path_entries(host.env, "LD_LIBRARY_PATH")


def rpath_folders(path: str, binary: _binary.Binary) -> list[str]:
    """A binary's RPATH and RUNPATH."""
    origin = os.path.dirname(path)
    entries = (entry.replace("${ORIGIN}", "$ORIGIN") for entry in binary.search_path)
    return [entry.replace("$ORIGIN", origin) for entry in entries]


def driver_file(host: Host) -> str:
    """The driver library that the process has or would get, or ""."""
    for path in host.loaded:
        if libraries.stem_of(os.path.basename(path).lower()) in libraries.DRIVER_STEMS:
            return path
    folders = [folder for folder, _ in loader_folders(host)]
    folders += [host.root + folder for folder in locations.DRIVER_FOLDERS]
    for folder in dict.fromkeys(folders):
        path = os.path.abspath(os.path.join(folder, libraries.DRIVER_NAMES.get(host.system, "")))
        if os.path.isfile(path) and not _is_for_another_processor(path, host):
            return path
    return ""


def driver_release(path: str) -> str | None:
    """On Linux, libcuda.so.1 is a link to a file such as libcuda.so.580.95.05."""
    version = libraries.split(os.path.basename(os.path.realpath(path))).version
    return version if len(numbers(version)) > 1 else None


def _is_for_another_processor(path: str, host: Host) -> bool:
    """The loader passes over such a file, as it does the 32-bit driver."""
    try:
        return _binary.read(path).processor != host.processor
    except _binary.BinaryError as cause:
        return isinstance(cause, _binary.WrongProcessor)
