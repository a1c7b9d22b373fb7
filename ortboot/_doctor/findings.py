"""What the doctor finds. The fields of `Facts` and its parts are keys of the JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ortboot._doctor.placement import Placement
from ortboot._errors import Problem
from ortboot._gpu.target import Target

Cause = Literal[
    "opset", "quantisation", "data-type", "attributes", "no-kernel", "unknown", "shape", "added"
]


@dataclass(frozen=True)
class PythonFacts:
    version: str
    path: str


@dataclass(frozen=True)
class OrtFacts:
    version: str
    cuda: int | None
    path: str


@dataclass(frozen=True)
class DriverFacts:
    version: str | None
    cuda: str | None
    path: str


@dataclass(frozen=True)
class GpuFacts:
    id: int
    name: str
    compute_capability: str
    free_memory: int | None = None
    total_memory: int | None = None
    uuid: str | None = None


@dataclass(frozen=True)
class LibraryFacts:
    name: str
    path: str
    source: str
    version: str | None = None


@dataclass(frozen=True)
class SearchedFolder:
    path: str
    source: str


@dataclass(frozen=True)
class RejectedCopy:
    path: str
    reason: str


@dataclass(frozen=True)
class CpuOperator:
    """The nodes of one operator that are on the CPU for one reason."""

    operator: str
    count: int
    cause: Cause
    message: str
    remedy: str | None
    costly: bool
    newest_opset: int | None  # that has a kernel, if the model's own has none


@dataclass(frozen=True, eq=False)
class Facts:
    """Each default stands for a check that was never reached."""

    python: PythonFacts
    device_id: int | None  # None if "auto" or a UUID led to no GPU
    onnxruntime: OrtFacts | None = None
    driver: DriverFacts | None = None
    gpus: tuple[GpuFacts, ...] = ()
    smoke: Literal["skipped", "failed", "cpu", "gpu"] = "skipped"
    placement: Placement | None = None
    notes: tuple[str, ...] = ()
    searched: tuple[SearchedFolder, ...] = ()
    rejected: tuple[RejectedCopy, ...] = ()
    libraries: tuple[LibraryFacts, ...] = ()
    cpu_operators: tuple[CpuOperator, ...] = ()


class Findings(NamedTuple):
    facts: Facts
    problems: tuple[Problem, ...] = ()
    target: Target | None = None
    works_on_the_cpu: bool = False  # with the model, if there is one; tried only on request
