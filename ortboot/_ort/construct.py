"""Calling ONNX Runtime's constructor so that it cannot fall back, and verifying what it made.

Left to itself, ONNX Runtime drops a provider or an option that fails, and carries on on the CPU.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Callable, Mapping

from ortboot._data.providers import CPU, CUDA, GPU_PROVIDERS, OPTIONS, TENSORRT
from ortboot._data.releases import FIRST_TO_WARN_OF_DEVICE_ID
from ortboot._errors import Failure, Problem, bad_option, log, raised_in
from ortboot._ort import failures, options, plugin
from ortboot._system.ort_install import release_of

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Providers, RunOptions, Session, SessionOptions

LOG_ONLY_FATAL = 4  # This is a log_severity_level.
DISABLE_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
# ONNX Runtime sets this from user_compute_stream, whatever it was given.
DERIVED_OPTIONS = ("has_user_compute_stream",)


def session(
    ort: Ort, model: str | bytes, sess_options: SessionOptions | None, providers: Providers
) -> Session:
    """Create and verify a session. With no `providers`, it gets those of `sess_options`."""
    is_a_class = isinstance(ort.InferenceSession, type)
    session_class = ort.InferenceSession if is_a_class else own_class(ort)
    lists = provider_lists(ort, providers)

    # Other code may have wrapped the constructor, and may drop arguments or put in its own. So the
    # providers are passed to the method beneath it.
    new = session_class.__new__(session_class)
    new._create_inference_session = functools.partial(_create_with, ort, new, lists)
    try:
        session_class.__init__(new, model, sess_options=sess_options, providers=list(providers))
    finally:
        del new._create_inference_session
    verify(ort, new, providers)
    return new


def own_class(ort: Ort) -> type[Session]:
    """Return the class InferenceSession, even if other code has bound that name to a wrapper."""
    session_class: type[Session] = ort.capi.onnxruntime_inference_collection.InferenceSession
    return session_class


def plain_view(ort: Ort, session: Session) -> Session:
    """Return an InferenceSession that shares all the attributes of one of any subclass.

    ortboot works inside the base class's constructor, when a subclass's methods may not work yet.
    """
    view = object.__new__(own_class(ort))
    view.__dict__ = vars(session)
    return view


def provider_lists(ort: Ort, providers: Providers) -> tuple[list[str], list[dict[str, str]]]:
    """Return the providers' names and options as two lists, which every release takes."""
    names = _providers_in_this_build(ort, providers)
    values = {name: dict(providers[name]) for name in names}
    # GPU 0 is the default, and naming it makes ONNX Runtime warn that no plugin offers it. But a
    # plugin's default is the first GPU that it lists, which need not be CUDA's first.
    warns = release_of(ort.__version__) >= FIRST_TO_WARN_OF_DEVICE_ID
    if warns and CUDA in values and values[CUDA]["device_id"] == "0" and not plugin.is_in_use(ort):
        del values[CUDA]["device_id"]
    return names, list(values.values())


def verify(ort: Ort, session: Session, providers: Providers) -> None:
    """Raise a Failure unless a session has the GPU providers and options that were asked for."""
    for provider in (CUDA, TENSORRT):
        if provider in providers:
            require_provider(session, provider, int(providers[provider]["device_id"]))
    if CUDA in providers and plugin.is_in_use(ort):
        plugin.warn_of_unread_options(providers[CUDA])
    elif CUDA in providers:
        _require_options(providers[CUDA], session.get_provider_options().get(CUDA, {}))


def require_gpu_provider(session: Session, device_id: int | None) -> int:
    """Check that a session is on a GPU, and on that one if one is given. Return its number."""
    provider = next((name for name in session.get_providers() if name in GPU_PROVIDERS), CUDA)
    return require_provider(session, provider, device_id)


def require_provider(session: Session, provider: str, device_id: int | None) -> int:
    """Check that a session uses a provider, on that GPU if one is given. Return its number."""
    active = list(session.get_providers())
    summary = f"The session is not on {provider}; it has {', '.join(active)}."
    if provider not in active:
        raise Failure(failures.with_reason_for_drop(Problem("cpu-fallback", summary), provider))
    if CPU in active[: active.index(provider)]:
        raise Failure(Problem("cpu-fallback", summary))

    actual = session.get_provider_options().get(provider, {}).get("device_id")
    if actual is None and hasattr(session, "get_session_options"):
        # Before 1.26, a plugin's options show only here.
        actual = config_entry(session.get_session_options(), f"ep.{provider.lower()}.device_id")
    if device_id is not None and actual not in (None, str(device_id)):
        summary = f"The session is on GPU {actual}, not on GPU {device_id}."
        raise Failure(Problem("cpu-fallback", summary))
    return int(actual or device_id or 0)


def plain_options(ort: Ort, like: SessionOptions | None) -> SessionOptions:
    """Return options for a session of ortboot's own, with the kind of thread pool that `like` has.

    ONNX Runtime requires all the sessions of a process to agree on that.
    """
    sess_options = ort.SessionOptions()
    if getattr(like, "use_per_session_threads", True):
        sess_options.intra_op_num_threads = 1  # Starting a pool would take longer than the work.
    else:
        sess_options.use_per_session_threads = False
    return sess_options


def config_entry(sess_options: SessionOptions | None, key: str) -> str | None:
    """Return an entry of a session's configuration, or None if it has not been set."""
    return _entry(sess_options.get_session_config_entry, key) if sess_options else None


def run_entry(run_options: RunOptions | None, key: str) -> str | None:
    """Return an entry of a run's configuration, or None if it has not been set."""
    return _entry(run_options.get_run_config_entry, key) if run_options else None


def _entry(getter: Callable[[str], str], key: str) -> str | None:
    try:
        return getter(key)
    except RuntimeError as error:
        if not raised_in(error, "ortboot"):  # The native call has no frame of its own.
            raise
        return None


def _create_with(
    ort: Ort,
    new: Session,
    lists: tuple[object, object],
    _names: object,
    _values: object,
    *more: object,
    **keywords: object,
) -> None:
    """Call `_create_inference_session` with our lists of providers in place of the given ones."""
    plain_view(ort, new).disable_fallback()
    type(new)._create_inference_session(new, *lists, *more, **keywords)


def _providers_in_this_build(ort: Ort, providers: Providers) -> list[str]:
    """Leave out what this build lacks. The GPU providers stay, so that lacking one is an error."""
    offered = {*ort.get_available_providers(), *OPTIONS}
    names = []
    for name in providers:
        if name in offered:
            names.append(name)
        elif name in ort.get_all_providers():
            log(f"{name} is left out: this build does not have it")
        else:
            raise bad_option(f"There is no provider {name!r}.{options.did_you_mean(name, offered)}")
    return names


def _require_options(asked: Mapping[str, str], actual: Mapping[str, str]) -> None:
    for name, value in asked.items():
        is_comparable = name in OPTIONS[CUDA] and name in actual and name not in DERIVED_OPTIONS
        if not is_comparable or actual[name] == value:
            continue
        if options.convert(CUDA, name, actual[name]) != value:
            summary = f"ONNX Runtime dropped {name}={value}; the session has {actual[name]}."
            raise Failure(Problem("cpu-fallback", summary))
