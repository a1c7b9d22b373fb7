"""A request for a session, and the many ways to write `providers` and `provider_options`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable, List, Mapping, NamedTuple, Sequence, Tuple

from ortboot._data.providers import (
    CONV_SEARCH_OPTION,
    CPU,
    CUDA,
    GRAPH_OPTION,
    NEWEST_KNOWN_RELEASE,
    OPTIONS,
    STREAM_OPTION,
    TENSORRT,
)
from ortboot._errors import bad_option
from ortboot._gpu.devices import CPU_DEVICE, DeviceChoice
from ortboot._libraries.plan import LibraryRequest, absolute_folders
from ortboot._ort import construct, options
from ortboot._ort.settings import NO_SETTINGS, Settings

if TYPE_CHECKING:
    from ortboot._ort.protocols import Providers, SessionOptions

SUFFIX = "ExecutionProvider"
FULL_NAMES = {
    spelling.lower(): name
    for name in (CUDA, TENSORRT, CPU)
    for spelling in (name, name[: -len(SUFFIX)])
}
# A set of providers has no order, so it is sorted by these ranks. Any other name has the rank 0.
RANK_IN_A_SET = {TENSORRT: -2, CUDA: -1, CPU: 1}
ADDRESS_OPTIONS = (
    *(name for name, option in OPTIONS[CUDA].items() if option.kind in ("address", "stream")),
    "has_user_compute_stream",
)
# Options stay a list of pairs until they are checked, so that one that is given twice is noticed.
Items = List[Tuple[object, object]]


class SessionRequest(NamedTuple):
    """All that is needed to open a session, with every argument checked."""

    device: DeviceChoice
    libraries: LibraryRequest
    # The providers are in order of precedence, and spelt for the installed ONNX Runtime.
    providers: Providers = {}  # noqa: RUF012
    # These are the stream objects among the options, which must live as long as the session.
    streams: tuple[object, ...] = ()
    model: str | bytes = b""
    sess_options: SessionOptions | None = None
    validate: bool = True
    keep_memory: bool = False

    def on_gpu(self, device_id: int) -> SessionRequest:
        """Return the request with the number that its device has turned out to stand for."""
        providers = {
            name: {**values, "device_id": str(device_id)} if name in OPTIONS else values
            for name, values in self.providers.items()
        }
        return self._replace(device=device_id, providers=providers)

    def on_cpu(self) -> SessionRequest:
        """Return the request for the same model on the CPU."""
        return self._replace(providers={CPU: {}})

    def without_cuda(self) -> SessionRequest:
        """Return the request for its other providers, which are usually just the CPU."""
        others = {name: values for name, values in self.providers.items() if name not in OPTIONS}
        return self._replace(providers=others or {CPU: {}})

    def with_search_paths(self, search_paths: Any) -> SessionRequest:
        """Return the request with folders to search first, which this checks."""
        folders = (*absolute_folders(search_paths), *self.libraries.search_paths)
        return self._replace(libraries=self.libraries._replace(search_paths=folders))

    def without_tensorrt(self) -> SessionRequest:
        """Return the request for CUDA alone."""
        others = {name: values for name, values in self.providers.items() if name != TENSORRT}
        return self._replace(providers=others, libraries=self.libraries._replace(tensorrt=False))

    def without_addresses(self) -> SessionRequest:
        """Return the request for another process, where our streams would be wild pointers."""
        providers = {
            name: {key: value for key, value in values.items() if key not in ADDRESS_OPTIONS}
            for name, values in self.providers.items()
        }
        return self._replace(providers=providers, streams=())

    def has_graphs_of_ours(self, release: tuple[int, ...]) -> bool:
        """Return whether the request asks for CUDA graphs, and ortboot can capture them.

        That takes a stream, which an old release does not accept, nor one with another allocator.
        """
        values = self.providers.get(CUDA, {})
        takes_stream = release >= (1, OPTIONS[CUDA][STREAM_OPTION].since)
        has_own_allocator = values.get("gpu_external_alloc", "0") != "0"
        return values.get(GRAPH_OPTION) == "1" and takes_stream and not has_own_allocator

    def with_stream_for_graphs(self, stream: int) -> SessionRequest:
        """Return the request with a stream of ortboot's in place of ONNX Runtime's graphs."""
        ours = {GRAPH_OPTION: "0", STREAM_OPTION: str(stream)}
        return self._replace(providers={**self.providers, CUDA: {**self.providers[CUDA], **ours}})

    def with_defaults(self, release: tuple[int, ...]) -> SessionRequest:
        """Return the request with ortboot's defaults wherever the caller has not chosen."""
        if CUDA not in self.providers:
            return self
        providers = dict(self.providers)
        # ONNX Runtime's default, the exhaustive search, is slow and can kill a threaded process.
        if (release or NEWEST_KNOWN_RELEASE) >= (1, OPTIONS[CUDA][CONV_SEARCH_OPTION].since):
            providers[CUDA] = {CONV_SEARCH_OPTION: "HEURISTIC", **providers[CUDA]}
        # ONNX Runtime adds the CPU anyway, but then it warns even of the shape arithmetic that it
        # puts there itself.
        if construct.config_entry(self.sess_options, construct.DISABLE_CPU_FALLBACK) != "1":
            providers.setdefault(CPU, {})
        return self._replace(providers=providers)


