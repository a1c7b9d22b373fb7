from __future__ import annotations

import ctypes
import os
import sys

from ortboot._errors import ErrorCode, Failure, Problem
from ortboot._system import limits
from ortboot._system.host import read_bytes

assert sys.platform != "win32"

# What glibc's dlerror() says when two libraries do not fit together.
MISMATCH_PHRASES = ("undefined symbol", "not defined in file", "' not found (required by")
MISSING_PHRASE = "cannot open shared object file"
# A line has an address, permissions, an offset, a device and an inode before its path.
# https://man7.org/linux/man-pages/man5/proc_pid_maps.5.html
FIELDS_BEFORE_PATH = 5
DELETED = " (deleted)"


class Loader:
    def __init__(self) -> None:
        # ctypes.CDLL(path) holds the GIL while it loads; a call through ctypes does not.
        libc = ctypes.CDLL(None)
        self._dlopen, self._dlerror = libc.dlopen, libc.dlerror
        self._dlopen.argtypes = [ctypes.c_char_p, ctypes.c_int]
        self._dlopen.restype = ctypes.c_void_p
        self._dlerror.restype = ctypes.c_char_p

    def loaded(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(path.replace(DELETED, "") for path in _mapped_code()))

    def replaced(self) -> tuple[str, ...]:
        return tuple(path[: -len(DELETED)] for path in _mapped_code() if path.endswith(DELETED))

    def load(self, path: str) -> None:
        # RTLD_LOCAL, or a library of another CUDA major could bind to this one's functions.
        if not self._dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL):
            raise Failure(_problem(path, os.fsdecode(self._dlerror() or b"")))


def _mapped_code() -> list[str]:
    # Not dl_iterate_phdr: a Python callback under its lock can deadlock.
    paths = []
    for line in read_bytes("/proc/self/maps").splitlines():
        if b" r-xp " in line:
            fields = line.split(maxsplit=FIELDS_BEFORE_PATH)
            if len(fields) > FIELDS_BEFORE_PATH:
                paths.append(os.fsdecode(fields[-1]))
    return paths


def _problem(path: str, reason: str) -> Problem:
    problem = limits.from_message(reason, path) or _fault_of_a_file(path, reason)
    return problem.with_evidence(reason)._replace(loader_error=OSError(reason))


def _fault_of_a_file(path: str, reason: str) -> Problem:
    if reason.endswith("Permission denied"):
        return limits.permission_denied(reason.partition(":")[0])
    code: ErrorCode
    if MISSING_PHRASE in reason:
        absent = reason.partition(":")[0]
        code, why = "library-missing", f": it needs {absent}, which was not found"
    elif any(phrase in reason for phrase in MISMATCH_PHRASES):
        code, why = "library-mismatch", ": it and a library it uses are from different releases"
    else:
        code, why = "library-broken", ""
    return Problem(code, f"{path} cannot be loaded{why}.")
