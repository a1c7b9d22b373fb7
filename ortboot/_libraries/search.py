"""Where to look for libraries, and in which order. docs/search.md has the same list."""

from __future__ import annotations

import os
from typing import Iterator, Mapping, NamedTuple

from ortboot import _binary
from ortboot._data import libraries
from ortboot._system import limits, loader_path, modules
from ortboot._system.host import Host, absolute_path, list_folder, path_entries, version_numbers
from ortboot._system.ort_install import OrtInstall

GIVEN_SOURCES = ("search_paths", "ORTBOOT_PATH")


class Folder(NamedTuple):
    path: str
    source: str
    torch: bool = False  # an installed torch would load its libraries from here
    loader: bool = False  # the operating system's loader looks here


class Search:
    def __init__(self, host: Host, ort: OrtInstall, search_paths: tuple[str, ...]) -> None:
        self._host, self._ort, self._search_paths = host, ort, search_paths

    def folders(self) -> Iterator[Folder]:
        """Every folder worth a look, best first. Lazy, as most searches end among the wheels."""
        seen, last_resort = set(), []
        for folder in self._proposals():
            path = absolute_path(folder.path)
            if (path, folder.loader) in seen or not os.path.isdir(path):
                continue
            if os.path.isabs(folder.path) and os.path.basename(path) != "stubs":
                seen.add((path, folder.loader))
                yield folder._replace(path=_tidy(folder.path))
            elif folder.loader:  # not our choice, but the loader would take it, so not missing
                last_resort.append(folder._replace(path=path))
        yield from last_resort

    def torch_folders(self) -> list[str]:
        return [_tidy(folder.path) for folder in self._torch()]

    def closed_folders(self) -> list[Folder]:
        """Those that keep this user out of a place where the search would look."""
        closed: dict[str, Folder] = {}
        for folder in self._proposals():
            path = limits.closed_folder(absolute_path(folder.path))
            if path:
                closed.setdefault(path, folder._replace(path=path))
        return list(closed.values())

    def _proposals(self) -> Iterator[Folder]:
        yield from self._given_paths()
        # Before other wheels: a process has one copy of each name, and torch takes only its own.
        yield from self._torch()
        yield from self._wheels()
        yield from self._rpaths()
        yield from self._frozen_bundle()
        yield from self._conda()
        yield from self._cuda_variables()
        yield from self._loader_path()
        yield from self._standard_folders()

    def _given_paths(self) -> Iterator[Folder]:
        for root in self._search_paths:
            yield from self._any_layout(root, "search_paths")
        for root in path_entries(self._host.env, "ORTBOOT_PATH"):
            yield from self._any_layout(root, "ORTBOOT_PATH")

    def _torch(self) -> Iterator[Folder]:
        site = modules.torch_site(self._host)
        if not site:
            return
        lib = os.path.join(site, "torch", "lib")
        yield Folder(lib, "torch", torch=True)
        if modules.torch_cuda_major(site):
            for path in self._below(site, libraries.WHEEL_LAYOUTS):
                yield Folder(path, "wheel", torch=True)
        for path in _rpath_of(os.path.realpath(os.path.join(lib, "libtorch_cuda.so"))):
            yield Folder(path, "torch", torch=True)

    def _wheels(self) -> Iterator[Folder]:
        sites = [os.path.dirname(self._ort.folder), *self._host.python_path]
        if self._host.prefixes:
            sites.append(os.path.join(self._host.prefixes[0], libraries.SIDE_FOLDER))
        for site in dict.fromkeys(sites):
            for path in self._below(site, libraries.WHEEL_LAYOUTS):
                yield Folder(path, "wheel")

    def _rpaths(self) -> Iterator[Folder]:
        host = self._host
        # The interpreter's RPATH is inherited by everything that it loads.
        python = [path for path in host.loaded if os.path.basename(path).startswith("libpython")]
        if host.executable:
            python.insert(0, os.path.realpath(host.executable))
        paths = list(self._ort.rpath)
        for file in python:
            paths += _rpath_of(file)
        for path in paths:
            for folder in loader_path.with_hwcaps(path, host):
                yield Folder(folder, "rpath", loader=True)
        if host.system == "windows":
            yield Folder(os.path.dirname(self._ort.provider), "beside ORT", loader=True)

    def _frozen_bundle(self) -> Iterator[Folder]:
        if self._host.bundle:
            yield Folder(self._host.bundle, "bundle")

    def _conda(self) -> Iterator[Folder]:
        host = self._host
        own = [path for path in host.prefixes if os.path.isdir(os.path.join(path, "conda-meta"))]
        for prefix in own + path_entries(host.env, "CONDA_PREFIX"):
            for path in self._below(prefix, libraries.CONDA_LAYOUTS):
                yield Folder(path, "conda")

    def _cuda_variables(self) -> Iterator[Folder]:
        env = self._host.env
        versioned = [name for name in env if name.startswith("CUDA_PATH_V")]
        for variable in (
            *libraries.ROOT_VARIABLES,
            *sorted(versioned, key=version_numbers, reverse=True),
        ):
            for root in path_entries(env, variable):
                yield from self._any_layout(root, variable)

    def _loader_path(self) -> Iterator[Folder]:
        for path, source in loader_path.loader_folders(self._host):
            yield Folder(path, source, loader=True)

    def _standard_folders(self) -> Iterator[Folder]:
        patterns: tuple[str, ...]
        if self._host.system == "windows":
            base = self._host.env.get("PROGRAMFILES", "C:\\Program Files")
            patterns = libraries.PROGRAM_FILES_ROOTS
        else:
            base, patterns = self._host.root + "/", libraries.LINUX_ROOTS
        for pattern in patterns:
            for root in self._expand(base, pattern):
                for path in self._below(root, libraries.LAYOUTS):
                    yield Folder(path, "system")

    def _any_layout(self, root: str, source: str) -> list[Folder]:
        """For a folder that someone has named, which may be an installation or hold wheels."""
        root = os.path.expanduser(root)  # only a shell would have done it
        paths = self._below(root, libraries.LAYOUTS) + self._below(root, libraries.WHEEL_LAYOUTS)
        parent, name = os.path.split(os.path.normpath(root))
        if name == "nvidia":
            paths += self._below(parent, libraries.WHEEL_LAYOUTS)
        return [Folder(path, source) for path in paths]

    def _below(self, root: str, layouts: Mapping[str, tuple[str, ...]]) -> list[str]:
        patterns = layouts[self._host.system]
        return [path for pattern in patterns for path in self._expand(root, pattern)]

    def _expand(self, root: str, pattern: str) -> list[str]:
        """Like glob, but brackets in `root` mean nothing, and version 12.10 comes before 12.9."""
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
    names = [name for name in list_folder(folder) if name.startswith(prefix)]
    if not names:  # as a shell leaves it, so that a folder which cannot be listed is noticed
        return [os.path.join(folder, f"{prefix}*")]
    return [os.path.join(folder, name) for name in sorted(names, key=version_numbers, reverse=True)]


def _tidy(path: str) -> str:
    # After a link, ".." leads to the parent of its target.
    return os.path.realpath(path) if ".." in path else os.path.normpath(path)


def _rpath_of(path: str) -> list[str]:
    try:
        return loader_path.rpath_folders(path, _binary.read(path))
    except _binary.BinaryError:
        return []
