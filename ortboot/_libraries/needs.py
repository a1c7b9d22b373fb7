"""Which libraries an ONNX Runtime needs, grouped into families that must be found together."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ortboot._data import libraries
from ortboot._libraries.plan import LibraryRequest
from ortboot._system.ort_install import OrtInstall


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
