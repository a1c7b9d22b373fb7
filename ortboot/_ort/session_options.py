"""Making and reading onnxruntime.SessionOptions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortboot._ort import failures

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, SessionOptions

FORBID_THE_CPU = "session.disable_cpu_ep_fallback"


def plain_options(ort: Ort, like: SessionOptions | None) -> SessionOptions:
    """For a session of our own. All sessions must share the kind of thread pool that `like` has."""
    options = ort.SessionOptions()
    if getattr(like, "use_per_session_threads", True):
        options.intra_op_num_threads = 1  # starting a pool would take longer than the work
    else:
        options.use_per_session_threads = False
    return options


def config_entry(options: SessionOptions | None, key: str) -> str | None:
    try:
        return options.get_session_config_entry(key) if options else None
    except RuntimeError as cause:  # which is how it says that there is none
        if not failures.is_its_own(cause):
            raise
        return None
