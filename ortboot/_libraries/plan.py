"""What a caller asks for, and the answer: the files to load and what stands in the way."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Iterable, NamedTuple

from ortboot._errors import Problem, bad_option
from ortboot._system.host import absolute_path

if TYPE_CHECKING:
    from typing import Union

    from ortboot._binary import Binary
    from ortboot._errors import OrtbootError
    from ortboot._system.host import Host
    from ortboot._system.ort_install import OrtInstall

    Path = Union[str, os.PathLike[str]]
    Paths = Union[Path, Iterable[Path]]

ALREADY_LOADED = "loaded"  # the source of a library that the process has


class LibraryRequest(NamedTuple):
    search_paths: tuple[str, ...] = ()
    cudnn: bool = True
    tensorrt: bool = False

    @classmethod
    def from_arguments(cls, search_paths: Paths, cudnn: object, tensorrt: object) -> LibraryRequest:
        return cls(_as_folders(search_paths), bool(cudnn), bool(tensorrt))


class LibraryFile(NamedTuple):
    name: str
    path: str
    source: str
    required: bool
    binary: Binary | None  # None if the process has it already and its file is gone

    @property
    def needed(self) -> tuple[str, ...]:
        return self.binary.needed if self.binary else ()


class Library(NamedTuple):
    name: str
    path: str
    source: str


class Rejection(NamedTuple):
    path: str
    reason: str


class Plan(NamedTuple):
    """What `preload()` loads, in order; what it turned down; and what stands in its way."""

    libraries: tuple[Library, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    notes: tuple[str, ...] = ()
    problems: tuple[OrtbootError, ...] = ()


class Resolution(NamedTuple):
    request: LibraryRequest
    host: Host
    ort: OrtInstall
    files: tuple[LibraryFile, ...]  # in load order
    plan: Plan  # what the caller is given; `_api` adds the problems, once they are explained
    problems: tuple[Problem, ...]  # root cause first
    waived: tuple[Problem, ...]
    # Set to torch's CUDA major if it has lent libraries that may have to give way.
    borrowed_torch_cuda: int = 0

    @property
    def blocking_problems(self) -> tuple[Problem, ...]:
        """The problems that make preloading pointless. TensorRT RTX needs no CUDA provider."""
        if not self.ort.rtx_cudart:
            return self.problems
        return tuple(problem for problem in self.problems if problem.code != "ort-cpu-only")


def to_libraries(files: Iterable[LibraryFile]) -> tuple[Library, ...]:
    return tuple(Library(file.name, file.path, file.source) for file in files)


def _as_folders(search_paths: Paths | None) -> tuple[str, ...]:
    paths = [search_paths] if isinstance(search_paths, (str, bytes, os.PathLike)) else search_paths
    try:
        folders = [os.path.expanduser(os.fsdecode(path)) for path in paths or ()]
    except TypeError as cause:
        raise bad_option(f"search_paths must be folders, not {search_paths!r}.") from cause
    if any("\0" in folder for folder in folders):
        raise bad_option(f"search_paths has a NUL character in {folders!r}.")
    return tuple(absolute_path(folder) or folder for folder in folders if folder)
