"""From what an ONNX Runtime links to the sets of files that must be found together."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from . import _catalog
from ._runtime import Runtime


class Need(NamedTuple):
    family: str
    names: tuple[str, ...]  # all from one folder; the last stands for the family
    required: bool = True

    @property
    def headline(self) -> tuple[str, ...]:
        """The names to give when there is no copy at all. cuDNN's parts would drown the rest."""
        return self.names[-1:] if self.family == "cudnn" else self.names


def of_runtime(system: str, runtime: Runtime, cudnn: bool, tensorrt: bool) -> list[Need]:
    names = [*runtime.linked, *(runtime.tensorrt if tensorrt else ())]
    if cudnn and "cudnn" not in map(_catalog.family_of, names):
        names.append(_catalog.file_name(system, "cudnn", _catalog.LATE_CUDNN_MAJOR))
    late = _catalog.late_names(system, runtime.cuda) if runtime.cuda else ()
    linked = set(map(_catalog.family_of, names))
    late = tuple(name for name in late if _catalog.family_of(name) not in linked)
    if system == "windows" and "cudnn64_8.dll" in names:
        late += ("zlibwapi.dll",)  # some releases of cuDNN 8 open it on first use
    return group(system, names, True) + group(system, late, False)


def group(system: str, names: Iterable[str], required: bool) -> list[Need]:
    """Sort library names into families, adding the members that the names imply."""
    families: dict[tuple[str, int], list[str]] = {}
    for name in names:
        family, major = _catalog.family_of(name), _catalog.major_of(name)
        members = families.setdefault((family, major), [])
        if family == "cudnn":
            members += _catalog.cudnn_names(system, major)
        elif family == "cublas":
            members.append(_catalog.file_name(system, "cublasLt", major))
        if name.lower() not in map(str.lower, members):
            members.insert(0 if family == "cudnn" else len(members), name)
    return [
        Need(family, tuple(dict.fromkeys(members)), required)
        for (family, _), members in families.items()
        if family
    ]
