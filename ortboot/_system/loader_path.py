"""Where the operating system's loader looks for a library that is asked for by name.

Linux: https://man7.org/linux/man-pages/man8/ld.so.8.html
Windows: https://learn.microsoft.com/en-us/windows/win32/dlls/dynamic-link-library-search-order
"""

from __future__ import annotations

import os
import struct
from typing import Iterable, Iterator

from ortboot import _binary
from ortboot._data import libraries
from ortboot._system.host import Host, absolute_path, path_entries, read_bytes, version_numbers

# The format of ld.so.cache is defined in glibc's sysdeps/generic/dl-cache.h. Before glibc 2.32, a
# table in an older format comes ahead of the magic string.
CACHE_MAGIC = b"glibc-ld.so.cache1.1"
# The header holds the number of entries.
CACHE_HEADER = "=20xI24x"
# An entry holds the offsets of a library's name and path, counted from the start of the header.
CACHE_ENTRY = "=4xII12x"
NVIDIA_PREFIXES = (b"libcu", b"libnv", b"libnccl")


def loader_folders(host: Host) -> Iterator[tuple[str, str]]:
    """Yield each folder that the loader searches, in order, with the name of its source."""
    if host.system == "windows":
        yield os.path.dirname(host.executable), "system"
        yield host.system32, "system"
        for path in path_entries(host.env, "PATH"):
            yield path.strip('"'), "PATH"
        return
    for path in ld_library_path(host):
        yield from ((folder, "LD_LIBRARY_PATH") for folder in with_hwcaps(path, host))
    yield from system_folders(host, NVIDIA_PREFIXES)


def system_folders(host: Host, prefixes: tuple[bytes, ...]) -> Iterator[tuple[str, str]]:
    """Yield the folders that glibc searches last, for libraries whose names have these prefixes."""
    for path in cache_folders(read_bytes(host.root + "/etc/ld.so.cache"), prefixes):
        yield from ((folder, "ld.so.cache") for folder in with_hwcaps(host.root + path, host))
    for pattern in libraries.LINUX_LOADER_FOLDERS:
        path = host.root + pattern.format(processor=host.processor)
        yield from ((folder, "system") for folder in with_hwcaps(path, host))


def with_hwcaps(folder: str, host: Host) -> list[str]:
    """Return the glibc-hwcaps subfolders that the processor can run, and then the folder itself."""
    folders = [folder]
    hwcaps = os.path.join(folder, libraries.HWCAPS_FOLDER)
    if os.path.isdir(hwcaps):
        flags = set(host.read("/proc/cpuinfo").split())
        for level, needed in libraries.HWCAPS_LEVELS.items():
            if not flags.issuperset(needed.split()):
                break
            folders.insert(0, os.path.join(hwcaps, level))
    return folders


def ld_library_path(host: Host) -> list[str]:
    """Return the folders in LD_LIBRARY_PATH as it was at start-up, and then as it is now.

    The loader reads the variable only at start-up, but a program may set it later in good faith.
    """
    at_start = {}
    for row in host.read("/proc/self/environ").split("\0"):
        name, _, value = row.partition("=")
        at_start[name] = value
    entries = path_entries(at_start, "LD_LIBRARY_PATH") + path_entries(host.env, "LD_LIBRARY_PATH")
    python = os.path.realpath(host.executable) if host.executable else ""
    return [path for entry in entries for path in _expand_tokens(entry, python, host.processor)]


def rpath_folders(path: str, binary: _binary.Binary) -> list[str]:
    """Return the folders in the RPATH and RUNPATH of the binary that was read from `path`."""
    entries = binary.search_path
    return [folder for entry in entries for folder in _expand_tokens(entry, path, binary.processor)]


def folders_before_the_systems(path: str, binary: _binary.Binary, host: Host) -> list[str]:
    """Return where glibc looks first for what a library links, once Python has opened that.

    That is the library's RPATH, the interpreter's RPATH and LD_LIBRARY_PATH. For a library that
    has a RUNPATH, it is LD_LIBRARY_PATH and then the RUNPATH.
    """
    if binary.runpath:
        runpath = rpath_folders(path, binary._replace(search_path=binary.runpath))
        folders = ld_library_path(host) + runpath
    else:
        folders = rpath_folders(path, binary) + _interpreter_rpath(host) + ld_library_path(host)
    return [each for folder in folders for each in with_hwcaps(folder, host)]


