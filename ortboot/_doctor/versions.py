"""Asking a loaded library for its version. This runs its code, so it is for the doctor's child."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int
from typing import Callable

from ortboot._data.libraries import stem_of
from ortboot._data.statuses import SUCCESS
from ortboot._gpu.driver import unpack_version

# libraryPropertyType, in the toolkit's library_types.h
MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL = 0, 1, 2


def _packed(function: Callable[..., int]) -> tuple[int, ...] | None:
    version = c_int()
    return unpack_version(version.value) if function(byref(version)) == SUCCESS else None


def _pair(function: Callable[..., int]) -> tuple[int, ...] | None:
    major, minor = c_int(), c_int()
    return (major.value, minor.value) if function(byref(major), byref(minor)) == SUCCESS else None


def _properties(function: Callable[..., int]) -> tuple[int, ...] | None:
    parts = []
    for kind in (MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL):
        part = c_int()
        if function(kind, byref(part)) != SUCCESS:
            return None
        parts.append(part.value)
    return tuple(parts)


# The function that gives each library's version, and how to call it.
VERSION_CALLS = {
    "cudart": ("cudaRuntimeGetVersion", _packed),
    "cublas": ("cublasGetProperty", _properties),
    "cudnn": ("cudnnGetProperty", _properties),
    "cufft": ("cufftGetProperty", _properties),
    "curand": ("curandGetProperty", _properties),
    "nvrtc": ("nvrtcVersion", _pair),
    "nvJitLink": ("nvJitLinkVersion", _pair),
}


def version_of(name: str, path: str) -> str | None:
    if stem_of(name) not in VERSION_CALLS:
        return None
    symbol, ask = VERSION_CALLS[stem_of(name)]
    function = getattr(ctypes.CDLL(path), symbol, None)
    version = None if function is None else ask(function)
    return None if version is None else ".".join(map(str, version))
