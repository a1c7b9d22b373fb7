"""The records of a search for libraries: what the caller asks for, and what was found."""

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

# The `source` of a library that was in the process before the search.
ALREADY_LOADED = "loaded"


class LibraryRequest(NamedTuple):
    """The arguments of `preload()` that decide which libraries are chosen."""

    search_paths: tuple[str, ...] = ()
    cudnn: bool = True
    tensorrt: bool = False

    @classmethod
    def from_arguments(cls, search_paths: Paths, cudnn: object, tensorrt: object) -> LibraryRequest:
        """Check and normalise a caller's arguments. Raise a Failure if they are wrong."""
        return cls(absolute_folders(search_paths), bool(cudnn), bool(tensorrt))


class Library(NamedTuple):
    """A library that `preload()` loads.

    Attributes:
        name: The file name by which it is asked for, such as "libcudnn.so.9".
        path: The path of the copy that was chosen.
        source: How that copy was found, such as "wheel", "conda" or "LD_LIBRARY_PATH".
    """

    name: str
    path: str
    source: str


class Rejection(NamedTuple):
    """A copy of a library that was found, but cannot be used.

    Attributes:
        path: The file or folder that is at fault.
        reason: The rest of a sentence that starts with the path, such as "is empty".
    """

    path: str
    reason: str


class Plan(NamedTuple):
    """The result of `resolve()` and `preload()`.

    Attributes:
        libraries: The libraries that were chosen, in the order in which they are loaded.
        rejected: The copies that were found and turned down, each with the reason.
        notes: Remarks that need no action, for example on a missing optional library.
        problems: The errors that stand in the way, with the root cause first.
    """

    libraries: tuple[Library, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    notes: tuple[str, ...] = ()
    problems: tuple[OrtbootError, ...] = ()


class LibraryFile(NamedTuple):
    """A chosen library, with the details that loading needs and the public `Library` omits."""

    name: str
    path: str
    source: str
    required: bool
    # This is None if the library is already loaded and its file can no longer be read.
    binary: Binary | None

    @property
    def needed(self) -> tuple[str, ...]:
        """The names of the libraries that this one links."""
        return self.binary.needed if self.binary else ()


class Resolution(NamedTuple):
    """The whole result of a search, together with its inputs.

    Attributes:
        files: The chosen libraries, in load order.
        plan: The part that the caller is given. Its `problems` are empty here; the public
            functions fill them in, once each has been given its fix.
        problems: What is wrong, with the root cause first.
        waived: The problems that ORTBOOT_IGNORE has taken out of `problems`.
        borrowed_torch_cuda: The CUDA major of the installed torch, if libraries were taken from it
            that this machine may be unable to run. Otherwise 0. See `torch_libraries`.
    """

    request: LibraryRequest
    host: Host
    ort: OrtInstall
    files: tuple[LibraryFile, ...]
    plan: Plan
    problems: tuple[Problem, ...]
    waived: tuple[Problem, ...]
    borrowed_torch_cuda: int = 0

    @property
    def blocking_problems(self) -> tuple[Problem, ...]:
        """The problems that make it pointless to load the libraries."""
        if not self.ort.rtx_cudart:
            return self.problems
        # The TensorRT RTX plugin works with an ONNX Runtime that has no CUDA provider.
        return tuple(problem for problem in self.problems if problem.code != "ort-cpu-only")


def to_libraries(files: Iterable[LibraryFile]) -> tuple[Library, ...]:
    """Return the public record of each file."""
    return tuple(Library(file.name, file.path, file.source) for file in files)


def absolute_folders(search_paths: Paths | None) -> tuple[str, ...]:
    """Turn the argument `search_paths`, which is one path or several, into absolute paths."""
    paths = [search_paths] if isinstance(search_paths, (str, bytes, os.PathLike)) else search_paths
    try:
        folders = [os.path.expanduser(os.fsdecode(path)) for path in paths or ()]
    except TypeError as cause:
        raise bad_option(f"search_paths must be folders, not {search_paths!r}.") from cause
    if any("\0" in folder for folder in folders):
        raise bad_option(f"search_paths has a NUL character in {folders!r}.")
    return tuple(absolute_path(folder) or folder for folder in folders if folder)
