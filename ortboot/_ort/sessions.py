"""Constructing a session, with the distrust that ONNX Runtime's silent fallbacks have earned."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Callable, Mapping, TypeVar

from ortboot._data.providers import CPU, CUDA, GPU_PROVIDERS, OPTIONS, TENSORRT
from ortboot._data.releases import FIRST_TO_WARN_OF_DEVICE_ID
from ortboot._errors import Failure, Problem, bad_option, log
from ortboot._ort import failures, options, plugins
from ortboot._ort.session_options import config_entry
from ortboot._system.ort_install import release_of

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Providers, Session, SessionOptions

    # Parallel lists of strings are the one form that every release takes.
    Create = Callable[[list[str], list[dict[str, str]]], object]

T = TypeVar("T")
RETRY_DELAYS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # seconds
# ONNX Runtime sets this from user_compute_stream, whatever it was given.
DERIVED_OPTIONS = ("has_user_compute_stream",)


def own_class(ort: Ort) -> type[Session]:
    """InferenceSession, even if someone has bound that name to a wrapper."""
    kind: type[Session] = ort.capi.onnxruntime_inference_collection.InferenceSession
    return kind


def construct(
    ort: Ort, model: str | bytes, sess_options: SessionOptions | None, providers: Providers
) -> Session:
    """With no `providers`, the session gets those of `sess_options`."""
    kind = ort.InferenceSession if isinstance(ort.InferenceSession, type) else own_class(ort)
    session = kind.__new__(kind)  # in two steps, so as to reach it before its constructor runs

    # Others may have wrapped the constructor, and take few arguments or put in their own.
    def create_ours(_names: object, _values: object, *more: object, **keywords: object) -> None:
        def call(names: list[str], values: list[dict[str, str]]) -> None:
            kind._create_inference_session(session, names, values, *more, **keywords)

        create(ort, session, call, providers)

    session._create_inference_session = create_ours
    try:
        kind.__init__(session, model, sess_options=sess_options, providers=list(providers))
    finally:
        del session._create_inference_session
    verify(ort, session, providers)
    return session


def create(ort: Ort, session: Session, call: Create, providers: Providers) -> None:
    """Stands in for `_create_inference_session`, which is `call`, and allows no second try."""
    session.disable_fallback()
    if CUDA in providers and plugins.needs_sess_options(ort):
        session._sess_options = session._sess_options or ort.SessionOptions()
        plugins.add_to(session._sess_options, ort, providers[CUDA])
        providers = {}
    names = _in_this_build(ort, providers)
    values = [dict(providers[name]) for name in names]
    # A plugin's default is the first GPU that it lists, which need not be CUDA's first.
    if CUDA in names and not plugins.is_in_use(ort):
        values[names.index(CUDA)] = _without_needless_device(ort, providers[CUDA])
    with_retries(lambda: call(names, values))


def verify(ort: Ort, session: Session, providers: Providers) -> None:
    for provider in (CUDA, TENSORRT):
        if provider in providers:
            require_provider(session, provider, int(providers[provider]["device_id"]))
    if CUDA in providers and plugins.is_in_use(ort):
        plugins.warn_of_unread_options(providers[CUDA])
    elif CUDA in providers:
        _require_options(providers[CUDA], session.get_provider_options().get(CUDA, {}))


def with_retries(action: Callable[[], T]) -> T:
    for delay in RETRY_DELAYS:
        try:
            return action()
        except Exception as cause:
            if not (failures.is_its_own(cause) and failures.is_transient(str(cause))):
                raise
            log(f"trying again after: {cause}")
            time.sleep(delay)
    return action()


def require_a_gpu(session: Session, device_id: int | None) -> int:
    """Returns the GPU that the session is on."""
    provider = next((name for name in session.get_providers() if name in GPU_PROVIDERS), CUDA)
    return require_provider(session, provider, device_id)


def require_provider(session: Session, provider: str, device_id: int | None) -> int:
    """Returns the GPU that the session is on."""
    active = list(session.get_providers())
    summary = f"The session is not on {provider}; it has {', '.join(active)}."
    if provider not in active:
        raise Failure(failures.dropped(Problem("cpu-fallback", summary), provider))
    if CPU in active[: active.index(provider)]:
        raise Failure(Problem("cpu-fallback", summary))
    echoed = session.get_provider_options().get(provider, {}).get("device_id")
    if echoed is None and hasattr(session, "get_session_options"):  # a plugin's, before 1.26
        echoed = config_entry(session.get_session_options(), f"ep.{provider.lower()}.device_id")
    if device_id is not None and echoed not in (None, str(device_id)):
        summary = f"The session is on GPU {echoed}, not on GPU {device_id}."
        raise Failure(Problem("cpu-fallback", summary))
    return int(echoed or device_id or 0)


def _in_this_build(ort: Ort, providers: Providers) -> list[str]:
    """The GPU providers always stay, so that the lack of one is an error."""
    offered = {*ort.get_available_providers(), *OPTIONS}
    names = []
    for name in providers:
        if name in offered:
            names.append(name)
        elif name in ort.get_all_providers():
            log(f"{name} is left out: this build does not have it")
        else:
            raise bad_option(f"There is no provider {name!r}.{options.suggestion(name, offered)}")
    return names


def _without_needless_device(ort: Ort, given: Mapping[str, str]) -> dict[str, str]:
    """GPU 0 is the default, and naming it has ONNX Runtime warn that no plugin offers it."""
    values = dict(given)
    if values["device_id"] == "0" and release_of(ort.__version__) >= FIRST_TO_WARN_OF_DEVICE_ID:
        del values["device_id"]
    return values


def _require_options(asked: Mapping[str, str], echoed: Mapping[str, str]) -> None:
    for name, value in asked.items():
        is_comparable = name in OPTIONS[CUDA] and name in echoed and name not in DERIVED_OPTIONS
        if not is_comparable or echoed[name] == value:
            continue
        if options.convert(CUDA, name, echoed[name]) != value:
            summary = f"ONNX Runtime dropped {name}={value}; the session has {echoed[name]}."
            raise Failure(Problem("cpu-fallback", summary))
