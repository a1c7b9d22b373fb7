"""Models in ONNX Runtime's own format, whose files end in .ort.

ONNX Runtime loads these by a shorter route. It does not record which provider took each node, and
it adds no nodes to copy data between the providers.
"""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import TYPE_CHECKING, Collection, Iterator

from ortboot._data.providers import COPY_TO_CPU, COPY_TO_GPU
from ortboot._session import construct
from ortboot._session.model import is_ort_format, source_of
from ortboot._system.signals import defer_signals

if TYPE_CHECKING:
    from ortboot._session.protocols import Ort, Providers, Session, SessionOptions

MAY_CRASH = (
    "ONNX Runtime adds no copies between the CPU and the GPU to an .ort model, so a run may crash. "
    "Use the .onnx original."
)


def lacks_copies(model: str | bytes, gpu_operators: Collection[str]) -> bool:
    """Return whether a model's nodes on the CPU have no way to exchange data with the GPU's.

    A file that was saved from a session on the GPU has the copies that it needs.
    """
    has_copies = COPY_TO_CPU in gpu_operators or COPY_TO_GPU in gpu_operators
    return bool(gpu_operators) and not has_copies and is_ort_format(model)


def options_for_same_nodes(ort: Ort, session: Session) -> SessionOptions:
    """Return options with which a session's model is loaded again, quietly and unchanged."""
    options = construct.plain_options(ort, session.get_session_options())
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = construct.LOG_ONLY_FATAL
    return options


@contextmanager
def onnx_copy(ort: Ort, session: Session, providers: Providers) -> Iterator[str]:
    """Have ONNX Runtime save a session's model as a temporary ONNX file, and yield its path."""
    with defer_signals():
        from tempfile import TemporaryDirectory

        scratch = TemporaryDirectory(prefix="ortboot-")
    with scratch as folder:
        options = options_for_same_nodes(ort, session)
        options.optimized_model_filepath = os.path.join(folder, "copy.onnx")
        construct.session(ort, source_of(session), options, providers)
        yield options.optimized_model_filepath
