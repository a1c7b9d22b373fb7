"""The records of a search for libraries: what is asked for, what that needs, and what was found."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Iterable, NamedTuple, Sequence

from ortboot._data import libraries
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


class Need(NamedTuple):
    """The files of one library family at one major version, which should all come from one folder.

    Attributes:
        family: A key of `libraries.FAMILIES`, such as "cublas".
        names: The file names, in load order.
        required: Whether it is an error to find no copy. Otherwise the plan only gets a note.
        linked: Those of the names that were asked for directly. The others are implied by them.
    """

    family: str
    names: tuple[str, ...]
    required: bool = True
    linked: tuple[str, ...] = ()

    @property
    def main_name(self) -> str:
        """The name of the family's main library, such as libcudnn.so.9, which is loaded last."""
        return self.names[-1]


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


def needs_of(system: str, ort: OrtInstall, request: LibraryRequest) -> list[Need]:
    """Return the families that an ONNX Runtime needs directly, in order to serve a request."""
    # A build that a fix has only planned has a CUDA major, but no provider file yet.
    has_cuda = bool(ort.provider or ort.cuda)
    needs = _cuda_provider_needs(system, ort, request) if has_cuda else []
    if ort.rtx_cudart:
        needs += group_by_family(system, [ort.rtx_cudart], required=not has_cuda)
    return needs


def group_by_family(system: str, names: Sequence[str], *, required: bool) -> list[Need]:
    """Group file names into families, and add the other members that those names imply.

    Names that belong to no known family, such as libc.so.6, are left out.
    """
    families: dict[tuple[str, int], list[str]] = {}
    for name in names:
        family, major = libraries.family_of(name), libraries.major_of(name)
        if not family:
            continue
        members = families.setdefault((family, major), [])
        if family == "cudnn":
            members += libraries.cudnn_names(system, major)
        elif family == "cublas":
            members.append(libraries.file_name(system, "cublasLt", major))

        if name.lower() in (member.lower() for member in members):
            continue
        if family == "cudnn":
            # This part is not in the table. It goes first, so that the main library stays last.
            members.insert(0, name)
        else:
            members.append(name)

    needs = []
    for (family, _), members in families.items():
        linked = tuple(name for name in members if name in names)
        needs.append(Need(family, tuple(dict.fromkeys(members)), required, linked))
    return needs


def to_libraries(files: Iterable[LibraryFile]) -> tuple[Library, ...]:
    """Return the public record of each file."""
    return tuple(Library(file.name, file.path, file.source) for file in files)


def _cuda_provider_needs(system: str, ort: OrtInstall, request: LibraryRequest) -> list[Need]:
    """Return the families that the provider links, and then those that it opens on demand."""
    required = list(ort.linked)
    if request.tensorrt:
        required += ort.tensorrt
    linked_families = {libraries.family_of(name) for name in required}
    if request.cudnn and "cudnn" not in linked_families:
        required.append(libraries.file_name(system, "cudnn", libraries.ON_DEMAND_CUDNN_MAJOR))

    on_demand = libraries.on_demand_names(system, ort.cuda) if ort.cuda else ()
    optional = [name for name in on_demand if libraries.family_of(name) not in linked_families]
    if libraries.CUDNN_THAT_OPENS_ZLIB in required:
        optional.append(libraries.ZLIB)
    return [
        *group_by_family(system, required, required=True),
        *group_by_family(system, optional, required=False),
    ]