def find_library(name: str, folders: Iterable[str], host: Host) -> str:
    """Return the path of the first file of a name that the loader would take, or ""."""
    for folder in folders:
        path = absolute_path(os.path.join(folder, name))
        if os.path.isfile(path) and not _is_for_another_processor(path, host):
            return path
    return ""


def driver_file(host: Host) -> str:
    """Return the path of the NVIDIA driver library that the process has or would get, or ""."""
    for path in host.loaded:
        if libraries.stem_of(os.path.basename(path).lower()) in libraries.DRIVER_STEMS:
            return path
    folders = [folder for folder, _ in loader_folders(host)]
    folders += [host.root + folder for folder in libraries.DRIVER_FOLDERS]
    return find_library(libraries.DRIVER_NAMES.get(host.system, ""), dict.fromkeys(folders), host)


def driver_release(path: str) -> str | None:
    """Return the release of a Linux driver library, such as "580.95.05", or None if unknown.

    libcuda.so.1 is usually a link to a file that has the release in its name.
    """
    version = libraries.parse_name(os.path.basename(os.path.realpath(path))).version
    return version if len(version_numbers(version)) > 1 else None


def _interpreter_rpath(host: Host) -> list[str]:
    """Return the folders in Python's own RPATH. Its RUNPATH serves only what it links itself."""
    python = os.path.realpath(host.executable)
    binary = _binary.read_if_sound(python)
    return rpath_folders(python, binary) if binary and not binary.runpath else []


def _expand_tokens(entry: str, owner: str, processor: str) -> list[str]:
    """Return the folders that an entry of a search path may stand for, given $LIB and $ORIGIN.

    `owner` is the file whose folder is meant by $ORIGIN.
    """
    entry = entry.replace("${ORIGIN}", "$ORIGIN").replace("${LIB}", "$LIB")
    libs = [lib.format(processor=processor) for lib in libraries.LIB_TOKEN_VALUES]
    entries = dict.fromkeys(entry.replace("$LIB", lib) for lib in libs)
    return [entry.replace("$ORIGIN", os.path.dirname(owner)) for entry in entries]


def _is_for_another_processor(path: str, host: Host) -> bool:
    """Return whether the loader would pass over a file, as it does the 32-bit driver."""
    try:
        return _binary.read(path).processor != host.processor
    except _binary.BinaryError as cause:
        return isinstance(cause, _binary.WrongProcessor)


def cache_folders(cache: bytes, prefixes: tuple[bytes, ...] = NVIDIA_PREFIXES) -> list[str]:
    """Return the folders in ld.so.cache of the names with these prefixes, in the loader's order.

    The cache is sorted by name, and gives a preference only among the copies of each name.
    """
    by_name: dict[str, list[str]] = {}
    for path in _paths_in_cache(cache, prefixes):
        folder, name = os.path.split(path)
        if os.path.basename(os.path.dirname(folder)) == libraries.HWCAPS_FOLDER:
            # `with_hwcaps` adds this subfolder again, if the processor can run what is in it.
            folder = os.path.dirname(os.path.dirname(folder))
        if folder not in by_name.setdefault(name, []):
            by_name[name].append(folder)

    return _merge_orders(list(by_name.values()))


def _merge_orders(orders: list[list[str]]) -> list[str]:
    """Merge lists of folders into one that keeps the order of each, as far as they agree."""
    merged = []
    while orders:
        must_wait = {folder for order in orders for folder in order[1:]}
        ready = [order[0] for order in orders if order[0] not in must_wait]
        # If no folder is ready, the lists contradict each other, and the first one decides.
        chosen = ready[0] if ready else orders[0][0]
        merged.append(chosen)
        orders = [[folder for folder in order if folder != chosen] for order in orders]
        orders = [order for order in orders if order]
    return merged


def _paths_in_cache(cache: bytes, prefixes: tuple[bytes, ...]) -> Iterator[str]:
    """Yield the paths of the names with these prefixes. The loader ignores a damaged cache."""
    _, magic, rest = cache.partition(CACHE_MAGIC)
    cache = magic + rest
    header_size = struct.calcsize(CACHE_HEADER)
    if len(cache) < header_size:
        return
    (count,) = struct.unpack_from(CACHE_HEADER, cache)
    end = header_size + count * struct.calcsize(CACHE_ENTRY)
    if end > len(cache):
        return
    for name_offset, path_offset in struct.iter_unpack(CACHE_ENTRY, cache[header_size:end]):
        if cache.startswith(prefixes, name_offset):
            yield os.fsdecode(cache[path_offset : cache.find(b"\0", path_offset)])
