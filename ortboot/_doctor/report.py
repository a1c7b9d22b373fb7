"""The report that `diagnose` returns, and its parts.

The fields of these records are the keys of the doctor's JSON, in the same order.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Mapping

from ortboot._doctor import text
from ortboot._errors import OrtbootError
from ortboot._libraries.plan import Rejection
from ortboot._output import json_heading, problems_to_json

Cause = Literal[
    "opset", "quantisation", "data-type", "attributes", "no-kernel", "unknown", "shape", "added"
]


@dataclass(frozen=True)
class PythonInfo:
    """The interpreter, with its version and the path of its executable."""

    version: str
    path: str


@dataclass(frozen=True)
class OrtInfo:
    """The installed ONNX Runtime.

    Attributes:
        version: Its release, such as "1.23.2".
        cuda: The CUDA major that it is built for, or None for a build without CUDA.
        path: The folder of the package.
    """

    version: str
    cuda: int | None
    path: str


@dataclass(frozen=True)
class DriverInfo:
    """The NVIDIA driver.

    Attributes:
        version: Its release, such as "535.104.05", or None if that could not be read.
        cuda: The newest CUDA that it supports, such as "12.2", or None if it would not say.
        path: The path of its library.
    """

    version: str | None
    cuda: str | None
    path: str


@dataclass(frozen=True)
class GpuInfo:
    """A GPU that CUDA can see. A size or UUID that could not be read is None.

    Attributes:
        id: Its number, as `device_id` takes it.
        name: The name of the product.
        compute_capability: Its architecture, such as "8.6".
        free_memory: The bytes of its memory that are free.
        total_memory: The bytes of its memory in all.
        uuid: Its UUID, which `device_id` takes too.
    """

    id: int
    name: str
    compute_capability: str
    free_memory: int | None = None
    total_memory: int | None = None
    uuid: str | None = None


@dataclass(frozen=True)
class LibraryInfo:
    """A library that was chosen, with the version that it gave once it had been loaded.

    Attributes:
        name: The file name by which it is asked for, such as "libcudnn.so.9".
        path: The path of the copy that was chosen.
        source: How that copy was found, such as "wheel", "conda" or "LD_LIBRARY_PATH".
        version: Its version, or None if it could not be asked.
    """

    name: str
    path: str
    source: str
    version: str | None = None


@dataclass(frozen=True)
class SearchedFolder:
    """A folder that is searched for libraries. `source` says why, as it does for a library."""

    path: str
    source: str


@dataclass(frozen=True)
class Copies:
    """The numbers of nodes that copy data to the CPU and to the GPU in the middle of a model."""

    to_cpu: int
    to_gpu: int


@dataclass(frozen=True)
class Placement:
    """Where the nodes of a model run.

    Attributes:
        gpu: The number of nodes on the GPU for each operator, with the most frequent first.
        cpu: The same for the CPU.
        copies: The copies between the two.
    """

    gpu: Mapping[str, int]
    cpu: Mapping[str, int]
    copies: Copies


@dataclass(frozen=True)
class CpuOperator:
    """The nodes of one operator that run on the CPU for one reason.

    Attributes:
        operator: The operator's name, such as "MaxPool".
        count: The number of those nodes.
        cause: A stable short name for the reason, such as "opset".
        message: The reason, in a sentence.
        remedy: What to do about it, or None if there is no advice.
        costly: Whether these nodes slow the model down.
        newest_opset: The newest opset that has a kernel, if the model's own has none.
    """

    operator: str
    count: int
    cause: Cause
    message: str
    remedy: str | None
    costly: bool
    newest_opset: int | None


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `diagnose` found. It is read-only, and `str()` gives the text of `ortboot doctor`.

    An attribute is None or empty if its check found nothing or was never reached.

    Attributes:
        ok: Whether the smoke model ran on the GPU and there is no problem.
        problems: An `OrtbootError` for each fault, with the root cause first.
        python: The interpreter's `version` and `path`.
        device_id: The number of the GPU that was checked. It is None if "auto" or a UUID led to
            no GPU.
        onnxruntime: ONNX Runtime's `version`, the `cuda` major that it is built for, and its
            `path`.
        driver: The NVIDIA driver's `version`, the newest `cuda` that it supports, and its `path`.
        gpus: Each visible GPU's `id`, `name`, `compute_capability` and `uuid`, and its
            `free_memory` and `total_memory` in bytes.
        smoke: What became of the smoke model, which is a tiny model with a known result. It is
            "gpu" or "cpu" for where it passed, or else "failed" or "skipped".
        libraries: Each chosen library's `name`, `path`, `source` and `version`.
        searched: The `path` and `source` of each folder that is searched for libraries.
        rejected: The `path` of each copy of a library that was turned down, and the `reason`.
        notes: Remarks that are not faults, such as a waived problem or advice on changing shapes.
        placement: Where the model's nodes run. `gpu` and `cpu` count them by operator, and
            `copies` counts the copies `to_cpu` and `to_gpu`. It takes a model and a working GPU.
        cpu_operators: Why nodes run on the CPU, with the costly ones first. Each entry has an
            `operator`, a `count` of nodes, a short `cause`, a `message`, a `remedy`, whether it is
            `costly`, and the `newest_opset` with a kernel if the model's own has none.
        costly_operators: Those of `cpu_operators` that slow the model down.
    """

    python: PythonInfo
    device_id: int | None
    onnxruntime: OrtInfo | None = None
    driver: DriverInfo | None = None
    gpus: tuple[GpuInfo, ...] = ()
    smoke: Literal["skipped", "failed", "cpu", "gpu"] = "skipped"
    placement: Placement | None = None
    notes: tuple[str, ...] = ()
    searched: tuple[SearchedFolder, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    libraries: tuple[LibraryInfo, ...] = ()
    cpu_operators: tuple[CpuOperator, ...] = ()
    problems: tuple[OrtbootError, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the smoke model ran on the GPU and there is no problem."""
        return self.smoke == "gpu" and not self.problems

    @property
    def costly_operators(self) -> tuple[CpuOperator, ...]:
        """Those of `cpu_operators` that slow the model down, and fail `ortboot doctor --strict`."""
        return tuple(operator for operator in self.cpu_operators if operator.costly)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, which is what `ortboot doctor --json` prints."""
        return {
            **json_heading(self.ok),
            **to_json(self),
            "problems": problems_to_json(self.problems),
        }

    def __str__(self) -> str:
        return text.render(self)

    def __repr__(self) -> str:
        return f"<Report ok={self.ok} problems={[problem.code for problem in self.problems]}>"


def to_json(value: Any) -> Any:
    """Return a copy of a value in which records have become dicts, and other tuples lists."""
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: to_json(getattr(value, field.name)) for field in fields}
    if hasattr(value, "_asdict"):
        return to_json(value._asdict())
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    return value
