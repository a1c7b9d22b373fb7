"""`create_session` and the smaller public functions around it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal

from ortboot._api import fallback as fallbacks
from ortboot._api.explain import ExplainFailures
from ortboot._cuda import liveness
from ortboot._errors import Failure, bad_option, log, warn
from ortboot._libraries.plan import LibraryRequest
from ortboot._ort import defaults, plugins
from ortboot._ort import providers as ort_providers
from ortboot._ort import request as requests
from ortboot._ort.model import as_source
from ortboot._ort.options import as_device
from ortboot._ort.sessions import construct, require_a_gpu
from ortboot._process import choice, head_start, preset, sessions, state
from ortboot._process.interrupts import may_be_from_a_handler, undisturbed
from ortboot._system import limits

if TYPE_CHECKING:
    import onnx
    import onnxruntime

    from ortboot._gpu.devices import DeviceId
    from ortboot._libraries.plan import Paths
    from ortboot._ort.protocols import Ort, Session


def create_session(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    device_id: DeviceId | None = None,
    *,
    provider_options: Any = None,
    providers: Any = None,
    sess_options: onnxruntime.SessionOptions | None = None,
    fallback: Literal["cpu"] | None = None,
    validate: bool | Literal["isolated"] = True,
    tensorrt: bool = False,
    search_paths: Paths = (),
) -> onnxruntime.InferenceSession:
    """Return a session that is on the GPU with the options given, or raise an OrtbootError.

    `fallback="cpu"` gives a CPU session and a FallbackWarning instead. `validate` runs a smoke
    model once per device: True in this process, "isolated" in a child first, False not at all.
    """
    with ExplainFailures():
        may_fall_back = fallbacks.is_allowed(fallback)
        _check_arguments(validate, sess_options)
        process, source = state.current(), as_source(model)
        given = requests.collect(providers, provider_options)
        release = sessions.release(process)
        request = requests.build(given, device_id, tensorrt, release)
        request = defaults.added_to(request, release, sess_options)
        wanted = LibraryRequest.from_arguments(search_paths, request.cudnn, request.tensorrt)
    # As in ONNX Runtime, providers that are named in the call count for more than those of options.
    names_providers = providers is not None or bool(provider_options) or tensorrt
    isolated = validate == "isolated" or (process.child_has_crashed and (validate or may_fall_back))
    smoke = bool(validate)

    with ExplainFailures(wanted):
        try:
            if sess_options and plugins.has_callers_providers(sess_options) and not names_providers:
                device = None if device_id is None else request.device
                session = preset.session(process, wanted, device, source, sess_options, smoke=smoke)
            else:
                if isolated:
                    from ortboot._process import isolation

                    isolation.prove_in_child(process, wanted, request.device)
                session = _on_cuda(request, wanted, source, sess_options, smoke)
        except Failure as failure:
            if not may_fall_back or fallbacks.is_pointless_after(failure):
                raise
            return _fall_back(failure, wanted, source, sess_options)
        sessions.hand_over(session, request, source)
        return session


def require_gpu(session: onnxruntime.InferenceSession, device_id: DeviceId | None = None) -> None:
    """Raise unless a session is on the GPU, on that one if given, and the GPU still answers.

    Quick enough for a liveness probe, and safe while other threads run the session.
    """
    with ExplainFailures():
        if not hasattr(session, "get_providers"):
            kind = type(session).__name__
            raise bad_option(f"require_gpu needs an InferenceSession, not {kind}.")
        process = state.current()
        device = None if device_id is None else choice.number_of(process, as_device(device_id))
        device = require_a_gpu(session, device)
        driver = process.driver
        if driver.library is not None or undisturbed(process, driver.open_if_loaded):
            problem = liveness.problem(driver, device)
            if problem:
                raise Failure(problem)


def is_available(device_id: DeviceId = 0) -> bool:
    """Whether the smoke model runs on that GPU. Safe before `fork` where there can be a child.

    A fault gives False, not an error. A mistake in the argument or a variable also warns.
    """
    try:
        from ortboot._process import isolation

        process = state.current()
        isolation.require_available(process, choice.number_of(process, as_device(device_id)))
    except Exception as raised:
        is_ours = isinstance(raised, Failure) or limits.from_exception(raised)
        if not is_ours and may_be_from_a_handler(raised):
            raise
        if isinstance(raised, Failure) and raised.problem.code == "bad-option":
            warn(RuntimeWarning(f"is_available() is False, because: {raised}"))
        log(f"GPU {device_id!r} is not available: {raised}")
        return False
    return True


def warm_up(device_id: DeviceId = 0) -> None:
    """Start the driver and load the libraries in the background; errors come with the session."""
    with ExplainFailures():
        process = state.current()
        number = choice.settled(process, as_device(device_id))
        undisturbed(process, lambda: head_start.warm_up(process, number))


def _check_arguments(validate: object, sess_options: object) -> None:
    if validate not in (True, False, "isolated"):
        raise bad_option(f"validate must be True, False or 'isolated', not {validate!r}.")
    if sess_options is not None and not hasattr(sess_options, "graph_optimization_level"):
        raise bad_option(f"sess_options must be onnxruntime.SessionOptions, not {sess_options!r}.")


def _on_cuda(
    request: requests.SessionRequest,
    wanted: LibraryRequest,
    model: str | bytes,
    sess_options: onnxruntime.SessionOptions | None,
    smoke: bool,
) -> Session:
    process = state.current()
    number = sessions.choose_gpu(process, wanted, request.device)

    def build(ort: Ort) -> Session:
        options = sessions.recording(process, ort, sess_options)
        return construct(ort, model, options, request.on(number).providers)

    return sessions.on_gpu(
        process, wanted, number, build, model=model, sess_options=sess_options, smoke=smoke
    )


def _fall_back(
    failure: Failure,
    wanted: LibraryRequest,
    model: str | bytes,
    sess_options: onnxruntime.SessionOptions | None,
) -> onnxruntime.InferenceSession:
    process = state.current()
    if failure.problem.code == "crashed" and not ort_providers.is_imported():
        from ortboot._process import isolation

        if not isolation.cpu_works_in_child(process, wanted):
            raise failure
    session = sessions.on_cpu(process, wanted, model, sess_options)
    fallbacks.announce(failure, wanted)
    return session
