"""Constructing a session, with the distrust that ONNX Runtime's silent fallbacks have earned."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Callable, Mapping, TypeVar

from ortboot._facts.providers import CPU, CUDA, OPTIONS, TENSORRT
from ortboot._facts.releases import FIRST_TO_WARN_OF_DEVICE_ID, FIRST_WITH_ENABLE_FALLBACK
from ortboot._log import log
from ortboot._machine.ort_install import release_of
from ortboot._ort import failures, options
from ortboot._ort.providers import has_cuda_as_a_plugin
from ortboot._problem import Failure, Problem, bad_option

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Providers, Session, SessionOptions

T = TypeVar("T")
RETRY_DELAYS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # seconds
# ONNX Runtime sets this from user_compute_stream, whatever it was given.
DERIVED_OPTIONS = ("has_user_compute_stream",)
FORBID_THE_CPU = "session.disable_cpu_ep_fallback"


def construct(
    ort: Ort, model: str | bytes, sess_options: SessionOptions | None, providers: Providers
) -> Session:
    # In two steps, because `configure` has to reach the object before its constructor runs.
    session = ort.InferenceSession.__new__(ort.InferenceSession)

    def initialise(names: list[str], options: list[dict[str, str]], **keywords: object) -> None:
        ort.InferenceSession.__init__(session, model, sess_options, names, options, **keywords)

    configure(ort, session, initialise, providers)
    return session


def configure(ort: Ort, session: Session, call: Callable[..., None], providers: Providers) -> None:
    """Run a constructor or set_providers with no second try on the CPU, and check the result."""
    # Parallel lists of strings are the one form that every release takes.
    names = _in_this_build(ort, providers)
    values = [_without_needless_device(ort, name, providers[name]) for name in names]
    keywords = {}
    if release_of(ort.__version__) >= FIRST_WITH_ENABLE_FALLBACK:
        keywords["enable_fallback"] = False

    def create(*arguments: object, **more: object) -> object:
        session.disable_fallback()  # before 1.23, the only way in ahead of the constructor's retry
        return type(session)._create_inference_session(session, *arguments, **more)

    session._create_inference_session = create
    try:
        with_retries(lambda: call(names, values, **keywords))
    finally:
        del session._create_inference_session
    session.disable_fallback()
    _verify(session, providers)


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


def plain_options(ort: Ort, like: SessionOptions | None) -> SessionOptions:
    """For a session of our own. All sessions must share the kind of thread pool that `like` has."""
    options = ort.SessionOptions()
    if getattr(like, "use_per_session_threads", True):
        options.intra_op_num_threads = 1  # starting a pool would take longer than the work
    else:
        options.use_per_session_threads = False
    return options


def config_entry(options: SessionOptions | None, key: str) -> str | None:
    try:
        return options.get_session_config_entry(key) if options else None
    except RuntimeError as cause:  # which is how it says that there is none
        if not failures.is_its_own(cause):
            raise
        return None


def require_provider(session: Session, provider: str, device_id: int | None) -> int:
    """Returns the GPU that the session is on."""
    active = list(session.get_providers())
    summary = f"The session is not on {provider}; it has {', '.join(active)}."
    if provider not in active:
        raise Failure(failures.dropped(Problem("cpu-fallback", summary), provider))
    if CPU in active[: active.index(provider)]:
        raise Failure(Problem("cpu-fallback", summary))
    echoed = session.get_provider_options().get(provider, {}).get("device_id")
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


def _without_needless_device(ort: Ort, provider: str, given: Mapping[str, str]) -> dict[str, str]:
    """GPU 0 is the default, and naming it has ONNX Runtime warn that no plugin offers it."""
    values = dict(given)
    would_warn = provider == CUDA and release_of(ort.__version__) >= FIRST_TO_WARN_OF_DEVICE_ID
    # A plugin's default is the first GPU that it lists, which need not be CUDA's first.
    if would_warn and values["device_id"] == "0" and not has_cuda_as_a_plugin(ort):
        del values["device_id"]
    return values


def _verify(session: Session, providers: Providers) -> None:
    for provider in (CUDA, TENSORRT):
        if provider in providers:
            require_provider(session, provider, int(providers[provider]["device_id"]))
    echoed = session.get_provider_options().get(CUDA, {})
    for name, value in providers.get(CUDA, {}).items():
        comparable = name in OPTIONS[CUDA] and name in echoed and name not in DERIVED_OPTIONS
        if comparable and options.convert(CUDA, name, echoed[name]) != value:
            summary = f"ONNX Runtime dropped {name}={value}; the session has {echoed[name]}."
            raise Failure(Problem("cpu-fallback", summary))
