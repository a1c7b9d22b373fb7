from __future__ import annotations

import ctypes
import os
import sys
from ctypes import wintypes

from ortboot import _binary
from ortboot._binary import pe
from ortboot._errors import Failure, Problem
from ortboot._system import limits
from ortboot._system.host import current_host

assert sys.platform == "win32"

# https://learn.microsoft.com/en-us/windows/win32/api/libloaderapi/nf-libloaderapi-loadlibraryexw
LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS = 0x100, 0x1000
SEM_FAILCRITICALERRORS = 1
# https://learn.microsoft.com/en-us/windows/win32/debug/system-error-codes--0-499-
ERROR_MOD_NOT_FOUND, ERROR_PROC_NOT_FOUND = 126, 127
ERROR_NOT_ENOUGH_MEMORY, ERROR_COMMITMENT_LIMIT = 8, 1455  # "the paging file is too small"
CODES = {ERROR_MOD_NOT_FOUND: "library-missing", ERROR_PROC_NOT_FOUND: "library-mismatch"}
API_SETS = ("api-ms-", "ext-ms-")  # names that Windows resolves itself, with no file

THIS_PROCESS = wintypes.HANDLE(-1)
MOST_MODULES, LONGEST_PATH = 8192, 32768


class Loader:
    def __init__(self) -> None:
        self._kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)  # for our own argtypes
        self._kernel32.LoadLibraryExW.restype = wintypes.HMODULE
        self._kernel32.GetProcAddress.restype = ctypes.c_void_p
        self._kernel32.GetProcAddress.argtypes = [wintypes.HMODULE, ctypes.c_char_p]
        self._added_folders: list[str] = []

    def loaded(self) -> tuple[str, ...]:
        modules, size = (wintypes.HMODULE * MOST_MODULES)(), wintypes.DWORD()
        self._kernel32.K32EnumProcessModules(
            THIS_PROCESS, modules, ctypes.sizeof(modules), ctypes.byref(size)
        )
        count = size.value // ctypes.sizeof(wintypes.HMODULE)
        return tuple(self._path_of(module) for module in modules[:count])

    def replaced(self) -> tuple[str, ...]:
        # A DLL in use can be moved away but not overwritten, and keeps its first name.
        return tuple(path for path in self.loaded() if not os.path.exists(path))

    def load(self, path: str) -> None:
        # The folder serves those who search as Python does. ORT and cuDNN search the old way, and
        # find a library only because one of that name is already in the process.
        folder = os.path.dirname(path)
        if folder and folder not in self._added_folders:
            os.add_dll_directory(folder)
            self._added_folders.append(folder)
        if self._open(path):
            return
        number = ctypes.get_last_error()
        error = ctypes.WinError(number)
        code = CODES.get(number, "library-broken")
        if number in (ERROR_NOT_ENOUGH_MEMORY, ERROR_COMMITMENT_LIMIT):
            problem = limits.out_of_memory()
        else:
            problem = self.culprit(path) or Problem(code, f"{path} cannot be loaded.")
        evidence = f"Windows error {number}: {error.strerror}"
        raise Failure(problem.with_evidence(evidence)._replace(loader_error=error))

    def culprit(self, path: str, seen: frozenset[str] = frozenset()) -> Problem | None:
        """Follow a DLL's imports to the one at fault. Windows blames only the one asked for."""
        try:
            for name in _binary.read(path).needed:
                if name.lower().startswith(API_SETS) or name.lower() in seen:
                    continue
                problem = self._import_problem(path, name, seen | {name.lower()})
                if problem:
                    return problem
        except _binary.BinaryError as cause:
            return Problem("library-broken", f"{path} {cause}.")
        return None

    def _import_problem(self, path: str, name: str, seen: frozenset[str]) -> Problem | None:
        found = self._locate(name, beside=os.path.dirname(path))
        module = self._open(found or name)
        if not module and not found:
            return Problem("library-missing", f"{path} needs {name}, which was not found.")
        if not module:
            summary = f"{found}, which {path} needs, cannot be loaded."
            return self.culprit(found, seen) or Problem("library-broken", summary)
        for symbol in pe.imported_symbols(path, name):
            if not self._kernel32.GetProcAddress(module, os.fsencode(symbol)):
                summary = f"{self._path_of(module)} lacks {symbol}, which {path} needs."
                return Problem("library-mismatch", summary)
        return None

    def _locate(self, name: str, beside: str) -> str:
        host = current_host(self.loaded())
        folders = [beside, os.path.dirname(host.executable), *self._added_folders, host.system32]
        for path in (*host.loaded, *(os.path.join(folder, name) for folder in folders)):
            if os.path.basename(path).lower() == name.lower() and os.path.exists(path):
                return path
        return ""

    def _open(self, path: str) -> int | None:
        flags = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS
        if os.path.isabs(path):
            flags |= LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR
        mode = wintypes.DWORD()
        self._kernel32.SetThreadErrorMode(SEM_FAILCRITICALERRORS, ctypes.byref(mode))  # no dialog
        module: int | None = self._kernel32.LoadLibraryExW(path, None, flags)
        number = ctypes.get_last_error()
        self._kernel32.SetThreadErrorMode(mode, None)
        ctypes.set_last_error(number)
        return module

    def _path_of(self, module: int | None) -> str:
        buffer = ctypes.create_unicode_buffer(LONGEST_PATH)
        self._kernel32.GetModuleFileNameW(wintypes.HMODULE(module), buffer, len(buffer))
        return buffer.value
