"""Where to look for libraries, and in which order."""

from __future__ import annotations

import os
from typing import Iterable, Iterator, Mapping, NamedTuple

from . import _binary, _catalog
from ._host import Host, assigned, list_folder, numbers
from ._runtime import Runtime, search_path

# Where advice installs a wheel that would otherwise overwrite one that torch pins.
SIDE_FOLDER = "ortboot-libs"

# Where an installation keeps its libraries, below its root. A * is tried newest first.
LAYOUTS = {
    "linux": (
        "",
        "lib64",
        "lib",
        "lib/{machine}-linux-gnu",
        "targets/{target}-linux/lib",
        "targets/{machine}-linux/lib",
        "extras/CUPTI/lib64",
    ),
    "windows": ("", "bin", "bin/x64", "bin/*", "bin/*/x64", "lib"),
}
# The same below a folder that wheels were installed into.
WHEEL_LAYOUTS = {
    "linux": ("nvidia/*/lib", "tensorrt_libs", "tensorrt"),
    "windows": ("nvidia/*/bin/{machine}", "nvidia/*/bin", "tensorrt_libs", "tensorrt"),
}
CONDA_LAYOUTS = {
    "linux": ("lib", "targets/{target}-linux/lib", "targets/{machine}-linux/lib"),
    "windows": ("Library/bin", "Library/bin/x64", "bin"),
}
ROOT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDNN_PATH")
LINUX_LOADER_FOLDERS = (
    "/lib/{machine}-linux-gnu",
    "/usr/lib/{machine}-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
)
LINUX_ROOTS = (
    "usr/local/cuda",
    "usr/local/cuda-*",
    "opt/cuda",
    "usr/lib/cuda",
    "usr/lib/{machine}-linux-gnu/libcudnn/*",
    "usr/local",
    "usr/local/tensorrt",
    "usr/local/TensorRT-*",
    "opt/TensorRT-*",
)
PROGRAM_FILES_ROOTS = ("NVIDIA GPU Computing Toolkit/CUDA/v*", "NVIDIA/CUDNN/v*")
# Drivers that are not always on the loader's path: WSL2, Kubernetes, NixOS and Jetson.
DRIVER_FOLDERS = (
    "/usr/lib/wsl/lib",
    "/usr/local/nvidia/lib64",
    "/run/opengl-driver/lib",
    "/usr/lib/aarch64-linux-gnu/nvidia",
    "/usr/lib/aarch64-linux-gnu/tegra",
)


class Folder(NamedTuple):
    path: str
    source: str
    torch: bool = False  # an installed torch would load its libraries from here
    loader: bool = False  # the operating system's loader looks here


def folders(host: Host, runtime: Runtime, search_paths: Iterable[str]) -> Iterator[Folder]:
    """Every folder worth a look, best first. Lazy, since most searches end among the wheels."""
    seen, last_resort = set(), []
    for folder in _proposals(host, runtime, search_paths):
        path = os.path.abspath(folder.path)
        if (path, folder.loader) in seen or not os.path.isdir(path):
            continue
        if os.path.isabs(folder.path) and os.path.basename(path) != "stubs":
            seen.add((path, folder.loader))
            yield folder._replace(path=_tidy(folder.path))
        elif folder.loader:  # not our choice, but the loader would take it, so it is not missing
            last_resort.append(folder._replace(path=path))
    yield from last_resort


def loader_folders(host: Host) -> Iterator[Folder]:
    """Where the operating system looks for a library that is asked for by name."""
    if host.system == "windows":
        system = host.env.get("SYSTEMROOT", "C:\\Windows")
        for path in (os.path.dirname(host.executable), os.path.join(system, "System32")):
            yield Folder(path, "system", loader=True)
        for path in _entries(host, "PATH"):
            yield Folder(path.strip('"'), "PATH", loader=True)
        return
    # The loader read the variable at start-up, and has not seen any change since.
    at_start = dict(row.partition("=")[::2] for row in host.read("/proc/self/environ").split("\0"))
    for env in (at_start, host.env):
        for path in _entries(host._replace(env=env), "LD_LIBRARY_PATH"):
            yield Folder(path, "LD_LIBRARY_PATH", loader=True)
    # Every version of the cache's format ends in a table of plain paths.
    for path in host.read("/etc/ld.so.cache").split("\0"):
        folder, _, name = path.rpartition("/")
        if folder[:1] == "/" and name.startswith(("libcu", "libnv", "libnccl")):
            yield Folder(host.root + folder, "ld.so.cache", loader=True)
    for path in LINUX_LOADER_FOLDERS:
        yield Folder(host.root + path.format(machine=host.machine), "system", loader=True)


def driver_file(host: Host) -> str:
    """The driver library that the process has or would get, or ""."""
    name = _catalog.DRIVER_NAMES.get(host.system, "")
    for path in host.loaded:
        if _catalog.split(os.path.basename(path).lower()).stem in ("cuda", "nvcuda"):
            return path
    places = [folder.path for folder in loader_folders(host)]
    places += [host.root + path for path in DRIVER_FOLDERS]
    paths = (os.path.abspath(os.path.join(place, name)) for place in dict.fromkeys(places))
    return next((path for path in paths if os.path.isfile(path) and not _foreign(path, host)), "")


