"""Reading the arrays of `--inputs`."""

from __future__ import annotations

import os
import pickle
import zipfile
import zlib
from typing import Sequence

import numpy

from ortboot._doctor.signature import Input
from ortboot._errors import bad_option
from ortboot._tune.inputs import MOST_BYTES, TOO_LARGE, Feed, takes

UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, pickle.PickleError)
HOW_TO_WRITE = "Write it with numpy.savez(FILE, NAME=array, ...), from plain arrays."


def read_all(paths: Sequence[str]) -> list[Feed]:
    """Under the names that they have in the files."""
    files, room = [], MOST_BYTES
    for path in paths:
        try:
            room -= _unpacked_size(os.path.expanduser(path))
            if room < 0:
                raise bad_option(TOO_LARGE)
            files.append(_read(os.path.expanduser(path)))
        except UNREADABLE as cause:
            reason = getattr(cause, "strerror", None)
            summary = f"{path!r} cannot be read: {reason or 'it is not a whole .npz of arrays'}."
            raise bad_option(summary, "" if reason else HOW_TO_WRITE) from cause
    return files


def by_input(path: str, arrays: Feed, inputs: Sequence[Input]) -> Feed:
    """Arrays that were saved without names are taken in order."""
    names = [each.name for each in inputs]
    in_order = {f"arr_{index}": name for index, name in enumerate(names)}
    feed = {key if key in names else in_order.get(key, key): array for key, array in arrays.items()}
    strangers = [repr(name) for name in feed if name not in names]
    if strangers or not feed:
        holds = f"{', '.join(strangers)}, which is no input" if strangers else "no array"
        raise bad_option(f"{path!r} holds {holds}.", takes(inputs))
    return feed


def _unpacked_size(path: str) -> int:
    if not zipfile.is_zipfile(path):
        return os.path.getsize(path)
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _read(path: str) -> Feed:
    with open(path, "rb") as file:
        content = numpy.load(file, allow_pickle=False)
        arrays = {"arr_0": content} if isinstance(content, numpy.ndarray) else dict(content)
    if not all(isinstance(array, numpy.ndarray) for array in arrays.values()):
        raise ValueError("a zip archive of other files")
    return arrays
