"""The path of a session: check the libraries and the GPU, then construct it and validate it."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Callable, Iterable, Sequence, TypeVar

from ortboot._data.providers import CPU, CUDA, GPU_PROVIDERS
from ortboot._errors import Failure, Problem, is_waived, log, printable, waiver_note, warn
from ortboot._gpu import devices, driver
from ortboot._gpu.target import Gpu, Target, this_python
from ortboot._libraries import compatibility, load, restart
from ortboot._libraries.plan import LibraryRequest, Resolution
from ortboot._ort import construct, failures, runtime, settings
from ortboot._ort.model import describe
from ortboot._ort.request import SessionRequest
from ortboot._session import causes, head_start, slow_model, smoke, state

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Session

T = TypeVar("T")
# `create_session`, `patch` and the doctor differ only in this step, which makes the session.
Constructor = Callable[["Ort", SessionRequest], T]


def open_on_gpu(request: SessionRequest, constructor: Constructor[T]) -> T:
    """Check the libraries, the driver and the GPU, then construct a session and validate it.

    The constructor is called in this thread, whose GPU and denormal mode ONNX Runtime sets.

    Raises:
        Failure: The first problem in the order of the checks, which is the root cause.
    """
    resolution = load.reserve(request.libraries)
    _require(resolution.problems)

    target = None
    try:
        with head_start.running(resolution, devices.known_number(request.device)):
            runtime.import_numpy()  # This is half of ONNX Runtime's import, and needs no library.
            resolution = load.load(resolution)
            _require(resolution.problems)
            ort = runtime.import_ort(resolution)

            target = _check_gpu(ort, resolution, request.device)
            request = request.on_gpu(devices.number_of(request.device))
            return _construct_and_validate(ort, request, constructor)
    except Failure as failure:
        failures.release_frames(failure)
        target = failure.target or target
        problem = causes.in_context(failure.problem, request, resolution, target)
        raise Failure(problem, target) from failure.__cause__


def open_on_cpu(request: SessionRequest) -> Session:
    """Create a session on the request's providers other than CUDA, which is to say on the CPU."""
    return call_constructor(import_for_cpu(request.libraries), request.without_cuda(), new_session)


def open_with_own_providers(request: SessionRequest, *, on_any_gpu: bool) -> Session:
    """Create a session on the providers that the caller has added to its SessionOptions.

    Those cannot be read beforehand, and need not include CUDA. So the session comes first, and it
    then gets the checks that suit the providers that it turns out to have.
    """
    ort, loaded = import_for_any_session(request.libraries)
    device_id = None if on_any_gpu else devices.number_of(request.device, may_start_driver=True)
    session = call_constructor(ort, request._replace(providers={}), new_session)

    active = session.get_providers()
    is_on_cpu = active[0] == CPU
    if not is_on_cpu and any(name in GPU_PROVIDERS for name in active):
        device_id = construct.require_gpu_provider(session, device_id)
    # If CUDA was among the providers and has been dropped, the checks find out why. They know
    # nothing of a plugin that only the caller has.
    if (is_on_cpu or CUDA in active) and (loaded.ort.provider or loaded.ort.cuda_plugin):
        check_gpu(request.on_gpu(device_id or 0))
    if is_on_cpu:
        summary = "The providers of sess_options put the session on the CPU."
        raise Failure(Problem("cpu-fallback", summary))
    return session


def check_gpu(request: SessionRequest) -> None:
    """Run every check of `open_on_gpu`, with no session for a model of the caller's."""
    open_on_gpu(request, lambda ort, request: None)


def check_driver(resolution: Resolution, device: devices.DeviceChoice | None) -> Target:
    """Start the driver, and check that it and a GPU suit the libraries. This makes no context.

    With no device, any one of the GPUs will do.
    """
    target = this_python(resolution.host)._replace(driver=driver.info())
    _require(compatibility.driver_problems(resolution, target), target)

    gpus = devices.list_gpus()
    if device is None:
        device = _first_gpu_that_suits(resolution, target, gpus)
    device_id = devices.number_of(device)
    if device_id >= len(gpus):
        raise Failure(compatibility.no_such_gpu(device_id, gpus, os.environ))
    target = target.with_gpus(gpus, device_id)
    _require(compatibility.gpu_problems(resolution, target), target)
    return target


