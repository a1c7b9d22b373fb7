"""Getting a session: a head start, the checks up to the first problem, and the session itself."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Callable, Iterable, NoReturn, TypeVar

from ortboot._data.providers import CPU
from ortboot._errors import Failure, Problem, is_waived, log, waiver_note, warn
from ortboot._libraries.plan import LibraryRequest, Resolution
from ortboot._ort import assignment, blame, failures, providers, streams
from ortboot._ort import sessions as ort_sessions
from ortboot._process import causes, checks, choice, head_start, libraries
from ortboot._process.checks import Check, Examination
from ortboot._process.interrupts import undisturbed
from ortboot._process.state import Process
from ortboot._system.ort_install import installed_release

if TYPE_CHECKING:
    from ortboot._gpu.devices import Device
    from ortboot._ort.protocols import Ort, Session, SessionOptions
    from ortboot._ort.request import SessionRequest

T = TypeVar("T")


def release(process: Process) -> tuple[int, ...]:
    """That of the ONNX Runtime which sessions will get."""
    if providers.is_imported():  # and so no file is read
        return installed_release()
    return undisturbed(process, installed_release)


def choose_gpu(process: Process, request: LibraryRequest, device: Device) -> int:
    """Its number. The checks that precede the driver's start still do, so that they keep order."""
    known = choice.settled(process, device)
    if known is not None:
        return known

    def check_and_choose() -> int:
        resolution = head_start.start(process, request, None, numpy_is_next=True)
        exam = Examination(process, resolution, device_id=0)
        try:
            if not resolution.problems:
                providers.import_numpy()
            _require(exam, checks.BEFORE_ANY_GPU)
            return choice.number_of(process, device, may_start_driver=True)
        except Failure as failure:
            _raise_in_context(failure, exam)

    return undisturbed(process, check_and_choose)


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
    begin = functools.partial(_begin, process, request, device_id, sess_options)
    # A later session has nothing left to read or import, and a thread would cost it 2 ms.
    exam = begin() if request in process.device(device_id).checked else undisturbed(process, begin)
    assert exam.ort is not None
    ort, session = exam.ort, None
    try:
        # Building comes before the smoke model, which would only queue behind the primers.
        try:
            session = build(process, ort, model, sess_options, lambda: construct(ort), on_gpu=True)
        except Failure:
            _finish(exam, smoke)  # if the smoke model fails too, the model is not to blame
            raise
        _finish(exam, smoke)
        return session
    except Failure as failure:
        session = None  # or the error's traceback would keep it, and its memory on the GPU
        _raise_in_context(failure, exam)


def recording(
    process: Process, ort: Ort, sess_options: SessionOptions | None
) -> SessionOptions | None:
    """The options for a session that is to be passed to `hand_over`."""
    with process.lock:  # threads may share them, and ONNX Runtime reads them without the GIL
        return assignment.recording(ort, sess_options)


def hand_over(session: Session, request: SessionRequest, model: str | bytes) -> None:
    """The last steps for a session that has passed every check."""
    streams.keep_alive(session, request.streams)
    warning = assignment.slow_model_warning(session, model)
    if warning:
        warn(warning)


def on_cpu(
    process: Process,
    request: LibraryRequest,
    model: str | bytes,
    sess_options: SessionOptions | None,
) -> Session:
    ort = undisturbed(process, lambda: import_for_the_cpu(process, request))

    def construct() -> Session:
        return ort_sessions.construct(ort, model, sess_options, {CPU: {}})

    return build(process, ort, model, sess_options, construct, on_gpu=False)


def prove(
    process: Process,
    request: LibraryRequest,
    device_id: int,
    sess_options: SessionOptions | None,
    smoke: bool = True,
) -> None:
    """Every check, and no session."""
    on_gpu(
        process,
        request,
        device_id,
        lambda ort: None,
        model=b"",
        sess_options=sess_options,
        smoke=smoke,
    )


def import_for_the_cpu(process: Process, request: LibraryRequest) -> Ort:
    """Loads no more than the import takes: any other library may be why the GPU has failed."""
    return providers.import_ort(libraries.load_for_import(process, request))


def import_for_any_session(process: Process, request: LibraryRequest) -> tuple[Ort, Resolution]:
    """Loads whatever can be loaded, and leaves the GPU alone."""
    head_start.load_beside_numpy(process, request)
    loaded = libraries.preload(process, request, despite_problems=True)
    return providers.import_ort(loaded), loaded


def build(
    process: Process,
    ort: Ort,
    model: str | bytes,
    sess_options: SessionOptions | None,
    construct: Callable[[], T],
    *,
    on_gpu: bool,
) -> T:
    """Construct a session for the user's model, and find the problem behind an exception.

    This is done in the caller's own thread, whose GPU and denormal mode ONNX Runtime sets.
    """
    try:
        return process.gate.alongside_others(construct)
    except Failure as failure:
        _let_go_of_sessions(failure)
        raise
    except Exception as cause:
        if not failures.is_its_own(cause):
            raise
        _let_go_of_sessions(cause)
        said = failures.text_of(cause)

        def find() -> Problem:
            return blame.problem_behind(said, ort, model, sess_options, on_gpu)

        raise Failure(undisturbed(process, lambda: process.gate.alongside_others(find))) from cause


def _begin(
    process: Process, request: LibraryRequest, device_id: int, sess_options: SessionOptions | None
) -> Examination:
    """The head start, and every check but the smoke model."""
    resolution = head_start.start(process, request, device_id, numpy_is_next=True)
    exam = Examination(process, resolution, device_id, sess_options)
    try:
        # A server written in C may fork without telling Python, so the driver is asked too.
        if request in exam.device.checked and not process.driver.is_forked():
            exam.target = exam.device.checked[request]
            exam.ort = providers.import_ort(resolution)
            _require(exam, [checks.CONTEXT])
        else:
            if not resolution.problems:
                providers.import_numpy()  # half of ORT's import, and it needs no library
            _require(exam, checks.BEFORE_SMOKE_MODEL)
            exam.device.checked[request] = exam.target
    except Failure as failure:
        _raise_in_context(failure, exam)
    return exam


def _finish(exam: Examination, smoke: bool) -> None:
    process = exam.process
    if smoke and not exam.device.has_passed(conv=exam.resolution.request.cudnn, here=True):
        # Primers that are still at work are no danger, as neither side captures a stream. Any
        # that have ended give their memory back first.
        if not process.driver_jobs.is_busy():
            process.settle()
        undisturbed(process, lambda: _require(exam, [checks.SMOKE_MODEL]))
    process.settle()


def _let_go_of_sessions(exception: BaseException) -> None:
    """A traceback keeps its frames' variables, and an error or a warning may be kept for long."""
    import traceback

    traceback.clear_frames(exception.__traceback__)


def _raise_in_context(failure: Failure, exam: Examination) -> NoReturn:
    _let_go_of_sessions(failure)
    if failure.__cause__:
        _let_go_of_sessions(failure.__cause__)
    try:
        exam.process.settle()
    except Failure as hang:  # the failure that came first stands
        log(str(hang))
    problem = undisturbed(exam.process, lambda: causes.in_context(failure.problem, exam))
    raise Failure(problem, exam.target) from failure.__cause__


def _require(exam: Examination, order: Iterable[Check]) -> None:
    for check in order:
        for problem in check.run(exam):
            if not is_waived(problem, os.environ):
                raise Failure(problem)
            warn(RuntimeWarning(waiver_note(problem)))
