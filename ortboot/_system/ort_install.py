"""Describing the installed ONNX Runtime from its files, without importing it."""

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

C_LIBRARY_PREFIX = "libonnxruntime.so."
BUILD_INFO = "build_and_package_info.py"


class OrtInstall(NamedTuple):
    """What the files of an ONNX Runtime say about it. A field is empty or 0 if they do not say.

    Attributes:
        folder: The folder of the package, or "" if there is no `onnxruntime` to import.
        version: Its version, such as "1.23.2".
        files: The names of the files in its `capi` folder.
        extension: The path of its extension module.
        damage: A sentence that says why the provider or the extension module cannot be parsed.
        unreadable_file: The path of either of those two, if this user may not read it.
        cuda: The CUDA major that it was built for.
        provider: The path of the file that holds its CUDA code.
        stamp: The `file_stamp` of the provider, by which a reinstallation can be noticed.
        linked: The names of the NVIDIA libraries without which the provider cannot load.
        tensorrt: The names of those without which the TensorRT provider cannot load.
        linked_by_extension: The names of those that the extension module itself links.
        opened_on_import: The names of those that releases 1.11 to 1.15 open globally on import.
        rpath: The folders in the RPATH and RUNPATH of its binaries.
        numpy: NumPy's version. It is looked up only for a release that predates NumPy 2.
        numpy_on_disk: The version of NumPy's files, which may have been replaced since its import.
        cuda_plugin: The path of the CUDA plugin, if that is installed beside a build without CUDA.
        rtx_cudart: The name of the CUDA runtime that the TensorRT RTX plugin links.
        rtx_bundled_cudart: The path of that plugin's own copy, which the loader does not find.
    """

    folder: str = ""
    version: str = ""
    files: tuple[str, ...] = ()
    extension: str = ""
    damage: str = ""
    unreadable_file: str = ""

    cuda: int = 0
    provider: str = ""
    stamp: tuple[int, ...] = ()
    linked: tuple[str, ...] = ()
    tensorrt: tuple[str, ...] = ()
    linked_by_extension: tuple[str, ...] = ()
    opened_on_import: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()

    numpy: str = ""
    numpy_on_disk: str = ""

    cuda_plugin: str = ""
    rtx_cudart: str = ""
    rtx_bundled_cudart: str = ""

    @property
    def site(self) -> str:
        """The folder that holds the package, which is usually site-packages."""
        return os.path.dirname(self.folder)

    @property
    def capi(self) -> str:
        """The folder that holds the package's binaries."""
        return os.path.join(self.folder, "capi")

    @property
    def predates_numpy_2(self) -> bool:
        return predates_numpy_2(self.version)

    @property
    def uses_plugin(self) -> bool:
        """Whether its CUDA code comes from the separately installed plugin."""
        return bool(self.provider) and self.provider == self.cuda_plugin

    def __str__(self) -> str:
        kind = " plugin" if self.uses_plugin else ""
        build = f" (CUDA {self.cuda}{kind})" if self.cuda else ""
        return f"ONNX Runtime {self.version}".rstrip() + build


class _UnusableFile(Exception):
    """One of ONNX Runtime's binaries cannot be read. The cause is the BinaryError that says why."""

    def __init__(self, path: str) -> None:
        self.path = path


def release_of(version: str) -> tuple[int, ...]:
    """Return the major and minor of a version, or () if the version is unknown."""
    return version_numbers(version)[:2]


def predates_numpy_2(version: str) -> bool:
    """Return whether a version of ONNX Runtime is known to be from before NumPy 2."""
    return bool(release_of(version)) and release_of(version) < FIRST_FOR_NUMPY_2


def installed_release() -> tuple[int, ...]:
    """Return the major and minor of the ONNX Runtime that this process uses, or () if unknown.

    This is much quicker than `installed`, as it reads no binaries.
    """
    version = modules.imported_version("onnxruntime")
    folder = "" if version else modules.locate("onnxruntime")
    if folder:
        version = _read_version(folder, list_folder(os.path.join(folder, "capi")))
    return release_of(version)


def installed(host: Host) -> OrtInstall:
    """Describe the ONNX Runtime that this process would import."""
    folder = modules.locate("onnxruntime")
    if not folder:
        return OrtInstall()
    ort = read(host, absolute_path(folder))
    if ort.predates_numpy_2:
        on_disk = modules.version_on_disk("numpy")
        ort = ort._replace(numpy=modules.current_version("numpy"), numpy_on_disk=on_disk)
    return ort


def read(host: Host, folder: str) -> OrtInstall:
    """Describe the ONNX Runtime whose package is in a given folder."""
    capi = os.path.join(folder, "capi")
    files = list_folder(capi)
    ort = OrtInstall(folder, _read_version(folder, files), files, _find_extension(capi, files))
    if host.system not in PROVIDER_FILES:
        return ort
    try:
        ort = _with_providers(ort, PROVIDER_FILES[host.system])
        ort = _with_rtx_plugin(ort, host)
        return ort if ort.provider else _with_cuda_plugin(ort, host)
    except _UnusableFile as unusable:
        if isinstance(unusable.__cause__, _binary.Forbidden):
            return ort._replace(unreadable_file=unusable.path)
        return ort._replace(damage=f"{unusable.path} {unusable.__cause__}.")


