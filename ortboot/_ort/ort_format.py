"""Models in ONNX Runtime's own format, whose files end in .ort.

ONNX Runtime loads these by a shorter route. It does not record which provider took each node. Nor
does it add nodes that copy data between the providers, so a run dies if a node on the CPU needs
them. Loading the same model as ONNX shows both.
"""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

from ortboot._data.providers import COPY_TO_CPU, COPY_TO_GPU, CPU, CUDA, TENSORRT
from ortboot._errors import Failure, log
from ortboot._ort import construct, failures, out_of_memory
from ortboot._session import slow_model

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Session
    from ortboot._ort.request import SessionRequest

# The other options of CUDA have no say in where a node runs, and some must not be used twice.
OPTIONS_OF_A_TRIAL = ("device_id", "enable_cudnn")


class Trial(NamedTuple):
    """What an .ort model has shown as ONNX.

    Attributes:
        placed: The provider and the operator of each node, if ONNX Runtime records them.
        replacement: The model as ONNX if it cannot run without copies, and otherwise None.
    """

    placed: list[tuple[str, str]]
    replacement: bytes | None = None


def try_as_onnx(ort: Ort, request: SessionRequest) -> Trial:
    """Convert a request's model and load the result, which takes two short-lived sessions.

    Call this from a constructor, so that `patch` leaves those sessions alone. The log would tell
    where the nodes are too, but reading it takes stderr away from the program.
    """
    if TENSORRT in request.providers:  # It would build its engines again.
        return Trial([])
    try:
        with TemporaryDirectory(prefix="ortboot-") as folder:
            converted, as_loaded = Path(folder, "converted.onnx"), Path(folder, "loaded.onnx")
            _load_and_save(ort, request, converted)
            session = _load_and_save(ort, request._replace(model=str(converted)), as_loaded)
            onnx = converted.read_bytes()
            needs_copies = _count_copies(as_loaded.read_bytes()) > _count_copies(onnx)
            placed = list(slow_model.placed_operators(session))
            return Trial(placed, onnx if needs_copies else None)
    except Exception as error:
        if out_of_memory.is_shown_by(error):  # The caller frees memory, and has this tried again.
            raise
        # The caller's session may well work, so a full disk or a custom operator must not spoil it.
        if not isinstance(error, (OSError, Failure)) and not failures.is_from_ort(error):
            raise
        log(f"the .ort model cannot be tried as ONNX: {error}")
        return Trial([])


def _load_and_save(ort: Ort, request: SessionRequest, path: Path) -> Session:
    """Load a model quietly and with no optimisation, and have its graph saved as ONNX."""
    options = construct.plain_options(ort, request.sess_options)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = construct.LOG_ONLY_FATAL
    options.optimized_model_filepath = str(path)
    cuda = {
        name: value for name, value in request.providers[CUDA].items() if name in OPTIONS_OF_A_TRIAL
    }
    providers = {CUDA: cuda, CPU: {}}
    return construct.session(ort, request.model, slow_model.enable_record(ort, options), providers)


def _count_copies(onnx: bytes) -> int:
    """Count the operators' names, which protobuf stores as plain text."""
    return onnx.count(COPY_TO_CPU.encode()) + onnx.count(COPY_TO_GPU.encode())
