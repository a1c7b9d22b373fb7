"""The public functions `patch` and `unpatch`, and the checking of their arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from ortboot import _fallback
from ortboot._advice.explain import ExplainFailures
from ortboot._data.providers import OPTIONS, STREAM_OPTION
from ortboot._libraries.plan import absolute_folders
from ortboot._ort import options, settings
from ortboot._ort import request as requests
from ortboot._ort.settings import Settings
from ortboot._patch import workers, wrappers
from ortboot._system.ort_install import installed_release

if TYPE_CHECKING:
    from ortboot._ort.request import Items
    from ortboot._types import Device, Fallback, Paths, ProviderOptions


def patch(
    device_id: Device | None = None,
    *,
    override_cpu: bool | Callable[[str | None], object] = False,
    provider_options: ProviderOptions | None = None,
    fallback: Fallback | None = None,
    search_paths: Paths = (),
    keep_memory: bool = False,
) -> None:
    """Give every InferenceSession in this process the checks of `create_session`.

    A session that asks for CUDA, for TensorRT or for no provider then runs on the GPU, or its
    constructor raises an OrtbootError. The same holds in workers that multiprocessing starts later.
    This imports ONNX Runtime, but does not start the driver. Only applications should call it.

    Under `ortboot run`, that command's flags fill in the arguments that are left out.

    Args:
        device_id: The device for every session, in any form that `create_session` takes. By default
            each session gets the GPU that it asks for.
        override_cpu: True also moves sessions that ask for the CPU. A function decides for each
            of them, and is given the model's path, or None for a model in bytes.
        provider_options: Options that override those of the libraries, whose others are kept.
        fallback: "cpu" gives a session its other providers, with a `FallbackWarning`, if the GPU
            cannot be used. "auto" does the same, but is silent on a machine with no NVIDIA GPU.
        search_paths: A folder, or several, to search before wheels, conda and the system.
        keep_memory: True keeps the memory of a large run until `release_memory` is called.

    Raises:
        OrtbootError: An argument is wrong, or ONNX Runtime cannot be imported.

    Warns:
        RuntimeWarning: The installed files show that no session will be able to use the GPU.
    """
    with ExplainFailures():
        _fallback.check(fallback)
        chosen = parse_device_and_options(device_id, provider_options)._replace(
            override_cpu=override_cpu if callable(override_cpu) else bool(override_cpu),
            fallback=fallback,
            search_paths=absolute_folders(search_paths),
            keep_memory=bool(keep_memory),
        )
    wrappers.install(chosen.over(settings.of_run))
    workers.hand_on_settings()


def unpatch() -> None:
    """Undo `patch`. Sessions that exist stay as they are. Without a patch, this does nothing."""
    wrappers.uninstall()


def parse_device_and_options(device_id: object, provider_options: object) -> Settings:
    """Check these two arguments now, so that a mistake is not raised from inside some library."""
    given, release = requests.collect(None, provider_options), installed_release()
    request = requests.build(given, device_id, tensorrt=True, release=release)
    items = given.by_provider(tensorrt=True)
    names_a_device = device_id is not None or bool(requests.devices_in(items))
    return Settings(
        device=request.device if names_a_device else None,
        options={name: _checked(name, each, release) for name, each in items.items()},
    )


def _checked(provider: str, items: Items, release: tuple[int, ...]) -> dict[str, object]:
    """Return a provider's options as text, which can be sent to another process."""
    if provider not in OPTIONS:
        return {str(key): str(value) for key, value in items}
    values: dict[str, object] = {**options.normalise(provider, items, release)}
    values.pop("device_id", None)
    for key, value in items:
        if options.current_name(key) == STREAM_OPTION:
            values[STREAM_OPTION] = value  # A stream's address lasts only as long as its object.
    return values
