"""Where to look for libraries, and in which order. The manual has the same list."""

from __future__ import annotations

import os
from typing import Iterator, Mapping, NamedTuple

from ortboot import _binary
from ortboot._data import libraries
from ortboot._system import loader_path, modules
from ortboot._system.host import Host, absolute_path, list_folder, path_entries, version_numbers
from ortboot._system.ort_install import OrtInstall

# The sources of the folders that the user has named for ortboot.
USER_SOURCES = ("search_paths", "ORTBOOT_PATH")


class Folder(NamedTuple):
    """A folder in which to look for libraries.

    Attributes:
        path: Where it is.
        source: How the search came to know of it. This becomes the `source` of a `Library`.
        used_by_torch: Whether an installed torch would load its libraries from here.
        used_by_loader: Whether the operating system's loader looks here.
    """

    path: str
    source: str
    used_by_torch: bool = False
    used_by_loader: bool = False


class Search:
    """The folders to search on one host, for one ONNX Runtime."""

    def __init__(self, host: Host, ort: OrtInstall, search_paths: tuple[str, ...]) -> None:
        self._host = host
        self._ort = ort
        self._search_paths = search_paths

    def folders(self) -> Iterator[Folder]:
        """Yield the folders that exist, the most preferred first.

        Each is looked up only when it is asked for, because most searches end among the wheels.
        """
        seen = set()
        last_resort = []
        for folder in self._possible_folders():
            path = absolute_path(folder.path)
            if (path, folder.used_by_loader) in seen or not os.path.isdir(path):
                continue
            if os.path.isabs(folder.path) and os.path.basename(path) != "stubs":
                seen.add((path, folder.used_by_loader))
                yield folder._replace(path=_normalise(folder.path))
            elif folder.used_by_loader:
                # A relative path or a folder of stubs is a bad choice. But the system's loader
                # would use it, and what the loader can find must never be reported as missing.
                last_resort.append(folder._replace(path=path))
        yield from last_resort

    def torch_folders(self) -> list[str]:
        """Return the paths from which an installed torch would load its libraries."""
        return [_normalise(folder.path) for folder in self._torch()]

    def _possible_folders(self) -> Iterator[Folder]:
        """Yield every folder in the order of the search, whether or not it exists."""
        yield from self._user_folders()
        # torch comes before other wheels, because a process can have only one library of each
        # name, and torch works only with its own.
        yield from self._torch()
        yield from self._wheels()
        yield from self._rpaths()
        yield from self._frozen_bundle()
        yield from self._conda()
        yield from self._cuda_variables()
        yield from self._loader_path()
        yield from self._standard_folders()

    def _user_folders(self) -> Iterator[Folder]:
        """Yield the folders for the argument `search_paths`, and then those for ORTBOOT_PATH."""
        for root in self._search_paths:
            yield from self._named_folder(root, "search_paths")
        for root in path_entries(self._host.env, "ORTBOOT_PATH"):
            yield from self._named_folder(root, "ORTBOOT_PATH")

    def _torch(self) -> Iterator[Folder]:
        """Yield torch's own folder, the NVIDIA wheels beside it, and the folders in its RPATH."""
        site = modules.torch_site(self._host)
        if not site:
            return
        lib = os.path.join(site, "torch", "lib")
        yield Folder(lib, "torch", used_by_torch=True)
        if modules.torch_cuda_major(site):
            for path in self._layout_folders(site, libraries.WHEEL_LAYOUTS):
                yield Folder(path, "wheel", used_by_torch=True)
        for path in _read_rpath(os.path.realpath(os.path.join(lib, "libtorch_cuda.so"))):
            yield Folder(path, "torch", used_by_torch=True)

    def _wheels(self) -> Iterator[Folder]:
        """Yield the folders of NVIDIA's wheels: beside ORT, on sys.path, and those set aside."""
        sites = [self._ort.site, *self._host.python_path]
        if self._host.prefixes:
            sites.append(os.path.join(self._host.prefixes[0], libraries.SIDE_FOLDER))
        for site in dict.fromkeys(sites):
            for path in self._layout_folders(site, libraries.WHEEL_LAYOUTS):
                yield Folder(path, "wheel")

    def _rpaths(self) -> Iterator[Folder]:
        """Yield the folders that the loader tries only for ONNX Runtime or this interpreter."""
        host = self._host
        # The interpreter's RPATH is inherited by everything that it loads.
        interpreter = [os.path.realpath(host.executable)] if host.executable else []
        for path in host.loaded:
            if os.path.basename(path).startswith("libpython"):
                interpreter.append(path)
        paths = list(self._ort.rpath)
        for file in interpreter:
            paths += _read_rpath(file)
        for path in paths:
            for folder in loader_path.with_hwcaps(path, host):
                yield Folder(folder, "rpath", used_by_loader=True)
        if host.system == "windows":
            yield Folder(os.path.dirname(self._ort.provider), "beside ORT", used_by_loader=True)

    def _frozen_bundle(self) -> Iterator[Folder]:
        if self._host.bundle:
            yield Folder(self._host.bundle, "bundle")

    def _conda(self) -> Iterator[Folder]:
        """Yield the folders of this Python's conda environment, and then of the activated one."""
        host = self._host
        own = [path for path in host.prefixes if os.path.isdir(os.path.join(path, "conda-meta"))]
        for prefix in own + path_entries(host.env, "CONDA_PREFIX"):
            for path in self._layout_folders(prefix, libraries.CONDA_LAYOUTS):
                yield Folder(path, "conda")

    def _cuda_variables(self) -> Iterator[Folder]:
        """Yield the folders of the installations that variables such as CUDA_HOME point at."""
        env = self._host.env
        versioned = [name for name in env if name.startswith("CUDA_PATH_V")]
        versioned.sort(key=version_numbers, reverse=True)
        for variable in (*libraries.ROOT_VARIABLES, *versioned):
            for root in path_entries(env, variable):
                yield from self._named_folder(root, variable)

    def _loader_path(self) -> Iterator[Folder]:
        for path, source in loader_path.loader_folders(self._host):
            yield Folder(path, source, used_by_loader=True)

    def _standard_folders(self) -> Iterator[Folder]:
        """Yield the folders in which NVIDIA's installers and system packages put libraries."""
        patterns: tuple[str, ...]
        if self._host.system == "windows":
            base = self._host.env.get("PROGRAMFILES", "C:\\Program Files")
            patterns = libraries.PROGRAM_FILES_ROOTS
        else:
            base, patterns = self._host.root + "/", libraries.LINUX_ROOTS
        for pattern in patterns:
            for root in self._glob(base, pattern):
                for path in self._layout_folders(root, libraries.TOOLKIT_LAYOUTS):
                    yield Folder(path, "system")

    def _named_folder(self, root: str, source: str) -> list[Folder]:
        """Return the places to try for a named folder, which may hold a toolkit or wheels."""
        root = os.path.expanduser(root)  # A Dockerfile or a .env file leaves "~" as it is.
        paths = self._layout_folders(root, libraries.TOOLKIT_LAYOUTS)
        paths += self._layout_folders(root, libraries.WHEEL_LAYOUTS)
        parent, name = os.path.split(os.path.normpath(root))
        if name == "nvidia":
            paths += self._layout_folders(parent, libraries.WHEEL_LAYOUTS)
        return [Folder(path, source) for path in paths]

    def _layout_folders(self, root: str, layouts: Mapping[str, tuple[str, ...]]) -> list[str]:
        """Return the folders below `root` that match this system's patterns in a table."""
        patterns = layouts[self._host.system]
        return [path for pattern in patterns for path in self._glob(root, pattern)]

    def _glob(self, root: str, pattern: str) -> list[str]:
        """Return the paths below `root` for a pattern, whose parts may end in an asterisk.

        The glob module would not do: it gives a meaning to brackets in `root`, and the order must
        put version 12.10 before 12.9.
        """
        if not pattern:
            return [root]
        processor = self._host.processor
        target = libraries.TOOLKIT_TARGETS.get(processor, processor)
        paths = [root]
        for part in pattern.format(processor=processor, target=target).split("/"):
            if part.endswith("*"):
                paths = [match for path in paths for match in _newest_first(path, part.rstrip("*"))]
            else:
                paths = [os.path.join(path, part) for path in paths]
        return paths


def _newest_first(folder: str, prefix: str) -> list[str]:
    """Return the entries of a folder that start with a prefix, the highest version first."""
    names = list_folder(folder, prefix)
    return [os.path.join(folder, name) for name in sorted(names, key=version_numbers, reverse=True)]


def _normalise(path: str) -> str:
    # After a symbolic link, ".." means the parent of the link's target, which normpath ignores.
    return os.path.realpath(path) if ".." in path else os.path.normpath(path)


def _read_rpath(path: str) -> list[str]:
    """Return the folders in a binary's RPATH and RUNPATH, or none if it cannot be read."""
    binary = _binary.read_if_sound(path)
    return loader_path.rpath_folders(path, binary) if binary else []
