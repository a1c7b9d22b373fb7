"""The operating system's dynamic loader: which libraries this process has, and adding one."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from contextlib import suppress

from ortboot._errors import ErrorCode, Failure, Problem
from ortboot._system import limits
from ortboot._system.host import Host, current_host, read_bytes

# This is what glibc's dlerror() says when two libraries do not fit together, or one is absent.
MISMATCH_PHRASES = ("undefined symbol", "not defined in file", "' not found (required by")
MISSING_PHRASE = "cannot open shared object file"
# A line of /proc/self/maps has an address, permissions, an offset, a device, an inode and a path.
# https://man7.org/linux/man-pages/man5/proc_pid_maps.5.html
FIELDS_BEFORE_PATH = 5
DELETED = " (deleted)"

# Hold this while loading a set of libraries, and do not import or log meanwhile. `fork` and exit
# wait for it, so that they never meet a library that is half initialised.
lock = threading.RLock()

if sys.platform == "win32":
    from ortboot._system import loader_windows
else:
    # ctypes.CDLL(path) holds the GIL while it loads, but a call through ctypes does not.
    _libc = ctypes.CDLL(None)
    _dlopen, _dlerror = _libc.dlopen, _libc.dlerror
    _dlopen.argtypes = [ctypes.c_char_p, ctypes.c_int]
    _dlopen.restype = ctypes.c_void_p
    _dlerror.restype = ctypes.c_char_p


def this_host() -> Host:
    """Describe this machine and process, with the libraries that are loaded now."""
    return current_host(loaded_paths())


def loaded_paths() -> tuple[str, ...]:
    """Return the paths of the libraries in this process."""
    if sys.platform == "win32":
        return loader_windows.loaded_paths()
    else:
        return tuple(dict.fromkeys(path.replace(DELETED, "") for path in _mapped_code()))


def is_loaded(path: str) -> bool:
    """Return whether this process has a library, or an older file that it has replaced."""
    # Only the name is compared, because pip renames the old folder before it deletes it.
    return bool(path and this_host().find_loaded(os.path.basename(path)))


def replaced_paths() -> tuple[str, ...]:
    """Return the paths of the loaded libraries whose files have since been deleted or replaced."""
    if sys.platform == "win32":
        # A DLL in use can be moved away but not overwritten, and it keeps its first name.
        return tuple(path for path in loaded_paths() if not os.path.exists(path))
    else:
        return tuple(path[: -len(DELETED)] for path in _mapped_code() if path.endswith(DELETED))


def load(path: str) -> None:
    """Load a library for good, or raise a Failure that names the file at fault."""
    if sys.platform == "win32":
        loader_windows.load(path)
    # Without RTLD_LOCAL, a library of another CUDA major could bind to this one's functions.
    elif not _dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL):
        reason = os.fsdecode(_dlerror() or b"")
        problem = limits.from_message(reason, path) or _problem_with_file(path, reason)
        raise Failure(problem.with_evidence(reason)._replace(loader_error=OSError(reason)))


def _mapped_code() -> list[str]:
    # dl_iterate_phdr would list them too, but a Python callback under its lock can deadlock.
    paths = []
    for line in read_bytes("/proc/self/maps").splitlines():
        if b" r-xp " in line:
            fields = line.split(maxsplit=FIELDS_BEFORE_PATH)
            if len(fields) > FIELDS_BEFORE_PATH:
                paths.append(os.fsdecode(fields[-1]))
    return paths


def _problem_with_file(path: str, reason: str) -> Problem:
    """Interpret a message of dlerror(), which starts with the name of the file at fault."""
    at_fault = reason.partition(":")[0]
    if reason.endswith("Permission denied"):
        return limits.permission_denied(at_fault)
    code: ErrorCode
    if MISSING_PHRASE in reason:
        code, why = "library-missing", f": it needs {at_fault}, which was not found"
    elif any(phrase in reason for phrase in MISMATCH_PHRASES):
        code, why = "library-mismatch", ": it and a library it uses are from different releases"
    else:
        code, why = "library-broken", ""
    return Problem(code, f"{path} cannot be loaded{why}.")


def _wait_for_loading() -> None:
    with lock:
        pass


def _after_fork_in_parent() -> None:
    with suppress(RuntimeError):  # If the wait for the lock was interrupted, Python forks anyway.
        lock.release()


def _after_fork_in_child() -> None:
    global lock
    lock = threading.RLock()


atexit.register(_wait_for_loading)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: lock.acquire(),
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
