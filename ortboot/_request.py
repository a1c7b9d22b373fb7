"""The many ways to write `providers` and `provider_options`, reduced to one."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from . import _options
from ._errors import bad_option
from ._option_table import CPU, CUDA, OPTIONS, TENSORRT

SUFFIX = "ExecutionProvider"
_SPELLINGS = {
    spelling.lower(): name
    for name in (CUDA, TENSORRT, CPU)
    for spelling in (name, name[: -len(SUFFIX)])
}


class Request(NamedTuple):
    device_id: int
    providers: dict[str, dict[str, str]]  # in order of precedence, spelt for the installed ORT

    @property
    def cudnn(self) -> bool:
        return self.providers[CUDA].get("enable_cudnn") != "0"

    @property
    def tensorrt(self) -> bool:
        return TENSORRT in self.providers


def collect(providers: Any, provider_options: Any) -> dict[str, list[tuple[Any, Any]]]:
    """Each provider's name, in order, with every option given for it in any form."""
    entries = [CUDA] if providers is None else providers
    if isinstance(entries, str) or _is_pair(entries):
        entries = [entries]
    if not isinstance(entries, Sequence):
        raise bad_option(f"providers must be a list, not {providers!r}.")
    for entry in entries:
        if not isinstance(entry, str) and not _is_pair(entry):
            raise bad_option(f"A provider must be a name or a (name, options) pair, not {entry!r}.")
    pairs = [(entry, {}) if isinstance(entry, str) else tuple(entry) for entry in entries]

    if isinstance(provider_options, Mapping):
        for key, value in provider_options.items():
            if isinstance(value, Mapping) and str(key).endswith(SUFFIX):
                pairs.append((key, value))  # the form that get_provider_options() returns
            else:
                pairs.append(("", {key: value}))
    elif isinstance(provider_options, Sequence) and not isinstance(provider_options, (str, bytes)):
        if provider_options and len(provider_options) != len(pairs):
            counts = f"{len(pairs)} and {len(provider_options)}"
            raise bad_option(f"providers and provider_options differ in length ({counts}).")
        pairs += [(name, options or {}) for (name, _), options in zip(pairs, provider_options)]
    elif provider_options is not None:
        raise bad_option(f"provider_options must be a dict or a list, not {provider_options!r}.")

    collected: dict[str, list[tuple[Any, Any]]] = {}
    for name, options in pairs:
        if not isinstance(options, Mapping):
            raise bad_option(f"The options for {name} must be a dict, not {options!r}.")
        collected.setdefault(_SPELLINGS.get(name.lower(), name), []).extend(options.items())
    return collected


def build(
    collected: Mapping[str, Sequence[tuple[Any, Any]]],
    device_id: object,
    tensorrt: bool,
    release: tuple[int, ...],
) -> Request:
    given = {name: list(options) for name, options in collected.items() if name}
    names = list(given)
    gpu = [name for name in names if name in OPTIONS]
    if not gpu:
        hints = "".join(_options.nearest(name, OPTIONS) for name in names if name != CPU)
        raise bad_option(
            f"providers={names!r} lists no GPU provider.{hints}",
            "To allow a CPU session when the GPU cannot be used, pass fallback='cpu'.",
        )
    first = names.index(gpu[0])
    if CPU in names[:first]:
        raise bad_option(f"{CPU} is listed before {gpu[0]}, so it would take every node.")
    gpu = [TENSORRT, CUDA] if tensorrt or TENSORRT in gpu else [CUDA]
    for key, value in collected.get("", ()):  # one dict for both GPU providers
        given.setdefault(gpu[0] if str(key).startswith("trt_") else CUDA, []).append((key, value))

    checked = {name: _options.normalise(name, given.get(name, ()), release) for name in gpu}
    devices = {int(options["device_id"]) for options in checked.values() if "device_id" in options}
    if device_id is not None:
        devices.add(_options.device_number(device_id))
    if len(devices) > 1:
        raise bad_option(f"device_id is given as both {' and '.join(map(str, sorted(devices)))}.")
    device = max(devices, default=0)

    providers = {}
    for name in dict.fromkeys([*names[:first], *gpu, *names[first:]]):
        if name in checked:
            options = {"device_id": str(device), **checked[name]}
            providers[name] = _options.for_release(name, options, release)
        else:
            providers[name] = {str(key): str(value) for key, value in given[name]}
    return Request(device, providers)


def _is_pair(entry: Any) -> bool:
    sized = isinstance(entry, (tuple, list)) and len(entry) == 2
    return sized and isinstance(entry[0], str) and isinstance(entry[1], Mapping)
