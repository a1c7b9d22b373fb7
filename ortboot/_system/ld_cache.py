"""The folders in glibc's ld.so.cache, in the order in which the loader prefers them.

The format is that of sysdeps/generic/dl-cache.h in glibc.
"""

from __future__ import annotations

import os
import struct
from typing import Iterator

from ortboot._data.locations import HWCAPS

MAGIC = b"glibc-ld.so.cache1.1"  # before glibc 2.32, a table in an older format comes first
HEADER = "=20xI24x"  # the number of entries
ENTRY = "=4xII12x"  # where the name and the path lie, counted from the header
OUR_PREFIXES = (b"libcu", b"libnv", b"libnccl")


def folders(cache: bytes) -> list[str]:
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
