"""`patch` and `unpatch`: the checks of `create_session`, for sessions that other libraries create.

Two private methods of InferenceSession are replaced. In every release they lie beneath the
constructor and `set_providers`, and get the final arguments, whoever has wrapped those. Changing
the class itself also reaches its subclasses, and names that were imported earlier. The methods that
run a session are wrapped too, for the sake of subclasses that override them.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Collection,
    Iterator,
    Literal,
    Mapping,
    NamedTuple,
    Sequence,
)

from ortboot._data.providers import CPU, CUDA, GPU_PROVIDERS, OPTIONS, TENSORRT
from ortboot._errors import LIBRARY_CODES, Failure, FallbackWarning, log, warn
from ortboot._explain import (
    ExplainFailures,
    cpu_could_help,
    error_for,
    errors_for,
    parse_fallback,
    warn_of_fallback,
)
from ortboot._inference import attach
from ortboot._session import construct, create, options, plugin, slow_model, state
from ortboot._session import request as requests
from ortboot._session.model import describe, source_of
from ortboot._session.request import GivenOptions, Items, SessionRequest
from ortboot._system.ort_install import installed_release
from ortboot._system.signals import defer_signals

if TYPE_CHECKING:
    from ortboot._gpu.devices import DeviceChoice
    from ortboot._libraries.plan import LibraryRequest
    from ortboot._session.protocols import Ort, Session, SessionOptions
    from ortboot._types import Device, Paths, ProviderOptions

    Function = Callable[..., Any]
    OverrideCpu = bool | Callable[[str | None], object]

# These providers take no node from the CPU, so listing one is not a choice of hardware.
NO_ACCELERATOR = (CPU, "AzureExecutionProvider")
CODES_THAT_TENSORRT_CAN_CAUSE = (*LIBRARY_CODES, "process-limit", "restart-needed", "cpu-fallback")


class Settings(NamedTuple):
    """The checked arguments of `patch`. They count for more than what any library asks for."""

    device: DeviceChoice | None
    options: Mapping[str, Items]  # The key is the provider.
    override_cpu: OverrideCpu
    may_fall_back: bool
    libraries: LibraryRequest
    keep_memory: bool = False


class Call(NamedTuple):
    """A library's request for a session, as ONNX Runtime got it."""

    model: str | bytes
    providers: Sequence[Any]
    provider_options: object
    sess_options: SessionOptions | None

    @property
    def names(self) -> list[str]:
        """The providers' names, even of a malformed call, which may be none of our business."""
        firsts = [e[0] if isinstance(e, (tuple, list)) and e else e for e in self.providers]
        return [requests.full_name(str(name)) for name in firsts]


class Replacement(NamedTuple):
    """A function of a class or a module that has been replaced."""

    owner: object
    wrapper: Function
    original: Function


# A forked child keeps the patch, as it has the same patched class, and gets a new lock.
_lock = threading.RLock()
_settings: Settings | None = None
_replacements: dict[str, Replacement] = {}


def patch(
    device_id: Device | None = None,
    *,
    override_cpu: bool | Callable[[str | None], object] = False,
    provider_options: ProviderOptions | None = None,
    fallback: Literal["cpu"] | None = None,
    search_paths: Paths = (),
    keep_memory: bool = False,
) -> None:
    """Give every InferenceSession in this process the checks of `create_session`.

    A session that asks for CUDA, for TensorRT or for no provider then runs on the GPU, or its
    constructor raises an OrtbootError. This imports ONNX Runtime, but does not start the driver.
    Only applications should call it. It does not reach spawned workers, which `ortboot run` does.

    Args:
        device_id: The GPU for every session, in any form that `create_session` takes. By default
            each session gets the one that it asks for.
        override_cpu: True also moves sessions that ask for the CPU. A function decides for each
            of them, and is given the model's path, or None for a model in bytes.
        provider_options: Options that override those of the libraries, whose others are kept.
        fallback: "cpu" gives a session its other providers, with a `FallbackWarning`, if the GPU
            cannot be used.
        search_paths: A folder, or several, to search before wheels, conda and the system.
        keep_memory: True keeps the memory of a large run until `release_memory` is called.

    Raises:
        OrtbootError: An argument is wrong, or ONNX Runtime cannot be imported.

    Warns:
        RuntimeWarning: The installed files show that no session will be able to use the GPU.
    """
    global _settings
    with ExplainFailures(), defer_signals():
        settings = parse_settings(device_id, override_cpu, provider_options, fallback, search_paths)
        settings = settings._replace(keep_memory=bool(keep_memory))

    with ExplainFailures(settings.libraries):
        ort, loaded = create.import_for_any_session(settings.libraries)
        # Many libraries ask for the CPU if they see no CUDA, and so would never meet the error.
        if loaded.problems:
            error = errors_for(loaded.problems, loaded.request)[0]
            message = f"Sessions cannot use the GPU: {error}"
            if settings.may_fall_back:
                warn(FallbackWarning(message, cause=error))
            else:
                warn(RuntimeWarning(message))

    with _lock, defer_signals():
        _settings = settings
        session_class = construct.own_class(ort)
        _replace(session_class, "_create_inference_session", _wrap_create, ort)
        _replace(session_class, "_reset_session", _wrap_reset, ort)
        for name, owner in itertools.product(attach.METHODS, session_class.__mro__):
            if name in vars(owner):
                _replace(owner, name, functools.partial(_wrap_method, name), ort)
        if loaded.ort.uses_plugin:
            _replace(ort, "get_available_providers", _wrap_available_providers, ort)


