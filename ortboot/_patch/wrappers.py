"""Changing the class InferenceSession, so that its sessions are opened as ortboot's own are.

Two private methods are replaced. In every release they lie beneath the constructor and
`set_providers`, and get the final arguments, whoever has wrapped those. Changing the class itself
also reaches its subclasses, and names that were imported earlier. The methods that run a session
are wrapped too, for the sake of subclasses that override them.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple, cast

from ortboot import _fallback
from ortboot._advice.explain import ExplainFailures, error_for
from ortboot._data.providers import CUDA
from ortboot._errors import LIBRARY_CODES, Failure, warn
from ortboot._inference import attach
from ortboot._ort import construct, settings
from ortboot._ort import request as requests
from ortboot._ort.model import source_of
from ortboot._patch import redirect
from ortboot._session import create, slow_model, state
from ortboot._system.ort_install import installed_release

if TYPE_CHECKING:
    from ortboot._libraries.plan import Resolution
    from ortboot._ort.protocols import Ort, Session, SessionOptions
    from ortboot._ort.request import SessionRequest
    from ortboot._ort.settings import Settings
    from ortboot._types import Fallback

    Function = Callable[..., Any]

CODES_THAT_TENSORRT_CAN_CAUSE = (*LIBRARY_CODES, "process-limit", "restart-needed", "cpu-fallback")
NO_SESSION_ON_GPU = "Sessions cannot use the GPU"


class Replacement(NamedTuple):
    """A function of a class or a module that has been replaced."""

    owner: object
    wrapper: Function
    original: Function


# A forked child keeps the patch, as it has the same patched class, and gets a new lock.
_lock = threading.RLock()
_replacements: dict[str, Replacement] = {}


def install(chosen: Settings) -> None:
    """Import ONNX Runtime, and have its sessions follow these settings from now on."""
    with ExplainFailures(chosen.libraries):
        if _fallback.rules_out_gpu(chosen):
            ort, offers_plugin = create.import_for_cpu(chosen.libraries), False
        else:
            ort, loaded = create.import_for_any_session(chosen.libraries)
            offers_plugin = loaded.ort.uses_plugin
            _report_problems(loaded, chosen.fallback)

    with _lock:
        settings.current = chosen
        session_class = construct.own_class(ort)
        _replace(session_class, "_create_inference_session", _wrap_create, ort)
        _replace(session_class, "_reset_session", _wrap_reset, ort)
        for name, owner in itertools.product(attach.METHODS, session_class.__mro__):
            if name in vars(owner):
                _replace(owner, name, functools.partial(_wrap_method, name), ort)
        if offers_plugin:
            _replace(ort, "get_available_providers", _wrap_available_providers, ort)


def uninstall() -> None:
    """Forget the settings, and put ONNX Runtime's own functions back."""
    with _lock:
        settings.current = None
        for name, (owner, wrapper, original) in list(_replacements.items()):
            # If other code has wrapped ours in turn, ours has to stay, and passes calls through.
            if getattr(owner, name) is wrapper:
                del _replacements[name]
                setattr(owner, name, original)


def _report_problems(loaded: Resolution, fallback: Fallback | None) -> None:
    """Report a fault of the files now, as a library that sees no CUDA may never ask for it."""
    if not loaded.problems:
        return
    failure = Failure(loaded.problems[0])
    if fallback:
        _fallback.announce(fallback, failure, loaded.request, NO_SESSION_ON_GPU)
    elif settings.of_run and loaded.blocking_problems:
        raise failure  # `ortboot run` could not see this Python's files before it started.
    else:
        warn(RuntimeWarning(f"{NO_SESSION_ON_GPU}: {error_for(failure, loaded.request)}"))


def _replace(owner: object, name: str, wrap: Callable[[Ort, Function], Function], ort: Ort) -> None:
    if name not in _replacements:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(wrap(ort, original))
        _replacements[name] = Replacement(owner, wrapper, original)
        setattr(owner, name, wrapper)


