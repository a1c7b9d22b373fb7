"""Getting a session: a head start, the checks up to the first problem, and the session itself."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Callable, Iterable, TypeVar

from ortboot._log import warn
from ortboot._ort import failures, providers
from ortboot._ort.model import model_problem
from ortboot._plan.resolution import LibraryRequest, Resolution
from ortboot._problem import Failure, is_waived, waiver_note
from ortboot._process import checks, head_start, libraries
from ortboot._process.checks import Check, Examination
from ortboot._process.state import Process

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, SessionOptions

T = TypeVar("T")


def on_gpu(
    process: Process,
    request: LibraryRequest,
    device_id: int,
    construct: Callable[[Ort], T],
    *,
    model: str | bytes,
    sess_options: SessionOptions | None,
    smoke: bool = True,
) -> T:
    """Raises the root cause, with the target as far as the checks had learnt it."""
    resolution = head_start.start(process, request, device_id)
    exam = Examination(process, resolution, device_id, sess_options)
    try:
        ort = _check_all_but_the_smoke_model(exam)
        # Building comes before the smoke model, because only it can overlap with the primers.
        try:
            session = build(process, model, lambda: construct(ort))
        except Failure:
            _finish(exam, smoke)  # if the smoke model fails too, the model is not to blame
            raise
        _finish(exam, smoke)
        return session
    except Failure as failure:
        process.settle()
        raise Failure(exam.with_free_memory(failure.problem), exam.target) from failure.__cause__


def prove(
    process: Process, request: LibraryRequest, device_id: int, sess_options: SessionOptions | None
) -> None:
    """Every check, and no session."""
    on_gpu(process, request, device_id, lambda ort: None, model=b"", sess_options=sess_options)


def import_without_gpu(process: Process, request: LibraryRequest) -> tuple[Ort, Resolution]:
    # Whatever can be loaded is, as 1.27 needs the CUDA runtime even to be imported.
    loaded = libraries.preload(process, request, despite_problems=True)
    return providers.import_ort(loaded), loaded


def build(process: Process, model: str | bytes, construct: Callable[[], T]) -> T:
    """Construct a session for the user's model, and find the problem behind an exception."""
    try:
        return process.gate.alongside_others(construct)
    except Failure:
        raise
    except Exception as cause:
        said = str(cause)
        raise Failure(failures.recognise(said) or model_problem(model, said)) from cause


def _check_all_but_the_smoke_model(exam: Examination) -> Ort:
    request = exam.resolution.request
    # A server written in C may fork without telling Python, so the driver is asked too.
    if request in exam.device.checked and not exam.process.driver.is_forked():
        exam.target = exam.device.checked[request]
        _require(exam, [checks.IMPORT])
    else:
        if not exam.resolution.problems:
            head_start.import_numpy()
        _require(exam, checks.BEFORE_SMOKE_MODEL)
        exam.device.checked[request] = exam.target
    assert exam.ort is not None
    return exam.ort


def _finish(exam: Examination, smoke: bool) -> None:
    exam.process.settle()
    if smoke:
        _require(exam, [checks.SMOKE_MODEL])


def _require(exam: Examination, order: Iterable[Check]) -> None:
    for check in order:
        for problem in check.run(exam):
            if not is_waived(problem, os.environ):
                raise Failure(problem)
            warn(RuntimeWarning(waiver_note(problem)))