def file_stamp(path: str) -> tuple[int, ...]:
    """Return a value that changes when a file is replaced, or () if the file is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns


def module_name(file: str) -> str:
    """Return the name under which a file, such as "name.cpython-312.so", would be imported."""
    return file.partition(".")[0]


def _read_version(folder: str, files: tuple[str, ...]) -> str:
    """Return the version of the package in a folder, given the names in its `capi`, or ""."""
    version = modules.assigned_string(os.path.join(folder, "__init__.py"), "__version__")
    if version:
        return version
    # A frozen app has no source files, but the C API's library carries the version in its name.
    names = [name for name in files if name.startswith(C_LIBRARY_PREFIX)]
    return max(names, key=len)[len(C_LIBRARY_PREFIX) :] if names else ""


def _find_extension(capi: str, files: tuple[str, ...]) -> str:
    """Return the path of the extension module that Python would import, or ""."""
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
    """Fill in what the CUDA provider, the TensorRT provider and the extension module link."""
    provider = os.path.join(ort.capi, file_pattern.format("cuda"))
    linked, provider_rpath = _read_links(provider)
    linked_by_extension, extension_rpath = _read_links(ort.extension)
    if not os.path.exists(provider):
        # ONNX Runtime 1.6 and 1.7 have their CUDA code in the extension module.
        provider = ort.extension if linked_by_extension else ""
    try:
        tensorrt_provider = os.path.join(ort.capi, file_pattern.format("tensorrt"))
        tensorrt, tensorrt_rpath = _read_links(tensorrt_provider)
    except _UnusableFile:
        # This matters only to callers who ask for TensorRT, and they will be told.
        tensorrt, tensorrt_rpath = (), ()

    opened_on_import = _libraries_opened_on_import(ort)
    all_names = dict.fromkeys(linked + linked_by_extension + opened_on_import)
    linked = tuple(name for name in all_names if family_of(name) != "tensorrt")
    tensorrt += tuple(name for name in all_names if family_of(name) == "tensorrt")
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
    """Fill in the CUDA plugin, and make it the provider if this release can use it."""
    path = _find_cuda_plugin(ort, host)
    is_too_old = bool(ort.version) and version_numbers(ort.version) < FIRST_FOR_THE_CUDA_PLUGIN
    if is_too_old or not os.path.lexists(path):
        return ort._replace(cuda_plugin=path)
    linked, rpath = _read_links(path)
    return ort._replace(
        cuda=_cuda_major(ort, linked),
        provider=path,
        stamp=file_stamp(path),
        linked=linked,
        rpath=rpath,
        cuda_plugin=path,
    )


def _find_cuda_plugin(ort: OrtInstall, host: Host) -> str:
    """Return the path at which the CUDA plugin's library should be, or "" if there is no plugin."""
    name = PROVIDER_FILES[host.system].format("cuda")
    package_folder = modules.locate(CUDA_PLUGIN)
    if package_folder:
        return os.path.join(absolute_path(package_folder), name)
    # The program may have registered a copy from somewhere else.
    for path in host.loaded:
        if os.path.basename(path) == name and os.path.dirname(path) != os.path.realpath(ort.capi):
            return path
    return ""


def _with_rtx_plugin(ort: OrtInstall, host: Host) -> OrtInstall:
    """Fill in the CUDA runtime of the TensorRT RTX plugin, if that is installed."""
    folder = modules.locate(RTX_PLUGIN)
    if not folder:
        return ort
    folder = absolute_path(folder)
    file = PROVIDER_FILES[host.system].format("nv_tensorrt_rtx")
    try:
        linked, _ = _read_links(os.path.join(folder, file))
    except _UnusableFile:
        return ort  # Registering the plugin will report this, and CUDA does not depend on it.
    name = next((name for name in linked if family_of(name) == "cudart"), "")
    copies = list_folder(folder, name) if name else ()
    bundled = os.path.join(folder, copies[0]) if copies else ""
    return ort._replace(rtx_cudart=name, rtx_bundled_cudart=bundled)


def _read_links(path: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the NVIDIA libraries that a binary links, and the folders in its RPATH.

    Both are empty if there is no such file. Raise _UnusableFile if it cannot be read.
    """
    if not os.path.lexists(path):
        return (), ()
    try:
        binary = _binary.read(path)
    except _binary.BinaryError as cause:
        raise _UnusableFile(path) from cause
    names = tuple(name for name in binary.needed + binary.delayed if family_of(name))
    return names, tuple(loader_path.rpath_folders(path, binary))


def _libraries_opened_on_import(ort: OrtInstall) -> tuple[str, ...]:
    """Return the NVIDIA libraries that the package's _ld_preload.py opens with ctypes."""
    names = []
    for line in read_text(os.path.join(ort.capi, "_ld_preload.py")).splitlines():
        code, _, _comment = line.partition("#")
        if "CDLL(" in code:
            names.append(modules.first_string(code))
    return tuple(name for name in dict.fromkeys(names) if family_of(name))


def _cuda_major(ort: OrtInstall, linked: tuple[str, ...]) -> int:
    """Return the CUDA major that the linked libraries show, or else the declared one, or 0."""
    for name in linked:
        if family_of(name) in ("cudart", "cublas"):
            return major_of(name)
    build_info = os.path.join(ort.capi, BUILD_INFO)
    declared = version_numbers(modules.assigned_string(build_info, "cuda_version"))
    return declared[0] if declared else 0
