"""What `patch` makes of a library's call: which ones move to the GPU, and with which options."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Collection, Mapping, NamedTuple, Optional, Sequence

from ortboot._data.providers import CPU, CUDA, OPTIONS, TENSORRT
from ortboot._errors import Failure, log
from ortboot._gpu.devices import Device
from ortboot._ort import options
from ortboot._ort import request as requests
from ortboot._ort.request import Given, Items, SessionRequest

# Providers that take no node from the CPU, so that listing one is no choice of hardware.
NO_ACCELERATOR = (CPU, "AzureExecutionProvider")
ByModel = Callable[[Optional[str]], object]


class Overrides(NamedTuple):
    """The application's word, which counts for more than any library's."""

    device: Device | None
    options: Mapping[str, Items]  # by provider
    cudnn: bool


class Call(NamedTuple):
    """A library's request for a session, as ONNX Runtime got it."""

    model: str | bytes
    entries: Sequence[Any]  # of `providers`
    provider_options: object

    @property
    def names(self) -> list[str]:
        """Also of a call that is malformed, since that may be none of our business."""
        firsts = [e[0] if isinstance(e, (tuple, list)) and e else e for e in self.entries]
        return [requests.full_name(str(name)) for name in firsts]


def overrides_from(
    device_id: object, provider_options: object, release: tuple[int, ...]
) -> Overrides:
    """Raises a mistake now, rather than from inside some library."""
    given = requests.collect(None, provider_options)
    checked = requests.build(given, device_id, tensorrt=True, release=release)
    items = given.by_provider(tensorrt=True)
    names_a_device = device_id is not None or bool(_devices_in(items))
    return Overrides(checked.device if names_a_device else None, items, checked.cudnn)


def is_for_the_gpu(call: Call, override_cpu: bool | ByModel) -> bool:
    before_the_cpu = _before_the_cpu(call.names)
    if not call.names or any(name in OPTIONS for name in before_the_cpu):
        return True
    if any(name not in NO_ACCELERATOR for name in before_the_cpu):
        return False
    if callable(override_cpu):
        return bool(override_cpu(call.model if isinstance(call.model, str) else None))
    return override_cpu


def request_for(
    call: Call, overrides: Overrides, known: Collection[str], release: tuple[int, ...]
) -> SessionRequest:
    """`known` are the providers that this ONNX Runtime has heard of."""
    given = requests.collect(call.entries or None, call.provider_options)
    theirs = given.by_provider(tensorrt=TENSORRT in given.providers)
    devices = _devices_in(theirs) if overrides.device is None else [overrides.device]

    items: dict[str, Items] = {}
    left_to_ort: dict[str, dict[str, str]] = {}
    for name in _providers_to_ask_for(list(theirs), known):
        merged = [*overrides.options.get(name, ()), *theirs.get(name, ())]
        items[name], left_to_ort[name] = _sift(name, merged, release)

    device = devices[0] if devices else None
    request = requests.build(Given(items, []), device, tensorrt=False, release=release)
    providers = {name: {**left_to_ort[name], **each} for name, each in request.providers.items()}
    return request._replace(providers=providers)


def _before_the_cpu(names: list[str]) -> list[str]:
    """Any later provider gets no node."""
    return list(itertools.takewhile(lambda name: name != CPU, names))


def _providers_to_ask_for(names: list[str], known: Collection[str]) -> list[str]:
    if not any(name in OPTIONS for name in _before_the_cpu(names)):
        names = [CUDA, *names]
    for name in names:
        if name not in known and name not in OPTIONS:
            log(f"{name} is left out: this ONNX Runtime has no such provider")
    # TensorRT always has CUDA behind it, which `build` puts in its place.
    return [name for name in dict.fromkeys([*names, CUDA]) if name in known or name in OPTIONS]


def _sift(provider: str, items: Items, release: tuple[int, ...]) -> tuple[Items, dict[str, str]]:
    """The first value of each option: those that ortboot can read, and those for ORT to judge."""
    first: dict[str, tuple[object, object]] = {}
    for key, value in items:
        first.setdefault(options.todays_name(key), (key, value))
    if provider not in OPTIONS:
        return list(first.values()), {}
    first.pop("device_id", None)

    readable, others = [], {}
    for key, value in first.values():
        try:
            options.normalise(provider, [(key, value)], release)
            readable.append((key, value))
        except Failure:
            others[str(key)] = str(value)
    return readable, others


def _devices_in(items: Mapping[str, Items]) -> list[object]:
    of_the_gpu = [item for name in items if name in OPTIONS for item in items[name]]
    return [value for key, value in of_the_gpu if options.todays_name(key) == "device_id"]