def _wrap_create(ort: Ort, original: Function) -> Function:
    """Return the replacement for `_create_inference_session`."""

    def create_session(
        session: Session, providers: object, provider_options: object, *more: Any, **keywords: Any
    ) -> None:
        chosen = _settings_in_force()
        if chosen is None:
            original(session, providers, provider_options, *more, **keywords)
            return
        plain = construct.plain_view(ort, session)

        def initialize(ort: Ort, request: SessionRequest) -> Session:
            if request.model is not call.model:  # An .ort model has been converted.
                plain._model_path, plain._model_bytes = None, cast("bytes", request.model)
            # Each attempt leaves a copy of the options here, with its providers added to it.
            plain._sess_options = slow_model.enable_record(ort, request.sess_options)
            original(session, *construct.provider_lists(ort, request.providers), *more, **keywords)
            construct.verify(ort, plain, request.providers)
            return session

        call = _call_of(plain, providers, provider_options, plain._sess_options)
        try:
            request = _request_for(ort, call, chosen)
        except Exception:
            plain.disable_fallback()  # Otherwise the constructor would go on to the CPU.
            raise
        if request is None:
            original(session, providers, provider_options, *more, **keywords)
        else:
            plain.disable_fallback()
            _open(ort, request, initialize, chosen.fallback)
        create.report_place(plain, call.model, call.names)

    return create_session


def _wrap_reset(ort: Ort, original: Function) -> Function:
    """Return the replacement for `_reset_session`, which `set_providers` calls.

    That ends the old session first, which must not be lost to a GPU that then fails.
    """

    def reset_session(session: Session, providers: object, provider_options: object) -> None:
        chosen = _settings_in_force()
        if chosen is not None:
            call = _call_of(session, providers, provider_options, session._sess_options_initial)
            if isinstance(providers, Iterator):  # It has just been used up.
                providers = call.providers
            request = _request_for(ort, call, chosen)
            if request and CUDA in request.providers and not chosen.fallback:
                request = request.without_tensorrt()
                with ExplainFailures(request.libraries):
                    create.check_gpu(request)
        original(session, providers, provider_options)

    return reset_session


def _wrap_method(name: str, ort: Ort, original: Function) -> Function:
    """Return a replacement for a method such as `run`, which asks the session's runner first."""

    def method(session: Session, /, *arguments: Any, **keywords: Any) -> Any:
        runners_method = attach.runners_method(session, name)
        if runners_method:
            return runners_method(*arguments, **keywords)
        return original(session, *arguments, **keywords)

    return method


def _wrap_available_providers(ort: Ort, original: Function) -> Function:
    """Return a function that offers CUDA before the first session has registered its plugin."""

    def get_available_providers() -> list[str]:
        offered = list(original())
        return offered if settings.current is None else list(dict.fromkeys([CUDA, *offered]))

    return get_available_providers


def _settings_in_force() -> Settings | None:
    """Return the settings, or None after `unpatch` and for a session of ortboot's own."""
    return None if state.gate.is_inside() else settings.current


def _call_of(
    session: Session,
    providers: object,
    provider_options: object,
    sess_options: SessionOptions | None,
) -> redirect.Call:
    entries = [] if providers is None else requests.entries_of(providers)
    return redirect.Call(source_of(session), entries, provider_options, sess_options)


def _request_for(ort: Ort, call: redirect.Call, chosen: Settings) -> SessionRequest | None:
    """Return what a library's call should ask for instead, or None to leave the call alone."""
    if not redirect.is_for_the_gpu(call, chosen):
        return None
    known_providers = {*ort.get_all_providers(), *ort.get_available_providers()}
    with ExplainFailures():
        use_cuda = not _fallback.skips_gpu(chosen.fallback)
        return redirect.request_for(call, chosen, known_providers, installed_release(), use_cuda)


def _open(
    ort: Ort,
    request: SessionRequest,
    initialize: create.Constructor[Session],
    fallback: Fallback | None,
) -> None:
    """Put a library's session on its device or, if that is allowed, on its other providers."""
    libraries = request.without_tensorrt().libraries
    with ExplainFailures(libraries):
        if CUDA not in request.providers:
            create.call_constructor(ort, request, initialize)
            return
        try:
            _open_with_tensorrt_if_it_loads(request, initialize)
        except Failure as failure:
            if not _fallback.is_allowed(fallback, failure):
                raise
            create.call_constructor(ort, request.without_cuda(), initialize)
            _fallback.announce(fallback, failure, libraries)


def _open_with_tensorrt_if_it_loads(
    request: SessionRequest, initialize: create.Constructor[Session]
) -> None:
    """Do without a TensorRT that fails, as libraries often list it whether or not it is there."""
    try:
        attach.open_on_gpu(request, initialize)
    except Failure as failure:
        may_be_at_fault = failure.problem.code in CODES_THAT_TENSORRT_CAN_CAUSE
        if not (request.libraries.tensorrt and may_be_at_fault):
            raise
        attach.open_on_gpu(request.without_tensorrt(), initialize)
        error = error_for(failure, request.libraries)
        warn(RuntimeWarning(f"Running on CUDA without TensorRT, because: {error}"))


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
