"""Where `create_session` puts a session: on the GPU, the CPU or the caller's own providers."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ortboot import _fallback
from ortboot._advice.explain import ExplainFailures
from ortboot._data.providers import CPU, CUDA
from ortboot._errors import Failure, bad_option
from ortboot._gpu.devices import CPU_DEVICE
from ortboot._inference import attach
from ortboot._ort import plugin, runtime, settings
from ortboot._ort import request as requests
from ortboot._ort.model import to_path_or_bytes
from ortboot._session import create, state
from ortboot._system.ort_install import installed_release

if TYPE_CHECKING:
    from ortboot._ort.protocols import Session, SessionOptions
    from ortboot._ort.request import GivenOptions, SessionRequest
    from ortboot._types import Fallback, Paths


class Arguments(NamedTuple):
    """The arguments of `create_session`, as its caller gave them."""

    model: object
    device_id: object
    provider_options: object
    providers: object
    sess_options: SessionOptions | None
    fallback: Fallback | None
    validate: object
    tensorrt: bool
    search_paths: Paths
    keep_memory: bool

    @property
    def has_own_providers(self) -> bool:
        """Whether those of `sess_options` count. As in ONNX Runtime, named ones count for more."""
        names_providers = self.providers is not None or self.provider_options or self.tensorrt
        return plugin.has_own_providers(self.sess_options) and not names_providers


def open_session(arguments: Arguments) -> Session:
    """Check the arguments, and create the session where they say that it may run."""
    with ExplainFailures():
        _check(arguments)
        given = requests.collect(arguments.providers, arguments.provider_options)
        request = _request_for(arguments, given)

    asked = [CPU] if request.device == CPU_DEVICE else list(given.providers)
    # A warning's cause keeps the frames that led to it, so none of those may name the session.
    with ExplainFailures(request.libraries):
        return create.report_place(_open(request, arguments, given), request.model, asked)


def _check(arguments: Arguments) -> None:
    _fallback.check(arguments.fallback)
    validate, sess_options = arguments.validate, arguments.sess_options
    if validate not in (True, False, "isolated"):
        raise bad_option(f"validate must be True, False or 'isolated', not {validate!r}.")
    if sess_options is not None and not hasattr(sess_options, "graph_optimization_level"):
        raise bad_option(f"sess_options must be onnxruntime.SessionOptions, not {sess_options!r}.")


def _request_for(arguments: Arguments, given: GivenOptions) -> SessionRequest:
    """Return the checked request. It has no CUDA if a fallback makes that not worth trying."""
    fallback = arguments.fallback
    use_cuda = not (fallback and (given.lacks_cuda or _fallback.skips_gpu(fallback)))
    defaults = settings.NO_SETTINGS if arguments.has_own_providers else settings.in_force()
    model, release = to_path_or_bytes(arguments.model), installed_release()
    request = requests.build(
        given,
        arguments.device_id,
        arguments.tensorrt,
        release,
        defaults=defaults,
        use_cuda=use_cuda,
    )
    request = request._replace(
        model=model,
        sess_options=arguments.sess_options,
        validate=bool(arguments.validate),
        keep_memory=bool(arguments.keep_memory) or defaults.keep_memory,
    )
    request = request.with_defaults(release).with_search_paths(defaults.search_paths)
    return request.with_search_paths(arguments.search_paths)


def _open(request: SessionRequest, arguments: Arguments, given: GivenOptions) -> Session:
    """Try the GPU if the request has it, and otherwise or after a failure the CPU."""
    if request.device == CPU_DEVICE:
        return create.open_on_cpu(request)
    if CUDA not in request.providers and not arguments.has_own_providers:
        session = create.open_on_cpu(request)
        if given.lacks_cuda:
            _fallback.announce_list_without_cuda(arguments.fallback, request)
        return session
    try:
        return _open_on_gpu(request, arguments)
    except Failure as failure:
        if not _fallback.is_allowed(arguments.fallback, failure):
            raise
        return _fall_back(request, failure, arguments.fallback)


def _open_on_gpu(request: SessionRequest, arguments: Arguments) -> Session:
    if arguments.has_own_providers:
        session = create.open_with_own_providers(request, on_any_gpu=arguments.device_id is None)
        attach.finish(session, request)
        return session
    # Whatever has killed one child would kill this process too.
    is_at_risk = state.child_has_crashed and (arguments.validate or arguments.fallback)
    if arguments.validate == "isolated" or is_at_risk:
        from ortboot._session import isolated

        isolated.validate(request)
    return attach.open_on_gpu(request, create.new_session)


def _fall_back(request: SessionRequest, failure: Failure, fallback: Fallback | None) -> Session:
    """Return a session on the CPU, or raise the failure if the CPU would crash too."""
    if failure.problem.code == "crashed" and not runtime.is_imported():
        from ortboot._session import isolated

        if not isolated.cpu_is_safe(request.libraries):
            raise failure
    session = create.open_on_cpu(request)
    _fallback.announce(fallback, failure, request.libraries)
    return session
