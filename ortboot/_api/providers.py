"""`providers` and `provider_options`: arguments for a library that creates its own session."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ortboot._api.explain import ExplainFailures
from ortboot._data.providers import CPU, CUDA
from ortboot._data.releases import FIRST_TO_TAKE_THE_PLUGIN_BY_NAME, FIRST_WITH_OPTIONS_IN_PROVIDERS
from ortboot._errors import Failure, bad_option
from ortboot._libraries.plan import LibraryRequest
from ortboot._ort import request as requests
from ortboot._process import choice, libraries, sessions, state

if TYPE_CHECKING:
    from ortboot._gpu.devices import DeviceId


def provider_options(device_id: DeviceId = 0, **options: object) -> dict[str, str]:
    """CUDA options, checked and in the installed ONNX Runtime's spelling.

    Needs no GPU, unless it is to find the one that "auto" or a UUID stands for.
    """
    with ExplainFailures():
        request = _cuda_request(device_id, options)
        return request.on(choice.number_of(state.current(), request.device)).providers[CUDA]


def providers(device_id: DeviceId = 0, **options: object) -> list[Any]:
    """Preload, and return a `providers` argument for a library that creates its own session."""
    with ExplainFailures():
        process, request = state.current(), _cuda_request(device_id, options)
        release, wanted = sessions.release(process), LibraryRequest(cudnn=request.cudnn)
        has_options = request.providers[CUDA] != {"device_id": "0"}
        if has_options and release and release < FIRST_WITH_OPTIONS_IN_PROVIDERS:
            summary = "ONNX Runtime 1.6 takes no options in providers; see provider_options()."
            raise bad_option(summary)
    with ExplainFailures(wanted):
        loaded = libraries.preload(process, wanted, despite_problems=False)
        if loaded.problems:
            raise Failure(loaded.problems[0])
        number = choice.number_of(process, request.device)
        if loaded.ort.uses_plugin:
            _register_plugin(wanted, number, release)
        values = request.on(number).providers[CUDA]
        # A plugin's default is the first GPU that it lists, which need not be CUDA's first.
        is_the_default = values == {"device_id": "0"} and not loaded.ort.uses_plugin
        return [CUDA if is_the_default else (CUDA, values), CPU]


def _register_plugin(wanted: LibraryRequest, device_id: int, release: tuple[int, ...]) -> None:
    """Until then its name means nothing, and a library's session would be on the CPU."""
    if release < FIRST_TO_TAKE_THE_PLUGIN_BY_NAME:
        _, minor = FIRST_TO_TAKE_THE_PLUGIN_BY_NAME
        summary = f"Before 1.{minor}, ONNX Runtime does not take the CUDA plugin in providers."
        raise bad_option(summary, "Upgrade it, or use create_session() or patch().")
    sessions.prove(state.current(), wanted, device_id, sess_options=None)


def _cuda_request(device_id: DeviceId, options: dict[str, object]) -> requests.SessionRequest:
    release = sessions.release(state.current())
    given = requests.collect([(CUDA, options)], None)
    request = requests.build(given, device_id, tensorrt=False, release=release)
    if not release:  # no spelling can be right for an ONNX Runtime that is not there
        for problem in libraries.resolve(state.current(), LibraryRequest()).problems:
            if problem.code in ("ort-missing", "ort-conflict", "process-limit"):
                raise Failure(problem)
    return request
