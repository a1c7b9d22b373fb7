"""The Windows side of `loader`. Windows blames only the DLL that was asked for, so this digs on."""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import wintypes

from ortboot import _binary
from ortboot._binary import pe
from ortboot._errors import ErrorCode, Failure, Problem
from ortboot._system import limits
from ortboot._system.host import current_host

assert sys.platform == "win32"

# https://learn.microsoft.com/en-us/windows/win32/api/libloaderapi/nf-libloaderapi-loadlibraryexw
LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS = 0x100, 0x1000
SEM_FAILCRITICALERRORS = 1
# https://learn.microsoft.com/en-us/windows/win32/debug/system-error-codes--0-499-
ERROR_MOD_NOT_FOUND, ERROR_PROC_NOT_FOUND = 126, 127
ERROR_NOT_ENOUGH_MEMORY, ERROR_COMMITMENT_LIMIT = 8, 1455
CODES: dict[int, ErrorCode] = {
    ERROR_MOD_NOT_FOUND: "library-missing",
    ERROR_PROC_NOT_FOUND: "library-mismatch",
}
API_SETS = ("api-ms-", "ext-ms-")  # Windows resolves these names itself, with no file.

THIS_PROCESS = wintypes.HANDLE(-1)
MAX_MODULES, MAX_PATH_LENGTH = 8192, 32768

# This is a handle of our own, so that the types set here affect no other code.
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.LoadLibraryExW.restype = wintypes.HMODULE
_kernel32.GetProcAddress.restype = ctypes.c_void_p
_kernel32.GetProcAddress.argtypes = [wintypes.HMODULE, ctypes.c_char_p]
_added_folders: list[str] = []


def loaded_paths() -> tuple[str, ...]:
    """Return the paths of the DLLs in this process."""
    modules, size = (wintypes.HMODULE * MAX_MODULES)(), wintypes.DWORD()
    _kernel32.K32EnumProcessModules(
        THIS_PROCESS, modules, ctypes.sizeof(modules), ctypes.byref(size)
    )
    count = size.value // ctypes.sizeof(wintypes.HMODULE)
    return tuple(_path_of(module) for module in modules[:count])


def load(path: str) -> None:
    """Load a DLL for good, or raise a Failure that names the file at fault."""
    # The added folder serves code that searches as Python does. ONNX Runtime and cuDNN search the
    # old way, and find a DLL only because one of that name is already in the process.
    folder = os.path.dirname(path)
    if folder and folder not in _added_folders:
        os.add_dll_directory(folder)
        _added_folders.append(folder)
    if _open(path):
        return
    number = ctypes.get_last_error()
    error = ctypes.WinError(number)
    if number in (ERROR_NOT_ENOUGH_MEMORY, ERROR_COMMITMENT_LIMIT):
        problem = limits.out_of_memory()
    else:
        code = CODES.get(number, "library-broken")
        problem = _problem_in_imports(path) or Problem(code, f"{path} cannot be loaded.")
    evidence = f"Windows error {number}: {error.strerror}"
    raise Failure(problem.with_evidence(evidence)._replace(loader_error=error))


def _problem_in_imports(path: str, seen: frozenset[str] = frozenset()) -> Problem | None:
    """Follow a DLL's imports to the one that keeps it from loading."""
    try:
        for name in _binary.read(path).needed:
            if name.lower().startswith(API_SETS) or name.lower() in seen:
                continue
            problem = _problem_with_import(path, name, seen | {name.lower()})
            if problem:
                return problem
    except _binary.BinaryError as cause:
        return Problem("library-broken", f"{path} {cause}.")
    return None


def _problem_with_import(path: str, name: str, seen: frozenset[str]) -> Problem | None:
    """Check that the DLL `name` loads, and that it has every function that `path` imports."""
    found = _locate(name, beside=os.path.dirname(path))
    module = _open(found or name)
    if not module and not found:
        return Problem("library-missing", f"{path} needs {name}, which was not found.")
    if not module:
        summary = f"{found}, which {path} needs, cannot be loaded."
        return _problem_in_imports(found, seen) or Problem("library-broken", summary)
    for symbol in pe.imported_symbols(path, name):
        if not _kernel32.GetProcAddress(module, os.fsencode(symbol)):
            summary = f"{_path_of(module)} lacks {symbol}, which {path} needs."
            return Problem("library-mismatch", summary)
    return None


def _locate(name: str, beside: str) -> str:
    """Return the file that Windows would load for an import, or "" if there is none."""
    host = current_host(loaded_paths())
    folders = [beside, os.path.dirname(host.executable), *_added_folders, host.system32]
    for path in (*host.loaded, *(os.path.join(folder, name) for folder in folders)):
        if os.path.basename(path).lower() == name.lower() and os.path.exists(path):
            return path
    return ""


def _open(path: str) -> int | None:
    """Call LoadLibraryExW without letting it show a dialog, and keep its error number."""
    flags = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS
    if os.path.isabs(path):
        flags |= LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR
    mode = wintypes.DWORD()
    _kernel32.SetThreadErrorMode(SEM_FAILCRITICALERRORS, ctypes.byref(mode))
    module: int | None = _kernel32.LoadLibraryExW(path, None, flags)
    number = ctypes.get_last_error()
    _kernel32.SetThreadErrorMode(mode, None)
    ctypes.set_last_error(number)
    return module


def _path_of(module: int | None) -> str:
    buffer = ctypes.create_unicode_buffer(MAX_PATH_LENGTH)
    _kernel32.GetModuleFileNameW(wintypes.HMODULE(module), buffer, len(buffer))
    return buffer.value