def unpatch() -> None:
    """Undo `patch`. Sessions that exist stay as they are. Without a patch, this does nothing."""
    global _settings
    with _lock, defer_signals():
        _settings = None
        for name, (owner, wrapper, original) in list(_replacements.items()):
            # If other code has wrapped ours in turn, ours has to stay, and passes calls through.
            if getattr(owner, name) is wrapper:
                del _replacements[name]
                setattr(owner, name, original)


def parse_settings(
    device_id: object = None,
    override_cpu: OverrideCpu = False,
    provider_options: object = None,
    fallback: object = None,
    search_paths: Paths = (),
) -> Settings:
    """Check the arguments of `patch`, so that a mistake is not raised from inside some library."""
    may_fall_back = parse_fallback(fallback)
    given = requests.collect(None, provider_options)
    checked = requests.build(given, device_id, tensorrt=True, release=installed_release())
    items = given.by_provider(tensorrt=True)
    names_a_device = device_id is not None or bool(_devices_in(items))
    return Settings(
        device=checked.device if names_a_device else None,
        options=items,
        override_cpu=override_cpu if callable(override_cpu) else bool(override_cpu),
        may_fall_back=may_fall_back,
        libraries=checked.without_tensorrt().with_search_paths(search_paths).libraries,
    )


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
        settings = _settings_in_force()
        if settings is None:
            original(session, providers, provider_options, *more, **keywords)
            return

        def initialize(ort: Ort, request: SessionRequest) -> Session:
            # Each attempt leaves a copy of the options here, with its providers added to it.
            session._sess_options = slow_model.enable_record(ort, request.sess_options)
            original(session, *construct.provider_lists(ort, request.providers), *more, **keywords)
            construct.verify(ort, session, request.providers)
            return session

        call = _call_of(session, providers, provider_options, session._sess_options)
        try:
            request = _request_for(ort, call, settings)
        except Exception:
            session.disable_fallback()  # Otherwise the constructor would go on to the CPU.
            raise
        if request is None:
            original(session, providers, provider_options, *more, **keywords)
        else:
            session.disable_fallback()
            _open(ort, request, initialize, settings.may_fall_back)
        asked = ", ".join(call.names) or "no provider"
        log(f"{describe(call.model)} asked for {asked}, and runs on {_place_of(session)}.")

    return create_session


def _wrap_reset(ort: Ort, original: Function) -> Function:
    """Return the replacement for `_reset_session`, which `set_providers` calls.

    That ends the old session first, which must not be lost to a GPU that then fails.
    """

    def reset_session(session: Session, providers: object, provider_options: object) -> None:
        settings = _settings_in_force()
        if settings is not None:
            call = _call_of(session, providers, provider_options, session._sess_options_initial)
            if isinstance(providers, Iterator):  # It has just been used up.
                providers = call.providers
            request = _request_for(ort, call, settings)
            if request and not settings.may_fall_back:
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
        return offered if _settings is None else list(dict.fromkeys([CUDA, *offered]))

    return get_available_providers


def _settings_in_force() -> Settings | None:
    """Return the settings, or None after `unpatch` and for a session of ortboot's own."""
    return None if state.gate.is_inside() else _settings


def _call_of(
    session: Session,
    providers: object,
    provider_options: object,
    sess_options: SessionOptions | None,
) -> Call:
    entries = [] if providers is None else requests.entries_of(providers)
    return Call(source_of(session), entries, provider_options, sess_options)


