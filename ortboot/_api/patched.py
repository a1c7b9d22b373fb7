"""What stands in for ONNX Runtime's functions under `patch`."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any, Iterator

from ortboot._api import fallback
from ortboot._api.explain import ExplainFailures, error_for
from ortboot._data.providers import CPU, CUDA, GPU_PROVIDERS, OPTIONS
from ortboot._errors import LIBRARY_CODES, Failure, log, warn
from ortboot._libraries.plan import LibraryRequest
from ortboot._ort import defaults, plugins, redirection
from ortboot._ort import sessions as ort_sessions
from ortboot._ort.model import name_of
from ortboot._ort.redirection import Call
from ortboot._ort.request import SessionRequest, entries_of
from ortboot._process import sessions, state
from ortboot._system.ort_install import installed_release

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Providers, Session, SessionOptions
    from ortboot._ort.sessions import Create
    from ortboot._process.patching import Function, PatchSettings

MAY_BE_TENSORRTS_FAULT = (*LIBRARY_CODES, "process-limit", "restart-needed", "cpu-fallback")


def creating(ort: Ort, original: Function) -> Function:
    @functools.wraps(original)
    def create(
        session: Session, providers: object, provider_options: object, *more: Any, **keywords: Any
    ) -> None:
        def call_original(names: object, values: object) -> None:
            original(session, names, values, *more, **keywords)

        settings = _settings_in_force()
        if settings is None:
            return call_original(providers, provider_options)
        call = _call_of(session, providers, provider_options)
        try:
            request = _redirect(ort, call, session._sess_options, settings)
        except Exception:
            session.disable_fallback()  # or the constructor would go on to the CPU
            raise
        if request is None:
            call_original(providers, provider_options)
        else:
            _Redirected(ort, session, call_original, call.model, settings).make(request)
        asked = ", ".join(call.names) or "no provider"
        log(f"{name_of(call.model)} asked for {asked}, and runs on {_place_of(session)}.")

    return create


def resetting(ort: Ort, original: Function) -> Function:
    """set_providers ends the old session first, which must not be lost to a GPU that then fails."""

    @functools.wraps(original)
    def reset(session: Session, providers: object, provider_options: object) -> None:
        process, settings = state.current(), _settings_in_force()
        if settings is not None:
            call = _call_of(session, providers, provider_options)
            if isinstance(providers, Iterator):  # which has now been used up
                providers = call.entries
            sess_options = session._sess_options_initial
            request = _redirect(ort, call, sess_options, settings)
            if request and not settings.may_fall_back:
                wanted = _libraries_for(request.without_tensorrt(), settings)
                with ExplainFailures(wanted):
                    number = sessions.choose_gpu(process, wanted, request.device)
                    sessions.prove(process, wanted, number, sess_options)
        original(session, providers, provider_options)

    return reset


def offering_cuda(original: Function) -> Function:
    """The plugin is registered only with the first session, as that starts the driver."""

    @functools.wraps(original)
    def get_available_providers() -> list[str]:
        offered = list(original())
        return offered if state.current().patch is None else list(dict.fromkeys([CUDA, *offered]))

    return get_available_providers


def _settings_in_force() -> PatchSettings | None:
    process = state.current()
    return None if process.gate.is_inside() else process.patch


def _call_of(session: Session, providers: object, provider_options: object) -> Call:
    path = session._model_path
    model = os.fsdecode(path) if path is not None else session._model_bytes or b""
    return Call(model, [] if providers is None else entries_of(providers), provider_options)


def _redirect(
    ort: Ort, call: Call, sess_options: SessionOptions | None, settings: PatchSettings
) -> SessionRequest | None:
    """What a call should ask for instead, or None to leave it alone."""
    if not call.entries and plugins.has_callers_providers(sess_options):
        return None
    if not redirection.is_for_the_gpu(call, settings.override_cpu):
        return None
    with ExplainFailures():
        known = {*ort.get_all_providers(), *ort.get_available_providers()}
        release = installed_release()
        request = redirection.request_for(call, settings.overrides, known, release)
        return defaults.added_to(request, release, sess_options)


def _libraries_for(request: SessionRequest, settings: PatchSettings) -> LibraryRequest:
    return LibraryRequest(settings.search_paths, request.cudnn, request.tensorrt)


def _place_of(session: Session) -> str:
    first = session.get_providers()[0]
    if first not in GPU_PROVIDERS:
        return first
    return f"{first} on GPU {ort_sessions.require_provider(session, first, None)}"


class _Redirected:
    """Someone else's session, on its way to the GPU."""

    def __init__(
        self, ort: Ort, session: Session, call: Create, model: str | bytes, settings: PatchSettings
    ) -> None:
        self._ort, self._session, self._call = ort, session, call
        self._model, self._settings = model, settings
        self._sess_options = session._sess_options  # which each attempt replaces with a copy

    def make(self, request: SessionRequest) -> None:
        self._session.disable_fallback()
        wanted = _libraries_for(request.without_tensorrt(), self._settings)
        with ExplainFailures(wanted):
            try:
                self._with_tensorrt_if_it_loads(request)
            except Failure as failure:
                if not self._settings.may_fall_back or fallback.is_pointless_after(failure):
                    raise
                self._without_the_gpu(request)
                fallback.announce(failure, wanted)

    def _with_tensorrt_if_it_loads(self, request: SessionRequest) -> None:
        """Libraries often list every provider that ONNX Runtime offers, installed or not."""
        try:
            self._on_the_gpu(request)
        except Failure as failure:
            if not request.tensorrt or failure.problem.code not in MAY_BE_TENSORRTS_FAULT:
                raise
            self._on_the_gpu(request.without_tensorrt())
            error = error_for(failure, _libraries_for(request, self._settings))
            warn(RuntimeWarning(f"Running on CUDA without TensorRT, because: {error}"))

    def _on_the_gpu(self, request: SessionRequest) -> None:
        process, wanted = state.current(), _libraries_for(request, self._settings)
        number = sessions.choose_gpu(process, wanted, request.device)
        request = request.on(number)

        def build(ort: Ort) -> None:
            self._create(sessions.recording(process, ort, self._sess_options), request.providers)

        sessions.on_gpu(
            process, wanted, number, build, model=self._model, sess_options=self._sess_options
        )
        sessions.hand_over(self._session, request, self._model)

    def _without_the_gpu(self, request: SessionRequest) -> None:
        """The library's other providers stay, as they would in plain ONNX Runtime."""
        others = {name: each for name, each in request.providers.items() if name not in OPTIONS}
        create = functools.partial(self._create, self._sess_options, others or {CPU: {}})
        process = state.current()
        sessions.build(process, self._ort, self._model, self._sess_options, create, on_gpu=False)

    def _create(self, sess_options: SessionOptions | None, providers: Providers) -> None:
        self._session._sess_options = sess_options
        ort_sessions.create(self._ort, self._session, self._call, providers)
        ort_sessions.verify(self._ort, self._session, providers)
