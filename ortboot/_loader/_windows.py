from __future__ import annotations

import ctypes
import os
import sys
from ctypes import wintypes

from .. import _binary
from .._binary._pe import imported_symbols
from .._errors import OrtbootError, error

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)  # our own copy, for our own argtypes
_kernel32.LoadLibraryExW.restype = wintypes.HMODULE
_kernel32.GetProcAddress.restype = ctypes.c_void_p
_kernel32.GetProcAddress.argtypes = [wintypes.HMODULE, ctypes.c_char_p]

SEARCH_OWN_FOLDER, SEARCH_DEFAULT_FOLDERS = 0x100, 0x1000
SEM_FAILCRITICALERRORS = 1
_CODES = {126: "library-missing", 127: "library-mismatch"}
_folders: dict[str, object] = {}


def loaded() -> tuple[str, ...]:
    modules, size = (wintypes.HMODULE * 8192)(), wintypes.DWORD()
    process = wintypes.HANDLE(-1)
    _kernel32.K32EnumProcessModules(process, modules, ctypes.sizeof(modules), ctypes.byref(size))
    return tuple(map(_path_of, modules[: size.value // ctypes.sizeof(wintypes.HMODULE)]))


def load(path: str) -> None:
    # The folder serves those who search as Python does. ORT and cuDNN search the old way, and
    # find a library only because one of that name is already in the process.
    folder = os.path.dirname(path)
    if folder and folder not in _folders:
        _folders[folder] = os.add_dll_directory(folder)
    if _open(path):
        return
    number = ctypes.get_last_error()
    cause = ctypes.WinError(number)
    raise culprit(path, f"Windows error {number}: {cause.strerror}") or error(
        _CODES.get(number, "library-broken"),
        f"{path} cannot be loaded.",
        f"Windows error {number}: {cause.strerror}",
    ) from cause


def culprit(path: str, evidence: str, seen: frozenset[str] = frozenset()) -> OrtbootError | None:
    """Follow a DLL's imports to the one at fault. Windows blames only the DLL it was asked for."""
    try:
        for name in _binary.read(path).needed:
            if name.lower().startswith(("api-ms-", "ext-ms-")) or name.lower() in seen:
                continue
            found = _locate(name, os.path.dirname(path))
            module = _open(found or name)
            if module:
                for symbol in imported_symbols(path, name):
                    if not _kernel32.GetProcAddress(module, os.fsencode(symbol)):
                        summary = f"{_path_of(module)} lacks {symbol}, which {path} needs."
                        return error("library-mismatch", summary, evidence)
            elif found:
                return culprit(found, evidence, seen | {name.lower()}) or error(
                    "library-broken", f"{found}, which {path} needs, cannot be loaded.", evidence
                )
            else:
                summary = f"{path} needs {name}, which was not found."
                return error("library-missing", summary, evidence)
    except _binary.BinaryError as cause:
        return error("library-broken", f"{path} {cause}.", evidence)
    return None


def _locate(name: str, beside: str) -> str:
    system = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")
    folders = [beside, os.path.dirname(sys.executable), *_folders, system]
    paths = [*loaded(), *(os.path.join(folder, name) for folder in folders)]
    matches = (path for path in paths if os.path.basename(path).lower() == name.lower())
    return next(filter(os.path.exists, matches), "")


def _open(path: str) -> int | None:
    flags = SEARCH_DEFAULT_FOLDERS | (SEARCH_OWN_FOLDER if os.path.isabs(path) else 0)
    mode = wintypes.DWORD()
    _kernel32.SetThreadErrorMode(SEM_FAILCRITICALERRORS, ctypes.byref(mode))  # no dialog box
    module: int | None = _kernel32.LoadLibraryExW(path, None, flags)
    number = ctypes.get_last_error()
    _kernel32.SetThreadErrorMode(mode, None)
    ctypes.set_last_error(number)
    return module


def _path_of(module: int | None) -> str:
    buffer = ctypes.create_unicode_buffer(32768)
    _kernel32.GetModuleFileNameW(wintypes.HMODULE(module), buffer, len(buffer))
    return buffer.value
