"""`create_session` and the smaller public functions around it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal

from ortboot._api.explain import ExplainFailures, error_for
from ortboot._api.preload import preload
from ortboot._cuda import liveness
from ortboot._errors import FallbackWarning
from ortboot._facts.providers import CPU, CUDA, TENSORRT
from ortboot._facts.releases import FIRST_WITH_OPTIONS_IN_PROVIDERS
from ortboot._log import log, warn
from ortboot._machine import limits
from ortboot._machine.ort_install import installed_release
from ortboot._ort import defaults
from ortboot._ort import providers as ort_providers
from ortboot._ort import request as requests
from ortboot._ort.model import as_source
from ortboot._ort.options import device_number
from ortboot._ort.sessions import construct, require_provider
from ortboot._plan.resolution import LibraryRequest
from ortboot._problem import Failure, bad_option
from ortboot._process import head_start, libraries, sessions, state
from ortboot._process.interrupts import may_be_from_a_handler, undisturbed

if TYPE_CHECKING:
    import onnx
    import onnxruntime

    from ortboot._ort.protocols import Ort, Session
    from ortboot._plan.resolution import Paths

CALLERS_FAULT = ("bad-option", "bad-model")  # the CPU would fare no better


def create_session(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    device_id: int | None = None,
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
        _check_arguments(fallback, validate, sess_options)
        process, source = state.current(), as_source(model)
        given = requests.collect(providers, provider_options)
        release = _release()
        request = requests.build(given, device_id, tensorrt, release)
        request = defaults.added_to(request, release, sess_options)
        wanted = LibraryRequest.from_arguments(search_paths, request.cudnn, request.tensorrt)

    def build(ort: Ort) -> Session:
        options = sessions.recording(process, ort, sess_options)
        return construct(ort, source, options, request.providers)

    with ExplainFailures(wanted):
        try:
            if validate == "isolated" or (process.child_has_crashed and (validate or fallback)):
                from ortboot._process import isolation

                isolation.prove_in_child(process, wanted, request.device_id)
            session = sessions.on_gpu(
                process,
                wanted,
                request.device_id,
                build,
                model=source,
                sess_options=sess_options,
                smoke=bool(validate),
            )
        except Failure as failure:
            if fallback is None or failure.problem.code in CALLERS_FAULT:
                raise
            return _fall_back(failure, wanted, source, sess_options)
        sessions.hand_over(session, request, source)
        return session


def provider_options(device_id: int = 0, **options: object) -> dict[str, str]:
    """CUDA options, checked and in the installed ONNX Runtime's spelling. Needs no GPU."""
    with ExplainFailures():
        return _cuda_request(device_id, options).providers[CUDA]


def providers(device_id: int = 0, **options: object) -> list[Any]:
    """Preload, and return a `providers` argument for a library that creates its own session."""
    with ExplainFailures():
        request, release = _cuda_request(device_id, options), _release()
        bare = request.providers[CUDA] == {"device_id": "0"}
        if not bare and release and release < FIRST_WITH_OPTIONS_IN_PROVIDERS:
            summary = "ONNX Runtime 1.6 takes no options in providers; see provider_options()."
            raise bad_option(summary)
        preload(cudnn=request.cudnn)
        return [CUDA if bare else (CUDA, request.providers[CUDA]), CPU]


def require_gpu(session: onnxruntime.InferenceSession, device_id: int | None = None) -> None:
    """Raise unless a session is on the GPU, on that one if given, and the GPU still answers.

    Quick enough for a liveness probe, and safe while other threads run the session.
    """
    with ExplainFailures():
        if not hasattr(session, "get_providers"):
            kind = type(session).__name__
            raise bad_option(f"require_gpu needs an InferenceSession, not {kind}.")
        device = None if device_id is None else device_number(device_id)
        provider = TENSORRT if TENSORRT in session.get_providers() else CUDA
        device = require_provider(session, provider, device)
        process = state.current()
        driver = process.driver
        if driver.library is not None or undisturbed(process, driver.open_if_loaded):
            problem = liveness.problem(driver, device)
            if problem:
                raise Failure(problem)


def is_available(device_id: int = 0) -> bool:
    """Whether the smoke model runs on that GPU. Safe before `fork` where there can be a child.

    A fault gives False, not an error. A mistake in the argument or a variable also warns.
    """
    try:
        from ortboot._process import isolation

        isolation.require_available(state.current(), device_number(device_id))
    except Exception as raised:
        is_ours = isinstance(raised, Failure) or limits.from_exception(raised)
        if not is_ours and may_be_from_a_handler(raised):
            raise
        if isinstance(raised, Failure) and raised.problem.code == "bad-option":
            warn(RuntimeWarning(f"is_available() is False, because: {raised}"))
        log(f"GPU {device_id!r} is not available: {raised}")
        return False
    return True


def warm_up(device_id: int = 0) -> None:
    """Start the driver and load the libraries in the background; errors come with the session."""
    with ExplainFailures():
        process, device = state.current(), device_number(device_id)
        undisturbed(process, lambda: head_start.warm_up(process, device))


def _check_arguments(fallback: object, validate: object, sess_options: object) -> None:
    if fallback not in (None, "cpu"):
        raise bad_option(f"fallback must be None or 'cpu', not {fallback!r}.")
    if validate not in (True, False, "isolated"):
        raise bad_option(f"validate must be True, False or 'isolated', not {validate!r}.")
    if sess_options is not None and not hasattr(sess_options, "graph_optimization_level"):
        raise bad_option(f"sess_options must be onnxruntime.SessionOptions, not {sess_options!r}.")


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
    error = error_for(failure, wanted)
    warn(FallbackWarning(f"Running on the CPU, because: {error}", cause=error))
    return session


def _release() -> tuple[int, ...]:
    if ort_providers.is_imported():  # and so no file is read
        return installed_release()
    return undisturbed(state.current(), installed_release)


def _cuda_request(device_id: int, options: dict[str, object]) -> requests.SessionRequest:
    release = _release()
    given = requests.collect([(CUDA, options)], None)
    request = requests.build(given, device_id, tensorrt=False, release=release)
    if not release:  # no spelling can be right for an ONNX Runtime that is not there
        for problem in libraries.resolve(state.current(), LibraryRequest()).problems:
            if problem.code in ("ort-missing", "ort-conflict", "process-limit"):
                raise Failure(problem)
    return request
