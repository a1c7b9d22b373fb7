"""`patch` and `unpatch`: the same checks for sessions that other libraries create."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any, Callable, NamedTuple

from . import _errors, _gpu, _options, _ort, _preload, _request, _session, _startup
from ._errors import OrtbootError
from ._option_table import CPU, CUDA, OPTIONS, TENSORRT
from ._preload import Wish

# Providers that take no node from the CPU, so that listing one is no choice of hardware.
NO_ACCELERATOR = (CPU, "AzureExecutionProvider")


class Settings(NamedTuple):
    device_id: int | None
    override_cpu: bool


_settings: Settings | None = None
# For each method replaced: its class, our wrapper, and what the class itself held before.
_replaced: dict[str, tuple[type, object, object]] = {}


def patch(device_id: int | None = None, *, override_cpu: bool = False) -> None:
    """Give every InferenceSession in this process the checks of `create_session`.

    For applications only. A `device_id` overrides the one that a library asks for, and
    `override_cpu` also moves sessions that asked for the CPU.
    """
    global _settings
    device = None if device_id is None else _options.device_number(device_id)
    ort = _session.import_anyway(Wish())
    # Seeing no CUDA on offer, many libraries would ask for the CPU and never meet the error.
    for problem in _preload.preload(strict=False).problems[:1]:
        _errors.warn(RuntimeWarning(f"Sessions cannot use the GPU: {problem}"))
    with _startup.loading():
        _settings = Settings(device, bool(override_cpu))
        # The class is changed, not its name rebound, so as to reach subclasses and earlier imports.
        owner = ort.InferenceSession
        for name in {"__init__", "set_providers"} - set(_replaced):
            wrapper = _wrap(ort, getattr(owner, name))
            _replaced[name] = owner, wrapper, vars(owner).get(name)
            setattr(owner, name, wrapper)


def unpatch() -> None:
    """Undo `patch`. Sessions that exist stay as they are."""
    global _settings
    with _startup.loading():
        _settings = None
        for name, (owner, wrapper, original) in list(_replaced.items()):
            if vars(owner).get(name) is not wrapper:
                continue  # someone has wrapped ours in turn; it stays, and passes calls through
            del _replaced[name]
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _wrap(ort: Any, original: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(original)
    constructor = original.__name__ != "set_providers"

    @functools.wraps(original)
    def wrapper(session: Any, *args: Any, **kwargs: Any) -> None:
        settings = _settings
        if settings is None or getattr(_ort.inside, "active", False):
            return original(session, *args, **kwargs)
        bound = signature.bind(session, *args, **kwargs)
        given = bound.arguments
        request = _redirect(given, settings)
        if request is None:
            return original(session, *args, **kwargs)

        def call(names: list[str], options: list[dict[str, str]], **keywords: object) -> None:
            given.update(providers=names, provider_options=options)
            original(*bound.args, **{**bound.kwargs, **(keywords if constructor else {})})

        def attempt(request: _request.Request) -> None:
            wish = Wish((), request.cudnn, request.tensorrt)
            _gpu.validate(wish, request.device_id, given.get("sess_options"))
            configure = functools.partial(_ort.configure, ort, session, call, request.providers)
            _session.build(_model_of(session, given), request.device_id, configure)

        try:
            return attempt(request)
        except OrtbootError as problem:
            if not request.tensorrt or not problem.code.startswith(("library-", "cpu-fallback")):
                raise
            others = {name: value for name, value in request.providers.items() if name != TENSORRT}
            attempt(request._replace(providers=others))
            _errors.warn(RuntimeWarning(f"Running on CUDA without TensorRT, because: {problem}"))

    return wrapper


def _redirect(given: dict[str, Any], settings: Settings) -> _request.Request | None:
    """What a call should ask for instead, or None to leave it alone."""
    providers = given.get("providers") or None
    if providers is None and getattr(given.get("sess_options"), "has_providers", bool)():
        return None
    collected = _request.collect(providers, given.get("provider_options"))
    names = [name for name in collected if name]
    reached = names[: names.index(CPU)] if CPU in names else names
    if not any(name in OPTIONS for name in reached):
        if not settings.override_cpu or any(name not in NO_ACCELERATOR for name in reached):
            return None
        collected = {CUDA: [], **collected}
    if settings.device_id is not None:
        for name in (*OPTIONS, ""):
            if name in collected:
                collected[name] = [item for item in collected[name] if item[0] != "device_id"]
    return _request.build(collected, settings.device_id, False, _session.installed_release())


def _model_of(session: Any, given: dict[str, Any]) -> str | bytes:
    """The model, which is needed only to explain a failure."""
    model = given.get("path_or_bytes") or getattr(session, "_model_path", None)
    model = model or getattr(session, "_model_bytes", b"")
    return (
        model
        if isinstance(model, bytes)
        else str(os.fspath(model) if hasattr(model, "__fspath__") else model)
    )
