"""Calling ONNX Runtime's constructor so that it cannot fall back, and verifying what it made.

Left to itself, ONNX Runtime drops a provider or an option that fails, and carries on on the CPU.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Mapping

from ortboot._data.providers import CPU, CUDA, GPU_PROVIDERS, OPTIONS, TENSORRT
from ortboot._data.releases import FIRST_TO_WARN_OF_DEVICE_ID
from ortboot._errors import Failure, Problem, bad_option, log, raised_in
from ortboot._ort import failures, options, private, runtime
from ortboot._ort.private import Unfinished

if TYPE_CHECKING:
    from ortboot._ort.protocols import Providers, RunOptions, Session, SessionOptions

LOG_ONLY_FATAL = 4  # This is a log_severity_level.
DISABLE_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
# ONNX Runtime sets this from user_compute_stream, whatever it was given.
DERIVED_OPTIONS = ("has_user_compute_stream",)


def session(
    model: str | bytes,
    sess_options: SessionOptions | None,
    providers: Providers,
    kind: type[Session] | Unfinished | None = None,
) -> Session:
    """Create and verify a session. With no `providers`, it gets those of `sess_options`.

    `kind` is the session's class, or a session of other code's that it is to be like.
    """
    arguments = model, sess_options, _provider_lists(providers)
    if isinstance(kind, Unfinished):
        new = failures.retry_during_capture(private.finish, kind, *arguments)
    else:
        kind = kind or private.session_class()
        new = failures.retry_during_capture(private.construct, kind, *arguments)

    for provider in (CUDA, TENSORRT):
        if provider in providers:
            require_provider(new, provider, int(providers[provider]["device_id"]))
    if CUDA in providers and runtime.uses_plugin():
        runtime.warn_of_unread_options(providers[CUDA])
    elif CUDA in providers:
        _require_options(providers[CUDA], new.get_provider_options().get(CUDA, {}))
    return new


def is_on_cuda(session: Session) -> bool:
    """Return whether CUDA comes before the CPU among a session's providers."""
    return next((name for name in session.get_providers() if name in (CUDA, CPU)), CPU) == CUDA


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


def plain_options(like: SessionOptions | None) -> SessionOptions:
    """Return options for a session of ortboot's own, with the kind of thread pool that `like` has.

    ONNX Runtime requires all the sessions of a process to agree on that.
    """
    sess_options = runtime.imported().SessionOptions()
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


def _provider_lists(providers: Providers) -> tuple[list[str], list[dict[str, str]]]:
    """Return the providers' names and options as two lists, which every release takes."""
    ort = runtime.imported()
    offered = {*ort.get_available_providers(), *OPTIONS}  # To lack a GPU provider is an error.
    values = {}
    for name in providers:
        if name in offered:
            values[name] = dict(providers[name])
        elif name in ort.get_all_providers():
            log(f"{name} is left out: this build does not have it")
        else:
            raise bad_option(f"There is no provider {name!r}.{options.did_you_mean(name, offered)}")

    # GPU 0 is the default, and naming it makes ONNX Runtime warn that no plugin offers it. But a
    # plugin's default is the first GPU that it lists, which need not be CUDA's first.
    warns = runtime.release() >= FIRST_TO_WARN_OF_DEVICE_ID
    if warns and CUDA in values and values[CUDA]["device_id"] == "0" and not runtime.uses_plugin():
        del values[CUDA]["device_id"]
    return list(values), list(values.values())


def _require_options(asked: Mapping[str, str], actual: Mapping[str, str]) -> None:
    for name, value in asked.items():
        is_comparable = name in OPTIONS[CUDA] and name in actual and name not in DERIVED_OPTIONS
        if not is_comparable or actual[name] == value:
            continue
        if options.convert(CUDA, name, actual[name]) != value:
            summary = f"ONNX Runtime dropped {name}={value}; the session has {actual[name]}."
            raise Failure(Problem("cpu-fallback", summary))
