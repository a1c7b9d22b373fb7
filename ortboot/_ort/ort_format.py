"""Models in ONNX Runtime's own format, whose files end in .ort.

ONNX Runtime loads these by a shorter route. It does not record which provider took each node. Nor
does it add nodes that copy data between the providers, so a run dies if a node on the CPU needs
them. Loading the same model as ONNX shows both.
"""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Iterator, NamedTuple

from ortboot._data.providers import COPY_TO_CPU, COPY_TO_GPU, CPU, CUDA
from ortboot._errors import Problem, log, require
from ortboot._ort import construct, failures, placement, private, runtime
from ortboot._ort.model import content_of, describe
from ortboot._system import child

if TYPE_CHECKING:
    from ortboot._ort.placement import PlacedNodes
    from ortboot._ort.private import Unfinished
    from ortboot._ort.protocols import Providers, Session, SessionOptions
    from ortboot._ort.request import SessionRequest

# The other options of CUDA have no say in where a node runs, and some must not be used twice.
TRIED_OPTIONS = ("device_id", "enable_cudnn")
FORMAT_ENTRIES = ("session.load_model_format", "session.save_model_format")
OPEN_FILES = "/proc/self/fd"


class Trial(NamedTuple):
    """What an .ort model has shown as ONNX.

    Attributes:
        nodes: Its nodes, if ONNX Runtime records them.
        replacement: The model as ONNX if it cannot run without copies, and otherwise None.
    """

    nodes: PlacedNodes
    replacement: bytes | None = None


def load(
    request: SessionRequest, kind: type[Session] | Unfinished | None
) -> tuple[Session, PlacedNodes]:
    """Create a session from whichever form of a model can run, and return it with its nodes."""
    trial, options = try_as_onnx(request), placement.enable_record(request.sess_options)
    if not trial.replacement:
        return construct.session(request.model, options, request.providers, kind), trial.nodes
    log("the .ort model is loaded as ONNX, as it lacks copies between the CPU and the GPU")
    with _format_unnamed(options):
        session = construct.session(trial.replacement, options, request.providers, kind)
    private.set_model(session, request.model)
    return session, trial.nodes


def try_as_onnx(request: SessionRequest) -> Trial:
    """Convert a request's model and load the result, which takes two short-lived sessions.

    TensorRT is left out, as it would build its engines again. It only takes nodes off the CPU.
    Call this alone in the gate, because other threads may be using the same options.

    Raises:
        Failure: The model loads, but nothing shows that it would survive a run.
    """
    # The caller's options are borrowed only if need be, for their custom operators or providers.
    candidates, providers = [request.sess_options], {}
    if CUDA in request.providers:
        cuda = {key: each for key, each in request.providers[CUDA].items() if key in TRIED_OPTIONS}
        providers = {CUDA: cuda, CPU: {}}
        candidates.insert(0, construct.plain_options(like=request.sess_options))
    for options in filter(None, candidates):
        try:
            return _try_with(options, request.model, providers)
        except Exception as error:
            is_from_the_trial = isinstance(error, OSError) or failures.is_from_ort(error)
            if failures.may_pass(error) or not is_from_the_trial:
                raise
            reason = str(error)

    construct.session(request.model, request.sess_options, providers)  # A bad model raises here.
    summary = f"{describe(request.model)} is in ORT format, and cannot be checked for the GPU."
    why = "Such a model kills the process if it has nodes on both devices. Use the .onnx file."
    require([Problem("session-failed", summary, (why, reason), predicted=True)])
    return Trial([])


@contextmanager
def _format_unnamed(options: SessionOptions | None) -> Iterator[None]:
    """Have ONNX Runtime recognise formats by itself during a block, whatever the options name."""
    with ExitStack() as restore:
        for key in FORMAT_ENTRIES:
            if options and (named := construct.config_entry(options, key)):
                restore.callback(options.add_session_config_entry, key, named)
                options.add_session_config_entry(key, "")  # An entry cannot be removed.
        yield


def _try_with(options: SessionOptions, model: str | bytes, providers: Providers) -> Trial:
    placement.enable_record(options)
    with _scratch_path() as path, _saving_quietly(options, path):
        # ONNX Runtime tells the format of bytes by their header, and that of a file by its name.
        construct.session(content_of(model), options, providers)
        onnx = path.read_bytes()
        nodes = placement.recorded_nodes(construct.session(onnx, options, providers))
        needs_copies = _count_copies(path.read_bytes()) > _count_copies(onnx)
    return Trial(nodes, onnx if needs_copies else None)


@contextmanager
def _saving_quietly(options: SessionOptions, path: Path) -> Iterator[None]:
    """Have sessions with these options optimise nothing, and save their graph as ONNX."""
    attributes = {
        "graph_optimization_level": runtime.imported().GraphOptimizationLevel.ORT_DISABLE_ALL,
        "log_severity_level": construct.LOG_ONLY_FATAL,
        "enable_profiling": False,
        "optimized_model_filepath": str(path),
    }
    with _format_unnamed(options), ExitStack() as restore:
        for name, value in attributes.items():
            restore.callback(setattr, options, name, getattr(options, name))
            setattr(options, name, value)
        yield


@contextmanager
def _scratch_path() -> Iterator[Path]:
    """Yield the path of a file to write. On Linux it is in memory, as no folder may be writable."""
    if sys.platform == "linux" and os.path.isdir(OPEN_FILES):
        with child.scratch_file() as file:
            yield Path(OPEN_FILES, str(file.fileno()))
    else:
        with TemporaryDirectory(prefix="ortboot-") as folder:
            yield Path(folder, "model.onnx")


def _count_copies(onnx: bytes) -> int:
    """Count the operators' names, which protobuf stores as plain text."""
    return onnx.count(COPY_TO_CPU.encode()) + onnx.count(COPY_TO_GPU.encode())