def _open(
    ort: Ort, request: SessionRequest, initialize: create.Constructor[Session], may_fall_back: bool
) -> None:
    """Put a library's session on the GPU or, if that is allowed, on its other providers."""
    libraries = request.without_tensorrt().libraries
    with ExplainFailures(libraries):
        try:
            _open_with_tensorrt_if_it_loads(request, initialize)
        except Failure as failure:
            if not (may_fall_back and cpu_could_help(failure)):
                raise
            others = {name: each for name, each in request.providers.items() if name not in OPTIONS}
            create.call_constructor(
                ort, request._replace(providers=others or {CPU: {}}), initialize
            )
            warn_of_fallback(failure, libraries)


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


def _place_of(session: Session) -> str:
    first = session.get_providers()[0]
    if first not in GPU_PROVIDERS:
        return first
    return f"{first} on GPU {construct.require_provider(session, first, None)}"


def _request_for(ort: Ort, call: Call, settings: Settings) -> SessionRequest | None:
    """Return what a library's call should ask for instead, or None to leave the call alone."""
    if not _is_for_the_gpu(call, settings.override_cpu):
        return None
    known_providers = {*ort.get_all_providers(), *ort.get_available_providers()}
    with ExplainFailures(), defer_signals():
        release = installed_release()
        request = _merge(call, settings, known_providers, release)
        request = request._replace(model=call.model, sess_options=call.sess_options)
        request = request._replace(keep_memory=settings.keep_memory)
        return request.with_defaults(release).with_search_paths(settings.libraries.search_paths)


def _is_for_the_gpu(call: Call, override_cpu: OverrideCpu) -> bool:
    if not call.names:
        return not plugin.has_own_providers(call.sess_options)
    before_the_cpu = _before_the_cpu(call.names)
    if any(name in OPTIONS for name in before_the_cpu):
        return True
    if any(name not in NO_ACCELERATOR for name in before_the_cpu):
        return False
    if callable(override_cpu):
        return bool(override_cpu(call.model if isinstance(call.model, str) else None))
    return override_cpu


def _merge(
    call: Call, settings: Settings, known_providers: Collection[str], release: tuple[int, ...]
) -> SessionRequest:
    """Combine a library's providers and options with those of `patch`."""
    given = requests.collect(call.providers or None, call.provider_options)
    theirs = given.by_provider(tensorrt=TENSORRT in given.providers)
    devices = _devices_in(theirs) if settings.device is None else [settings.device]

    readable: dict[str, Items] = {}
    unreadable: dict[str, dict[str, str]] = {}
    for name in _providers_to_ask_for(list(theirs), known_providers):
        merged = [*settings.options.get(name, ()), *theirs.get(name, ())]
        readable[name], unreadable[name] = _split_options(name, merged, release)

    device = devices[0] if devices else None
    request = requests.build(GivenOptions(readable, []), device, tensorrt=False, release=release)
    providers = {name: {**unreadable[name], **each} for name, each in request.providers.items()}
    return request._replace(providers=providers)


def _before_the_cpu(names: list[str]) -> list[str]:
    """Return the providers that are listed before the CPU, as any later one gets no node."""
    return list(itertools.takewhile(lambda name: name != CPU, names))


def _providers_to_ask_for(names: list[str], known: Collection[str]) -> list[str]:
    """Add CUDA to a library's providers, and leave out those that this release does not know."""
    if not any(name in OPTIONS for name in _before_the_cpu(names)):
        names = [CUDA, *names]
    for name in names:
        if name not in known and name not in OPTIONS:
            log(f"{name} is left out: this ONNX Runtime has no such provider")
    # TensorRT always has CUDA behind it. `requests.build` puts that in its place.
    return [name for name in dict.fromkeys([*names, CUDA]) if name in known or name in OPTIONS]


def _split_options(
    provider: str, items: Items, release: tuple[int, ...]
) -> tuple[Items, dict[str, str]]:
    """Separate the options that ortboot can read from those that ONNX Runtime has to judge.

    Of an option that is given twice, the first value counts.
    """
    first: dict[str, tuple[object, object]] = {}
    for key, value in items:
        first.setdefault(options.current_name(key), (key, value))
    if provider not in OPTIONS:
        return list(first.values()), {}
    first.pop("device_id", None)

    readable, unreadable = [], {}
    for key, value in first.values():
        try:
            options.normalise(provider, [(key, value)], release)
            readable.append((key, value))
        except Failure:
            unreadable[str(key)] = str(value)
    return readable, unreadable


def _devices_in(items: Mapping[str, Items]) -> list[object]:
    """Return each `device_id` among the options of the GPU providers."""
    of_the_gpu = [item for name in items if name in OPTIONS for item in items[name]]
    return [value for key, value in of_the_gpu if options.current_name(key) == "device_id"]


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
