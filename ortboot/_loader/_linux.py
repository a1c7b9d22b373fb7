from __future__ import annotations

import ctypes
import os
import sys

from .._errors import error

assert sys.platform != "win32"

# ctypes.CDLL(path) holds the GIL while it loads; a call through ctypes does not.
_process = ctypes.CDLL(None)
_dlopen, _dlerror = _process.dlopen, _process.dlerror
_dlopen.argtypes, _dlopen.restype = [ctypes.c_char_p, ctypes.c_int], ctypes.c_void_p
_dlerror.restype = ctypes.c_char_p

# What the loader's words mean. Anything else is a broken file.
_CODES = {
    "cannot open shared object file": "library-missing",
    "undefined symbol": "library-mismatch",
    "not defined in file": "library-mismatch",
    "' not found (required by": "library-mismatch",
}


def loaded() -> tuple[str, ...]:
    # Not dl_iterate_phdr: a Python callback under its lock can deadlock.
    try:
        with open("/proc/self/maps", "rb") as maps:
            rows = [line.split(None, 5) for line in maps.read().splitlines() if b" r-xp " in line]
    except OSError:
        return ()
    paths = (os.fsdecode(row[5]) for row in rows if len(row) == 6)
    return tuple(dict.fromkeys(path.replace(" (deleted)", "") for path in paths))


def load(path: str) -> None:
    # RTLD_LOCAL, or a library of another CUDA major could bind to this one's functions.
    if _dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL):
        return
    reason = os.fsdecode(_dlerror() or b"")
    code = next((code for words, code in _CODES.items() if words in reason), "library-broken")
    summary = f"{path} cannot be loaded"
    if code == "library-missing":
        summary += f": it needs {reason.partition(':')[0]}, which was not found"
    elif code == "library-mismatch":
        summary += ": it and a library it uses are from different releases"
    raise error(code, f"{summary}.", reason) from OSError(reason)
