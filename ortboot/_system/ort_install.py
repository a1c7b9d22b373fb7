"""The installed ONNX Runtime, as its files describe it. Nothing here imports it."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from ortboot import _binary
from ortboot._data.libraries import family_of, major_of
from ortboot._data.releases import (
    CUDA_PLUGIN,
    FIRST_FOR_NUMPY_2,
    FIRST_FOR_THE_CUDA_PLUGIN,
    PROVIDER_FILES,
    RTX_PLUGIN,
)
from ortboot._system import loader_path, modules
from ortboot._system.host import Host, absolute_path, list_folder, read_text, version_numbers

VERSIONED_LIBRARY = "libonnxruntime.so."
BUILD_INFO = "build_and_package_info.py"


class OrtInstall(NamedTuple):
    folder: str = ""  # "" if there is no onnxruntime to import
    version: str = ""
    files: tuple[str, ...] = ()  # the names in `capi`
    extension: str = ""  # the path of the extension module
    damage: str = ""  # why the provider or the extension module cannot be read
    unreadable_file: str = ""  # the one of those two that this user may not read

    cuda: int = 0  # the CUDA major it was built for; 0 if there is no CUDA provider to read
    provider: str = ""  # the file that holds the GPU code
    stamp: tuple[int, ...] = ()  # of that file, so as to notice when it is reinstalled
    linked: tuple[str, ...] = ()  # NVIDIA libraries without which the provider cannot load
    tensorrt: tuple[str, ...] = ()  # the same for the TensorRT provider
    linked_by_extension: tuple[str, ...] = ()  # those that the extension module itself links
    opened_on_import: tuple[str, ...] = ()  # those that ORT 1.11 to 1.15 open globally on import
    rpath: tuple[str, ...] = ()

    numpy: str = ""  # NumPy's version, looked up only for a release that predates NumPy 2
    numpy_on_disk: str = ""  # differs from that if NumPy has been replaced since its import

    cuda_plugin: str = ""  # its file, if it is installed beside a build without CUDA
    rtx_cudart: str = ""  # the name of the CUDA runtime that the TensorRT RTX plugin links
    rtx_bundled_cudart: str = ""  # the path of its own copy, which the loader does not find

    @property
    def capi(self) -> str:
        return os.path.join(self.folder, "capi")

    @property
    def predates_numpy_2(self) -> bool:
        return predates_numpy_2(self.version)

    @property
    def uses_plugin(self) -> bool:
        return bool(self.provider) and self.provider == self.cuda_plugin

    def __str__(self) -> str:
        kind = " plugin" if self.uses_plugin else ""
        build = f" (CUDA {self.cuda}{kind})" if self.cuda else ""
        return f"ONNX Runtime {self.version}".rstrip() + build


class _Unusable(Exception):
    def __init__(self, path: str) -> None:
        self.path = path


def release_of(version: str) -> tuple[int, ...]:
    """The major and the minor, or () for a version that is unknown."""
    return version_numbers(version)[:2]


def predates_numpy_2(version: str) -> bool:
    return bool(release_of(version)) and release_of(version) < FIRST_FOR_NUMPY_2


def installed_release() -> tuple[int, ...]:
    version = modules.imported_version("onnxruntime")
    folder = "" if version else modules.locate("onnxruntime")
    if folder:
        version = _version(folder, list_folder(os.path.join(folder, "capi")))
    return release_of(version)


def installed(host: Host) -> OrtInstall:
    """The one that this process would import."""
    folder = modules.locate("onnxruntime")
    if not folder:
        return OrtInstall()
    ort = read(host, absolute_path(folder))
    if ort.predates_numpy_2:
        on_disk = modules.version_on_disk("numpy")
        ort = ort._replace(numpy=modules.current_version("numpy"), numpy_on_disk=on_disk)
    return ort


def read(host: Host, folder: str) -> OrtInstall:
    capi = os.path.join(folder, "capi")
    files = list_folder(capi)
    ort = OrtInstall(folder, _version(folder, files), files, _extension(capi, files))
    if host.system not in PROVIDER_FILES:
        return ort
    try:
        ort = _with_rtx_plugin(_with_providers(ort, PROVIDER_FILES[host.system]), host)
        return ort if ort.provider else _with_cuda_plugin(ort, host)
    except _Unusable as unusable:
        if isinstance(unusable.__cause__, _binary.Forbidden):
            return ort._replace(unreadable_file=unusable.path)
        return ort._replace(damage=f"{unusable.path} {unusable.__cause__}.")


def file_stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ()
    return status.st_ino, status.st_mtime_ns


def module_name(file: str) -> str:
    return file.partition(".")[0]


def _version(folder: str, files: tuple[str, ...]) -> str:
    version = modules.assigned_string(os.path.join(folder, "__init__.py"), "__version__")
    if version:
        return version
    # Freezers leave out the sources, but the C API's library carries the version in its name.
    names = [name for name in files if name.startswith(VERSIONED_LIBRARY)]
    return max(names, key=len)[len(VERSIONED_LIBRARY) :] if names else ""


def _extension(capi: str, files: tuple[str, ...]) -> str:
    names = [
        name
        for name in files
        if module_name(name) == "onnxruntime_pybind11_state" and name.endswith((".so", ".pyd"))
    ]
    # Where two wheels left one each, Python takes the name that carries its own tag.
    tag = f"-{sys.version_info.major}{sys.version_info.minor}"
    preferred = [name for name in names if tag in name] or names
    return os.path.join(capi, preferred[0]) if preferred else ""


def _with_providers(ort: OrtInstall, file_pattern: str) -> OrtInstall:
    provider = os.path.join(ort.capi, file_pattern.format("cuda"))
    linked, provider_rpath = _links(provider)
    linked_by_extension, extension_rpath = _links(ort.extension)
    if not os.path.exists(provider):
        provider = (
            ort.extension if linked_by_extension else ""
        )  # 1.6 and 1.7 have CUDA in the extension
    try:
        tensorrt_provider = os.path.join(ort.capi, file_pattern.format("tensorrt"))
        tensorrt, tensorrt_rpath = _links(tensorrt_provider)
    except _Unusable:
        tensorrt, tensorrt_rpath = (), ()  # only a reason to refuse those who ask for TensorRT

    opened_on_import = _opened_by_name(ort)
    every = dict.fromkeys(linked + linked_by_extension + opened_on_import)
    linked = tuple(name for name in every if family_of(name) != "tensorrt")
    tensorrt += tuple(name for name in every if family_of(name) == "tensorrt")
    return ort._replace(
        cuda=_cuda_major(ort, linked) if provider else 0,
        provider=provider,
        stamp=file_stamp(provider),
        linked=linked,
        tensorrt=tensorrt,
        linked_by_extension=linked_by_extension,
        opened_on_import=opened_on_import,
        rpath=provider_rpath + extension_rpath + tensorrt_rpath,
    )


def _with_cuda_plugin(ort: OrtInstall, host: Host) -> OrtInstall:
    name, module = PROVIDER_FILES[host.system].format("cuda"), modules.locate(CUDA_PLUGIN)
    # The program may have registered a copy from anywhere.
    paths = [path for path in host.loaded if os.path.basename(path) == name]
    paths = [path for path in paths if os.path.dirname(path) != os.path.realpath(ort.capi)]
    path = os.path.join(absolute_path(module), name) if module else next(iter(paths), "")
    is_too_old = bool(ort.version) and version_numbers(ort.version) < FIRST_FOR_THE_CUDA_PLUGIN
    if is_too_old or not os.path.lexists(path):
        return ort._replace(cuda_plugin=path)
    linked, rpath = _links(path)
    return ort._replace(
        cuda=_cuda_major(ort, linked),
        provider=path,
        stamp=file_stamp(path),
        linked=linked,
        rpath=rpath,
        cuda_plugin=path,
    )


def _with_rtx_plugin(ort: OrtInstall, host: Host) -> OrtInstall:
    folder = modules.locate(RTX_PLUGIN)
    if not folder:
        return ort
    folder, file = absolute_path(folder), PROVIDER_FILES[host.system].format("nv_tensorrt_rtx")
    try:
        linked, _ = _links(os.path.join(folder, file))
    except _Unusable:
        return ort  # its registration will say so, and CUDA does not depend on it
    name = next((name for name in linked if family_of(name) == "cudart"), "")
    copies = [copy for copy in list_folder(folder) if name and copy.startswith(name)]
    own = os.path.join(folder, copies[0]) if copies else ""
    return ort._replace(rtx_cudart=name, rtx_bundled_cudart=own)


def _links(path: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The NVIDIA libraries that one of ORT's files links, and where it has the loader look."""
    if not os.path.lexists(path):
        return (), ()
    try:
        binary = _binary.read(path)
    except _binary.BinaryError as cause:
        raise _Unusable(path) from cause
    names = tuple(name for name in binary.needed + binary.delayed if family_of(name))
    return names, tuple(loader_path.rpath_folders(path, binary))


def _opened_by_name(ort: OrtInstall) -> tuple[str, ...]:
    names = []
    for line in read_text(os.path.join(ort.capi, "_ld_preload.py")).splitlines():
        code, _, _comment = line.partition("#")
        if "CDLL(" in code:
            names.append(modules.first_string(code))
    return tuple(name for name in dict.fromkeys(names) if family_of(name))


def _cuda_major(ort: OrtInstall, linked: tuple[str, ...]) -> int:
    for name in linked:
        if family_of(name) in ("cudart", "cublas"):
            return major_of(name)
    declared = version_numbers(
        modules.assigned_string(os.path.join(ort.capi, BUILD_INFO), "cuda_version")
    )
    return declared[0] if declared else 0
