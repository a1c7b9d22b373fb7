"""The many ways to write `providers` and `provider_options`, reduced to one."""

from __future__ import annotations

from typing import Any, Iterable, List, Mapping, NamedTuple, Sequence, Tuple

from ortboot._data.providers import CPU, CUDA, OPTIONS, STREAM_OPTION, TENSORRT
from ortboot._errors import bad_option
from ortboot._gpu.devices import Device
from ortboot._ort import options, streams

SUFFIX = "ExecutionProvider"
FULL_NAMES = {
    spelling.lower(): name
    for name in (CUDA, TENSORRT, CPU)
    for spelling in (name, name[: -len(SUFFIX)])
}
PLACE_IN_A_SET = {TENSORRT: -2, CUDA: -1, CPU: 1}  # which has no order; any other name is at 0
OF_ONE_PROCESS = (
    *(name for name, option in OPTIONS[CUDA].items() if option.kind in ("address", "stream")),
    "has_user_compute_stream",
)
Items = List[Tuple[object, object]]  # not a dict, so that an option given twice can be noticed


class Given(NamedTuple):
    """What the caller passed, in one shape but not yet checked."""

    providers: dict[str, Items]  # in order of precedence
    shared: Items  # options that name no provider

    def by_provider(self, tensorrt: bool) -> dict[str, Items]:
        """With each shared option given to the provider that it is meant for."""
        items = {name: list(own) for name, own in self.providers.items()}
        for key, value in self.shared:
            for_tensorrt = tensorrt and options.todays_name(key).startswith("trt_")
            items.setdefault(TENSORRT if for_tensorrt else CUDA, []).append((key, value))
        return items


class SessionRequest(NamedTuple):
    device: Device
    providers: dict[str, dict[str, str]]  # in order of precedence, spelt for the installed ORT
    streams: tuple[object, ...] = ()  # as they were given, to be kept as long as the session

    @property
    def cudnn(self) -> bool:
        return self.providers[CUDA].get("enable_cudnn") != "0"

    @property
    def tensorrt(self) -> bool:
        return TENSORRT in self.providers

    def on(self, device_id: int) -> SessionRequest:
        """With the number that `device` has turned out to stand for."""
        providers = {
            name: {**values, "device_id": str(device_id)} if name in OPTIONS else values
            for name, values in self.providers.items()
        }
        return self._replace(device=device_id, providers=providers)

    def without_tensorrt(self) -> SessionRequest:
        others = {name: values for name, values in self.providers.items() if name != TENSORRT}
        return self._replace(providers=others)

    def without_addresses(self) -> SessionRequest:
        """For another process, in which this one's streams and allocators are wild pointers."""
        providers = {
            name: {key: value for key, value in values.items() if key not in OF_ONE_PROCESS}
            for name, values in self.providers.items()
        }
        return SessionRequest(self.device, providers)


def collect(providers: object, provider_options: object) -> Given:
    pairs = _as_pairs([CUDA] if providers is None else providers)
    shared: Items = []
    if isinstance(provider_options, Mapping):
        for key, value in provider_options.items():
            if isinstance(value, Mapping) and str(key).endswith(SUFFIX):
                pairs.append((key, value))  # the form that get_provider_options() returns
            else:
                shared.append((key, value))
    elif isinstance(provider_options, Sequence) and not isinstance(provider_options, (str, bytes)):
        if provider_options and len(provider_options) != len(pairs):
            counts = f"{len(pairs)} and {len(provider_options)}"
            raise bad_option(f"providers and provider_options differ in length ({counts}).")
        pairs += [(name, values or {}) for (name, _), values in zip(pairs, provider_options)]
    elif provider_options is not None:
        raise bad_option(f"provider_options must be a dict or a list, not {provider_options!r}.")

    by_provider: dict[str, Items] = {}
    for name, values in pairs:
        if not isinstance(values, Mapping):
            raise bad_option(f"The options for {name} must be a dict, not {values!r}.")
        if name:
            by_provider.setdefault(full_name(name), []).extend(values.items())
        else:
            shared += values.items()
    return Given(by_provider, shared)


def build(
    given: Given, device_id: object, tensorrt: bool, release: tuple[int, ...]
) -> SessionRequest:
    names = list(given.providers)
    first_gpu = _first_gpu_provider(names)
    gpu_names = [TENSORRT, CUDA] if tensorrt or TENSORRT in names else [CUDA]

    every = given.by_provider(tensorrt=TENSORRT in gpu_names)
    items = {name: every.get(name, []) for name in gpu_names}
    checked = {name: options.normalise(name, items[name], release) for name in gpu_names}
    device = _one_device(device_id, list(checked.values()))

    providers = {}
    for name in dict.fromkeys([*names[:first_gpu], *gpu_names, *names[first_gpu:]]):
        if name in checked:
            values = {"device_id": str(device), **checked[name]}
            values = streams.with_the_default_shared(values, release)
            providers[name] = options.for_release(name, values, release)
        else:
            providers[name] = {str(key): str(value) for key, value in given.providers[name]}
    all_items = [item for name in gpu_names for item in items[name]]
    given_streams = [value for key, value in all_items if options.todays_name(key) == STREAM_OPTION]
    return SessionRequest(device, providers, tuple(given_streams))


def entries_of(providers: object) -> list[Any]:
    """Each is yet to be checked, and should be a name or a (name, options) pair."""
    if isinstance(providers, str) or _is_pair(providers) or not isinstance(providers, Iterable):
        return [providers]
    if isinstance(providers, (set, frozenset)):
        return sorted(providers, key=lambda name: (PLACE_IN_A_SET.get(name, 0), str(name)))
    return list(providers.items() if isinstance(providers, Mapping) else providers)


def full_name(name: str) -> str:
    return FULL_NAMES.get(name.lower(), name)


def _as_pairs(providers: object) -> list[tuple[str, object]]:
    pairs: list[tuple[str, object]] = []
    for entry in entries_of(providers):
        if isinstance(entry, str):
            pairs.append((entry, {}))
        elif _is_pair(entry):
            pairs.append(tuple(entry))
        else:
            raise bad_option(f"A provider must be a name or a (name, options) pair, not {entry!r}.")
    return pairs


def _is_pair(entry: Any) -> bool:
    if not isinstance(entry, (tuple, list)) or len(entry) != 2:
        return False
    name, values = entry
    return isinstance(name, str) and isinstance(values, Mapping)


def _first_gpu_provider(names: list[str]) -> int:
    """Its place in the list."""
    for index, name in enumerate(names):
        if name in OPTIONS:
            if CPU in names[:index]:
                raise bad_option(f"{CPU} is listed before {name}, so it would take every node.")
            return index
    hints = "".join(options.suggestion(name, OPTIONS) for name in names if name != CPU)
    raise bad_option(
        f"providers={names!r} lists no GPU provider.{hints}",
        "To allow a CPU session when the GPU cannot be used, pass fallback='cpu'.",
    )


def _one_device(argument: object, provider_options: list[dict[str, str]]) -> Device:
    given = [values["device_id"] for values in provider_options if "device_id" in values]
    if argument is not None:
        given.append(options.convert(CUDA, "device_id", argument))
    if len(set(given)) > 1:
        raise bad_option(f"device_id is given as both {' and '.join(sorted(set(given)))}.")
    return options.as_device(given[0]) if given else 0