class GivenOptions(NamedTuple):
    """The providers and options that a caller passed, in one shape but not yet checked."""

    providers: dict[str, Items]
    unassigned: Items  # These options name no provider.

    @property
    def lacks_cuda(self) -> bool:
        """Whether there are providers, but neither CUDA nor TensorRT."""
        return bool(self.providers) and not any(name in OPTIONS for name in self.providers)

    def by_provider(self, tensorrt: bool) -> dict[str, Items]:
        """Return each provider's options, including the unassigned ones that are meant for it."""
        items = {name: list(own) for name, own in self.providers.items()}
        for key, value in self.unassigned:
            for_tensorrt = tensorrt and options.current_name(key).startswith("trt_")
            items.setdefault(TENSORRT if for_tensorrt else CUDA, []).append((key, value))
        return items


def collect(providers: object, provider_options: object) -> GivenOptions:
    """Bring every form of these two arguments into one shape."""
    pairs = _as_pairs([CUDA] if providers is None else providers)
    unassigned: Items = []
    if isinstance(provider_options, Mapping):
        for key, value in provider_options.items():
            if isinstance(value, Mapping) and str(key).endswith(SUFFIX):
                pairs.append((key, value))  # This is the form that get_provider_options() returns.
            else:
                unassigned.append((key, value))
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
            unassigned += values.items()
    return GivenOptions(by_provider, unassigned)


def build(
    given: GivenOptions,
    device_id: object,
    tensorrt: bool,
    release: tuple[int, ...],
    *,
    defaults: Settings = NO_SETTINGS,
    use_cuda: bool = True,
) -> SessionRequest:
    """Check the options and the device, and return a request that has no model yet.

    It has no CUDA if the device is the CPU, or if `use_cuda` is False. CUDA's options are checked
    even then, so that a mistake shows on every machine.
    """
    names = list(given.providers)
    gpu_names = [TENSORRT, CUDA] if tensorrt or TENSORRT in names else [CUDA]
    items = given.by_provider(tensorrt=TENSORRT in gpu_names)
    for name in (*gpu_names, *names):
        items[name] = _with_defaults(items.get(name, []), defaults.options.get(name, {}))
    checked = {name: options.normalise(name, items[name], release) for name in gpu_names}
    device = _one_device(device_id, checked.values(), default=defaults.device or 0)

    providers = {name: {str(key): str(value) for key, value in items[name]} for name in names}
    may_lack_cuda = given.lacks_cuda and (device == CPU_DEVICE or not use_cuda)
    first_gpu = 0 if may_lack_cuda else _index_of_first_gpu_provider(names)
    if device == CPU_DEVICE:
        return SessionRequest(device, LibraryRequest()).on_cpu()
    if not use_cuda:
        return SessionRequest(device, LibraryRequest(), providers).without_cuda()

    for name, values in checked.items():
        providers[name] = options.for_release(name, {"device_id": str(device), **values}, release)
    order = [*names[:first_gpu], *gpu_names, *names[first_gpu:]]
    providers = {name: providers[name] for name in order}

    gpu_items = [item for name in gpu_names for item in items[name]]
    streams = [value for key, value in gpu_items if options.current_name(key) == STREAM_OPTION]
    uses_cudnn = providers[CUDA].get("enable_cudnn") != "0"
    libraries = LibraryRequest(cudnn=uses_cudnn, tensorrt=TENSORRT in providers)
    return SessionRequest(device, libraries, providers, tuple(streams))


def devices_in(items: Mapping[str, Items]) -> list[object]:
    """Return each `device_id` among the options of the GPU providers."""
    of_the_gpu = [item for name in items if name in OPTIONS for item in items[name]]
    return [value for key, value in of_the_gpu if options.current_name(key) == "device_id"]


def entries_of(providers: object) -> list[Any]:
    """Return `providers` as a list. Each entry should be a name or a (name, options) pair."""
    if isinstance(providers, str) or _is_pair(providers) or not isinstance(providers, Iterable):
        return [providers]
    if isinstance(providers, (set, frozenset)):
        return sorted(providers, key=lambda name: (RANK_IN_A_SET.get(name, 0), str(name)))
    return list(providers.items() if isinstance(providers, Mapping) else providers)


def full_name(name: str) -> str:
    """Return ONNX Runtime's name for a provider that may be given as, say, "cuda"."""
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


def _index_of_first_gpu_provider(names: list[str]) -> int:
    """Find the first GPU provider, and raise if there is none or if it would get no node."""
    for index, name in enumerate(names):
        if name in OPTIONS:
            if CPU in names[:index]:
                raise bad_option(f"{CPU} is listed before {name}, so it would take every node.")
            return index
    hints = "".join(options.did_you_mean(name, OPTIONS) for name in names if name != CPU)
    raise bad_option(
        f"providers={names!r} lists no GPU provider.{hints}",
        "For the CPU, pass device_id='cpu'. To accept any list, pass fallback='auto'.",
    )


def _with_defaults(items: Items, defaults: Mapping[str, object]) -> Items:
    named = {options.current_name(key) for key, _ in items}
    missing = [key for key in defaults if options.current_name(key) not in named]
    return [*items, *((key, defaults[key]) for key in missing)]


def _one_device(
    argument: object, provider_options: Iterable[dict[str, str]], default: DeviceChoice
) -> DeviceChoice:
    """Return the device that the argument and the options name, and raise if they disagree."""
    given = [values["device_id"] for values in provider_options if "device_id" in values]
    if argument is not None:
        given.append(options.convert(CUDA, "device_id", argument))
    if len(set(given)) > 1:
        raise bad_option(f"device_id is given as both {' and '.join(sorted(set(given)))}.")
    return options.parse_device(given[0]) if given else default