def import_for_any_session(libraries: LibraryRequest) -> tuple[Ort, Resolution]:
    """Load whatever libraries can be loaded and import ONNX Runtime, but leave the GPU alone."""
    head_start.load_beside_numpy(load.reserve(libraries))
    loaded = load.preload(libraries, despite_problems=True)
    return runtime.import_ort(loaded), loaded


@functools.lru_cache(maxsize=None)  # An import lasts, whereas the search would be made anew.
def import_for_cpu(libraries: LibraryRequest) -> Ort:
    """Import ONNX Runtime, with only the libraries that its import cannot do without.

    Any other would take time and memory, and may be the very reason why the GPU failed.
    """
    return runtime.import_ort(load.load_for_import(libraries))


def report_place(session: Session, model: str | bytes, asked: Iterable[str]) -> Session:
    """Log where a session runs, and return it. Under `ortboot run -v`, say so on stderr too."""
    place = session.get_providers()[0]
    if place in GPU_PROVIDERS:
        place += f" on GPU {construct.require_provider(session, place, None)}"
    line = f"{describe(model)} asked for {', '.join(asked) or 'no provider'}, and runs on {place}."
    log(line)
    if settings.of_run and settings.of_run.verbose:
        print(f"ortboot: {printable(line)}", file=sys.stderr, flush=True)
    return session


def new_session(ort: Ort, request: SessionRequest) -> Session:
    """Construct an InferenceSession for a request. This is the usual constructor."""
    sess_options = slow_model.enable_record(ort, request.sess_options)
    return construct.session(ort, request.model, sess_options, request.providers)


def call_constructor(ort: Ort, request: SessionRequest, constructor: Constructor[T]) -> T:
    """Call a constructor, and turn an exception of ONNX Runtime's into the problem behind it."""
    with state.gate.shared():
        try:
            return failures.retry_during_capture(constructor, ort, request)
        except Failure as failure:
            failures.release_frames(failure)
            raise
        except Exception as error:
            if not failures.is_from_ort(error):
                raise
            failures.release_frames(error)
            raise Failure(causes.of_failed_session(error, ort, request)) from error


def _check_gpu(ort: Ort, resolution: Resolution, device: devices.DeviceChoice) -> Target:
    """Check that the driver and a GPU suit the libraries, and that ONNX Runtime offers CUDA."""
    device_id = devices.known_number(device)
    if device_id is not None and resolution.request in state.record_of(device_id).checked:
        _require(
            driver.liveness_problems(device_id)
        )  # Only this can have changed since the last session.
        return state.record_of(device_id).checked[resolution.request]

    _require(restart.problems(resolution.ort))
    target = check_driver(resolution, device)
    device_id = devices.number_of(device)
    devices.start_gpu(device_id)
    _require(driver.liveness_problems(device_id))
    runtime.require_cuda(ort, resolution.ort, device_id)

    log(f"using {target.gpu}")
    state.record_of(device_id).checked[resolution.request] = target
    return target


def _first_gpu_that_suits(resolution: Resolution, target: Target, gpus: Sequence[Gpu]) -> int:
    """Return the number of the first GPU for which the libraries have code, or else 0."""
    for gpu in gpus:
        if not compatibility.gpu_problems(resolution, target.with_gpus(gpus, gpu.id)):
            return gpu.id
    return 0


def _construct_and_validate(ort: Ort, request: SessionRequest, constructor: Constructor[T]) -> T:
    """Construct the session, and then run the smoke model, whose error counts for more.

    In the other order, the smoke model would only wait for the head start's work.
    """
    try:
        session = call_constructor(ort, request, constructor)
    except Failure as failure:
        # If the smoke model fails too, the caller's model is not to blame.
        if request.validate and not failures.is_capture_conflict(failure.__cause__):
            smoke.validate_once(ort, request)
        raise
    if request.validate:
        head_start.finish_if_done()  # This gives its memory back before the smoke model takes some.
        smoke.validate_once(ort, request)
    return session


def _require(problems: Iterable[Problem], target: Target | None = None) -> None:
    """Raise the first problem that the user has not waived, and warn of each waived one."""
    for problem in problems:
        if not is_waived(problem, os.environ):
            raise Failure(problem, target)
        warn(RuntimeWarning(waiver_note(problem)))
