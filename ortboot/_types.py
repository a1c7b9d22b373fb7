"""The types of the public functions' arguments, for callers to annotate with."""

from __future__ import annotations

import os
from typing import (
    Iterable,
    Literal,
    Mapping,
    Optional,
    Protocol,
    Sequence,
    SupportsIndex,
    Tuple,
    Union,
)
from uuid import UUID


# These protocols stand in for classes of optional packages. Where such a package is not installed,
# a type checker would take its class for Any, and would then accept every argument.
class TorchDevice(Protocol):
    """A `torch.device`."""

    @property
    def type(self) -> str: ...

    @property
    def index(self) -> int | None: ...


class ModelProto(Protocol):
    """An `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


#: A GPU's number or UUID, a name such as "cuda:1", "auto" or "cpu", or a torch.device.
Device = Union[SupportsIndex, str, UUID, TorchDevice]

#: Options by name, or a list with those of each provider, as ONNX Runtime takes them.
ProviderOptions = Union[Mapping[str, object], Sequence[Optional[Mapping[str, object]]]]

Fallback = Literal["cpu", "auto"]
Shapes = Literal["auto", "changing", "fixed"]
Path = Union[str, "os.PathLike[str]"]
Paths = Union[Path, Iterable[Path]]
Model = Union[Path, bytes, bytearray, memoryview, ModelProto]
Provider = Union[str, Tuple[str, Mapping[str, object]]]
Providers = Union[Provider, Iterable[Provider]]
