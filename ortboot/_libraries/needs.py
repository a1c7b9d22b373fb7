"""From what an ONNX Runtime links to the sets of files that must be found together."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from ortboot._data import libraries
from ortboot._libraries.plan import LibraryRequest
from ortboot._system.ort_install import OrtInstall


class Need(NamedTuple):
    family: str
    names: tuple[str, ...]  # all from one folder
    required: bool = True
    linked: tuple[str, ...] = ()  # those of the names that a binary asks for; the rest are implied

    @property
    def front(self) -> str:
        """The member that stands for the family, and is loaded last."""
        return self.names[-1]

    @property
    def headline(self) -> tuple[str, ...]:
        """The names to give when there is no copy at all. cuDNN's parts would drown the rest."""
        return (self.front,) if self.family == "cudnn" else self.names


def needs_of(system: str, ort: OrtInstall, request: LibraryRequest) -> list[Need]:
    has_cuda = bool(ort.provider or ort.cuda)  # a build that is only planned has no file
    for_rtx = group(system, [ort.rtx_cudart], required=not has_cuda)
    return (_of_cuda(system, ort, request) if has_cuda else []) + for_rtx


def _of_cuda(system: str, ort: OrtInstall, request: LibraryRequest) -> list[Need]:
    names = list(ort.linked)
    if request.tensorrt:
        names += ort.tensorrt
    families = {libraries.family_of(name) for name in names}
    if request.cudnn and "cudnn" not in families:
        names.append(libraries.file_name(system, "cudnn", libraries.LATE_CUDNN_MAJOR))

    late = libraries.on_demand_names(system, ort.cuda) if ort.cuda else ()
    optional = [name for name in late if libraries.family_of(name) not in families]
    if libraries.OPENS_ZLIB in names:
        optional.append(libraries.ZLIB)
    return group(system, names, required=True) + group(system, optional, required=False)


def group(system: str, names: Iterable[str], *, required: bool) -> list[Need]:
    """Sort library names into families, adding the members that the names imply."""
    names = list(names)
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
            members.insert(0, name)  # a part that is not in the table; the front stays last
        else:
            members.append(name)

    result = []
    for (family, _), members in families.items():
        linked = tuple(name for name in members if name in names)
        result.append(Need(family, tuple(dict.fromkeys(members)), required, linked))
    return result