def torch_site(host: Host) -> str:
    """The folder that holds the torch this Python would import, or ""."""
    sites = (site for site in host.python_path if os.path.isdir(os.path.join(site, "torch", "lib")))
    return next(sites, "")


def torch_cuda(site: str) -> int:
    """The CUDA major of the torch in `site`, or 0 for a CPU build."""
    version = assigned(os.path.join(site, "torch", "version.py"), "cuda") if site else ""
    return next(iter(numbers(version)), 0)


def _proposals(host: Host, runtime: Runtime, search_paths: Iterable[str]) -> Iterator[Folder]:
    def below(root: str, *tables: Mapping[str, tuple[str, ...]]) -> list[str]:
        patterns = [pattern for table in tables for pattern in table[host.system]]
        return [path for pattern in patterns for path in _expand(root, pattern, host)]

    def given(root: str, source: str) -> Iterator[Folder]:
        paths = below(root, LAYOUTS, WHEEL_LAYOUTS)
        if os.path.basename(os.path.normpath(root)) == "nvidia":
            paths += below(os.path.dirname(os.path.normpath(root)), WHEEL_LAYOUTS)
        return (Folder(path, source) for path in paths)

    for root in search_paths:
        yield from given(root, "search_paths")
    for root in _entries(host, "ORTBOOT_PATH"):
        yield from given(root, "ORTBOOT_PATH")

    # Two copies of one name cannot both be in use, and torch will accept only its own.
    site = torch_site(host)
    if site:
        own = os.path.join(site, "torch", "lib")
        yield Folder(own, "torch", torch=True)
        if torch_cuda(site):
            yield from (Folder(path, "wheel", torch=True) for path in below(site, WHEEL_LAYOUTS))
        linked = _search_path_of(os.path.realpath(os.path.join(own, "libtorch_cuda.so")))
        yield from (Folder(path, "torch", torch=True) for path in linked)

    side = [os.path.join(prefix, SIDE_FOLDER) for prefix in host.prefixes[:1]]
    for site in dict.fromkeys([os.path.dirname(runtime.folder), *host.python_path, *side]):
        yield from (Folder(path, "wheel") for path in below(site, WHEEL_LAYOUTS))

    python = [path for path in host.loaded if os.path.basename(path).startswith("libpython")]
    inherited = [os.path.realpath(host.executable), *python] if host.executable else python
    for path in (*runtime.search_path, *(p for file in inherited for p in _search_path_of(file))):
        yield Folder(path, "rpath", loader=True)
    if host.system == "windows":
        yield Folder(os.path.dirname(runtime.provider), "beside ORT", loader=True)
    if host.bundle:
        yield Folder(host.bundle, "bundle")

    conda = [
        prefix for prefix in host.prefixes if os.path.isdir(os.path.join(prefix, "conda-meta"))
    ]
    for prefix in (*conda, *_entries(host, "CONDA_PREFIX")):
        yield from (Folder(path, "conda") for path in below(prefix, CONDA_LAYOUTS))

    versioned = sorted((name for name in host.env if name.startswith("CUDA_PATH_V")), key=numbers)
    for variable in (*ROOT_VARIABLES, *reversed(versioned)):
        for root in _entries(host, variable):
            yield from given(root, variable)

    yield from loader_folders(host)

    if host.system == "windows":
        base = host.env.get("PROGRAMFILES", "C:\\Program Files")
        roots = [root for pattern in PROGRAM_FILES_ROOTS for root in _expand(base, pattern, host)]
    else:
        roots = [
            root for pattern in LINUX_ROOTS for root in _expand(host.root + "/", pattern, host)
        ]
    for root in roots:
        yield from (Folder(path, "system") for path in below(root, LAYOUTS))


def _expand(root: str, pattern: str, host: Host) -> list[str]:
    """Like glob, but brackets in `root` mean nothing, and version 12.10 comes before 12.9."""
    target = "sbsa" if host.machine == "aarch64" else host.machine
    paths = [root]
    for part in filter(None, pattern.format(machine=host.machine, target=target).split("/")):
        if part.endswith("*"):
            paths = [
                os.path.join(path, name)
                for path in paths
                for name in sorted(list_folder(path), key=numbers, reverse=True)
                if name.startswith(part[:-1])
            ]
        else:
            paths = [os.path.join(path, part) for path in paths]
    return paths


def _entries(host: Host, variable: str) -> list[str]:
    value = host.env.get(variable, "")
    return value.split(os.pathsep) if value else []


def _tidy(path: str) -> str:
    # After a link, ".." leads to the parent of its target.
    return os.path.realpath(path) if ".." in path else os.path.normpath(path)


def _search_path_of(path: str) -> list[str]:
    try:
        return search_path(path, _binary.read(path))
    except _binary.BinaryError:
        return []


def _foreign(path: str, host: Host) -> bool:
    """Whether the loader would pass over a file, as it does the 32-bit driver."""
    try:
        return _binary.read(path).machine != host.machine
    except _binary.BinaryError as cause:
        return "another processor" in str(cause)
