"""Why a session for the user's model could not be created. The model is blamed only on evidence."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ortboot._data.providers import CPU
from ortboot._errors import Problem
from ortboot._ort import failures, session_options, sessions
from ortboot._ort import model as models

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, SessionOptions

FATAL = 4  # a log_severity_level


def problem_behind(
    said: str, ort: Ort, model: str | bytes, sess_options: SessionOptions | None, on_gpu: bool
) -> Problem:
    """`said` is the text of ONNX Runtime's exception. In doubt, this loads the model on the CPU."""
    words = _without_the_path(said, model)
    known = failures.recognise(words) if on_gpu else failures.recognise_on_cpu(words)
    if known:
        return known.with_evidence(said)
    seen_in_the_file = models.problem_of_the_file(model)
    if seen_in_the_file:
        return seen_in_the_file

    on_cpu = _error_on_the_cpu(ort, model, sess_options)
    summary = "ONNX Runtime cannot create the session" + (" on the GPU" if on_gpu else "")
    how = "on the CPU" if sess_options is None else "on the CPU with default SessionOptions"
    if on_cpu is None:
        return Problem("session-failed", f"{summary}, though the model loads {how}.", (said,))
    verdict = models.verdict_in(words)
    if said == on_cpu or (
        verdict and verdict == models.verdict_in(_without_the_path(on_cpu, model))
    ):
        return models.problem_for(verdict, model).with_evidence(said)
    return Problem("session-failed", f"{summary}.", (said, f"It fails otherwise {how}:", on_cpu))


def _without_the_path(said: str, model: str | bytes) -> str:
    """A file may be called "out of memory.onnx". ONNX Runtime quotes it, or a file beside it."""
    if isinstance(model, bytes):
        return said
    folder = os.path.dirname(model)
    said = said.replace(f" {model} failed", " failed").replace(f"'{model}'", "")
    for prefix in (os.path.dirname(_real_path(model)), folder):
        if len(prefix) > 1:
            said = said.replace(prefix + os.sep, "").replace(f'"{prefix}"', "")
    return said


def _real_path(path: str) -> str:
    return os.path.realpath(path) if os.path.exists(path) else path


def _error_on_the_cpu(ort: Ort, model: str | bytes, like: SessionOptions | None) -> str | None:
    # Not with the caller's own options, which may have it write a profile or a model.
    options = session_options.plain_options(ort, like)
    options.log_severity_level = FATAL
    try:
        sessions.construct(ort, model, options, {CPU: {}})
    except Exception as cause:
        if not failures.is_its_own(cause):
            raise
        return failures.text_of(cause)
    return None
