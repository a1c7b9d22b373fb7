"""`patch` and `unpatch`: the same checks for sessions that other libraries create."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
from typing import TYPE_CHECKING, Any, Mapping

from ortboot._api.explain import ExplainFailures, error_for, errors_for
from ortboot._facts.providers import CPU, CUDA, OPTIONS
from ortboot._log import warn
from ortboot._machine.ort_install import installed_release
from ortboot._ort import defaults
from ortboot._ort import request as requests
from ortboot._ort.options import device_number
from ortboot._ort.request import SessionRequest
from ortboot._ort.sessions import configure
from ortboot._plan.resolution import LibraryRequest
from ortboot._problem import LIBRARY_CODES, Failure
from ortboot._process import patching, sessions, state
from ortboot._process.interrupts import undisturbed
from ortboot._process.patching import Method, PatchSettings

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Session, SessionOptions

# Providers that take no node from the CPU, so that listing one is no choice of hardware.
NO_ACCELERATOR = (CPU, "AzureExecutionProvider")
MAY_BE_TENSORRTS_FAULT = (*LIBRARY_CODES, "process-limit", "restart-needed", "cpu-fallback")


def patch(device_id: int | None = None, *, override_cpu: bool = False) -> None:
    """Give every InferenceSession in this process the checks of `create_session`.

    For applications only. A `device_id` overrides the one that a library asks for, and
    `override_cpu` also moves sessions that asked for the CPU.
    """
    with ExplainFailures():
        device = None if device_id is None else device_number(device_id)
        process = state.current()
        ort, loaded = undisturbed(process, lambda: sessions.import_for_any_session(process))
        # Seeing no CUDA on offer, many libraries would ask for the CPU and never meet the error.
        if loaded.problems:
            warn(RuntimeWarning(f"Sessions cannot use the GPU: {errors_for(loaded.problems)[0]}"))
        settings = PatchSettings(device, bool(override_cpu))
        patching.apply(process, settings, ort.InferenceSession, _wrap)


def unpatch() -> None:
    """Undo `patch`. Sessions that exist stay as they are."""
    patching.undo(state.current())


def _wrap(name: str, original: Method) -> Method:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(session: Session, *args: Any, **kwargs: Any) -> None:
        process = state.current()
        settings = process.patch
        if settings is None or process.gate.is_inside():
            return original(session, *args, **kwargs)
        with ExplainFailures():
            bound = signature.bind(session, *args, **kwargs)
            request = _redirect(bound.arguments, settings)
            if request is None:
                return original(session, *args, **kwargs)
        call = _Call(session, original, bound, is_constructor=name == "__init__")
        with ExplainFailures(_libraries_for(request.without_tensorrt())):
            return _with_tensorrt_if_it_loads(call, request)

    return wrapper


def _redirect(arguments: Mapping[str, Any], settings: PatchSettings) -> SessionRequest | None:
    """What a call should ask for instead, or None to leave it alone."""
    providers = arguments.get("providers") or None
    sess_options: Any = arguments.get("sess_options")
    chosen_there = hasattr(sess_options, "has_providers") and sess_options.has_providers()
    if providers is None and chosen_there:
        return None
    given = requests.collect(providers, arguments.get("provider_options"))
    before_the_cpu = list(itertools.takewhile(lambda name: name != CPU, given.providers))
    if not any(name in OPTIONS for name in before_the_cpu):
        if not settings.override_cpu or any(name not in NO_ACCELERATOR for name in before_the_cpu):
            return None
        given = given._replace(providers={CUDA: [], **given.providers})
    if settings.device_id is not None:
        given = given.without("device_id")
    return requests.build(given, settings.device_id, tensorrt=False, release=installed_release())


def _with_tensorrt_if_it_loads(call: _Call, request: SessionRequest) -> None:
    """Libraries often list every provider that ONNX Runtime offers, installed or not."""
    try:
        call.make(request)
    except Failure as failure:
        if not request.tensorrt or failure.problem.code not in MAY_BE_TENSORRTS_FAULT:
            raise
        call.make(request.without_tensorrt())
        error = error_for(failure, _libraries_for(request))
        warn(RuntimeWarning(f"Running on CUDA without TensorRT, because: {error}"))


def _libraries_for(request: SessionRequest) -> LibraryRequest:
    return LibraryRequest(cudnn=request.cudnn, tensorrt=request.tensorrt)


class _Call:
    """Someone else's call of the constructor or of set_providers."""

    def __init__(
        self,
        session: Session,
        original: Method,
        bound: inspect.BoundArguments,
        is_constructor: bool,
    ) -> None:
        self._session, self._original, self._bound = session, original, bound
        self._is_constructor = is_constructor

    def make(self, request: SessionRequest) -> None:
        process, sess_options = state.current(), self._sess_options()
        request = defaults.added_to(request, installed_release(), sess_options)
        wanted, model = _libraries_for(request), self._model()

        def build(ort: Ort) -> None:
            if self._is_constructor:
                options = sessions.recording(process, ort, sess_options)
                self._bound.arguments["sess_options"] = options
            configure(ort, self._session, self._call_original, request.providers)

        if not self._is_constructor:  # a working session must not be moved to a GPU that then fails
            sessions.prove(process, wanted, request.device_id, sess_options)
        sessions.on_gpu(
            process, wanted, request.device_id, build, model=model, sess_options=sess_options
        )
        sessions.hand_over(self._session, request, model)

    def _sess_options(self) -> SessionOptions | None:
        if self._is_constructor:
            return self._bound.arguments.get("sess_options")
        return self._session.get_session_options()

    def _call_original(
        self, names: list[str], options: list[dict[str, str]], **for_the_constructor: object
    ) -> None:
        self._bound.arguments.update(providers=names, provider_options=options)
        keywords = dict(self._bound.kwargs)
        if self._is_constructor:
            keywords.update(for_the_constructor)
        self._original(*self._bound.args, **keywords)

    def _model(self) -> str | bytes:
        """Needed only to name it in a failure or a warning."""
        model = (
            self._bound.arguments.get("path_or_bytes")
            or getattr(self._session, "_model_path", None)
            or getattr(self._session, "_model_bytes", b"")
        )
        if isinstance(model, os.PathLike):
            return os.fsdecode(model)
        return model if isinstance(model, bytes) else str(model)
