"""Provider options, from what people type to what the installed ONNX Runtime parses."""

from __future__ import annotations

import operator
import os
from typing import Any, Callable, Iterable, Mapping, NamedTuple

from ortboot._data.providers import (
    CUDA,
    NEWEST_KNOWN_RELEASE,
    OPTIONS,
    RENAMED,
    STREAM_OPTION,
    TENSORRT,
    VALUE_SINCE,
    is_plugin_only_option,
)
from ortboot._errors import bad_option, warn
from ortboot._gpu import devices
from ortboot._gpu.devices import DeviceChoice
from ortboot._system import loader, modules, ort_install

BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
UNITS = {
    "": 1, "b": 1,
    "k": 2**10, "kib": 2**10, "kb": 10**3,
    "m": 2**20, "mib": 2**20, "mb": 10**6,
    "g": 2**30, "gib": 2**30, "gb": 10**9,
    "t": 2**40, "tib": 2**40, "tb": 10**12,
}  # fmt: skip
# These are the ranges of the C types that ONNX Runtime parses into.
INT, NON_NEGATIVE_INT, SIZE_T = range(-(2**31), 2**31), range(2**31), range(2**64)
CURRENT_NAMES = {former: name for name, (former, _) in RENAMED.items()}

STREAM_ATTRIBUTES = ("cuda_stream", "native_handle", "ptr")  # torch has two kinds, and CuPy one.
# To CUDA, 0 and this both mean the default stream. To ONNX Runtime, 0 means "make your own".
# https://docs.nvidia.com/cuda/cuda-runtime-api/stream-sync-behavior.html
CUDA_STREAM_LEGACY = "1"


def normalise(
    provider: str, options: Iterable[tuple[object, object]], release: tuple[int, ...]
) -> dict[str, str]:
    """Check options, and return them as text under their current names.

    `release` is that of the installed ONNX Runtime, or () if it is unknown.
    """
    result: dict[str, str] = {}
    for key, value in options:
        name = current_name(key)
        if name in OPTIONS[provider]:
            text = convert(provider, name, value)
        elif provider == CUDA and is_plugin_only_option(name) and _cuda_is_a_plugin():
            text = str(int(value) if isinstance(value, bool) else value)  # The plugin checks it.
        elif release > NEWEST_KNOWN_RELEASE:
            name, text = str(key), str(value)
        elif name in OPTIONS[TENSORRT]:
            raise bad_option(f"{key!r} is a TensorRT option; pass tensorrt=True to use it.")
        else:
            hint = did_you_mean(name, OPTIONS[provider])
            raise bad_option(f"{provider} has no option {key!r}.{hint}")
        if name in result and result[name] != text:
            raise bad_option(f"{name} is given twice, as {result[name]} and as {text}.")
        result[name] = text
    return {name: text for name, text in result.items() if text}


def for_release(
    provider: str, options: Mapping[str, str], release: tuple[int, ...]
) -> dict[str, str]:
    """Spell checked options as one release does.

    An option that the release is too old for is left out if that changes nothing, or with a
    warning if it changes only the speed. Otherwise it is an error.
    """
    release = release or NEWEST_KNOWN_RELEASE
    result = {}
    for name, value in _share_default_stream(options, release).items():
        option = OPTIONS[provider].get(name)
        since = first_minor_with(provider, name, value)
        if option is None or release >= (1, since):
            result[_name_in_release(name, release)] = value
        elif value != option.before:
            message = f"{name}={value} needs ONNX Runtime 1.{since}; this is 1.{release[1]}."
            if not option.tuning:
                why = "Without it, results, memory use or streams would differ."
                raise bad_option(message, why)
            warn(RuntimeWarning(f"{message} It only tunes speed, and is left out."))
    return result


def parse_device(value: object) -> DeviceChoice:
    """Check any form of `device_id`, and return its number, its UUID, "auto" or "cpu"."""
    text = convert(CUDA, "device_id", value)
    return int(text) if text.isdecimal() else text


def convert(provider: str, name: str, value: object) -> str:
    """Check the value of a known option, and return it as the text that ONNX Runtime parses."""
    kind = OPTIONS[provider][name].kind
    try:
        return str(KINDS[kind].parse(value)) if isinstance(kind, str) else _parse_enum(kind, value)
    except (TypeError, ValueError, KeyError, OverflowError):
        expected = KINDS[kind].expected if isinstance(kind, str) else f"one of {', '.join(kind)}"
        raise bad_option(f"{name} must be {expected}, not {value!r}.") from None


def current_name(key: object) -> str:
    """Return the name that the newest release has for an option, however it was typed."""
    name = str(key).strip().lower().replace("-", "_")
    return CURRENT_NAMES.get(name, name)


def first_minor_with(provider: str, name: str, value: str) -> int:
    """Return the first 1.x release that takes an option with that value, or 0 if it is unknown."""
    option = OPTIONS[provider].get(name)
    return VALUE_SINCE.get((name, value), option.since if option else 0)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest choice, to add to a message, or ""."""
    from difflib import get_close_matches

    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def _cuda_is_a_plugin() -> bool:
    return ort_install.installed(loader.this_host()).uses_plugin


def _name_in_release(name: str, release: tuple[int, ...]) -> str:
    if name not in RENAMED:
        return name
    former, replaced_in = RENAMED[name]
    return former if release < (1, replaced_in) else name


def _share_default_stream(
    options: Mapping[str, str], release: tuple[int, ...]
) -> Mapping[str, str]:
    """Make a `user_compute_stream` of 0, which is torch's default stream, mean that stream."""
    # A session with a stream of its own reports these two zeros, and they may be passed back.
    if options.get(STREAM_OPTION) != "0" or options.get("has_user_compute_stream") == "0":
        return options
    since = OPTIONS[CUDA][STREAM_OPTION].since
    if release < (1, since):
        reason = f"ONNX Runtime takes no stream before 1.{since}"
    elif options.get("enable_cuda_graph") == "1" or options.get("trt_cuda_graph_enable") == "True":
        reason = "CUDA cannot capture a graph on it"
    else:
        return {**options, STREAM_OPTION: CUDA_STREAM_LEGACY}
    message = (
        f"{STREAM_OPTION}=0 is the default stream, which cannot be shared, as {reason}. The "
        "session has a stream of its own, so synchronise before it reads your data on the GPU."
    )
    warn(RuntimeWarning(message))
    return options


def _parse_integer(value: Any, allowed: range) -> int:
    if isinstance(value, str):
        number = int(value, 16 if value.strip().startswith("0x") else 10)
    elif isinstance(value, float) and value.is_integer():
        number = int(value)
    elif type(value).__name__.startswith("bool"):  # This catches NumPy's as well as Python's.
        raise TypeError(value)
    else:
        number = operator.index(value)
    if number not in allowed:
        raise ValueError(value)
    return number


def _parse_size(value: Any) -> int:
    if isinstance(value, str):
        text = value.strip().lower()
        digits = text.rstrip("kmgtib")
        amount = int(digits) if digits.isdecimal() else float(digits)  # A float rounds 2**64 - 1.
        value = amount * UNITS[text[len(digits) :]]
    if "float" in type(value).__name__ and value >= 1:  # Below 1, a share of the GPU was meant.
        value = int(value)
    return _parse_integer(value, SIZE_T)


def _parse_stream(value: Any) -> int:
    """Return the address of a stream, which may be given as an object of torch's or CuPy's."""
    # https://nvidia.github.io/cuda-python/cuda-core/latest/interoperability.html
    if hasattr(value, "__cuda_stream__"):
        _version, address = value.__cuda_stream__()
    else:
        addresses = (getattr(value, name) for name in STREAM_ATTRIBUTES if hasattr(value, name))
        address = next(addresses, value)
    return _parse_integer(address, SIZE_T)


def _parse_device_id(value: Any) -> DeviceChoice:
    text = str(value).strip().lower()  # This suits a torch.device and a uuid.UUID too.
    if text == "cuda":
        return _current_torch_device()
    named = devices.parse_name(text)
    return _parse_integer(value, NON_NEGATIVE_INT) if named is None else named


def _current_torch_device() -> int:
    """Return the GPU that "cuda" means to torch, which is 0 unless it has been told otherwise."""
    cuda = modules.attributes("torch.cuda")
    has_started = "is_initialized" in cuda and cuda["is_initialized"]()
    return int(cuda["current_device"]()) if has_started else 0


def _parse_boolean(value: object) -> bool:
    return BOOLEANS[str(value).strip().lower()]


def _parse_enum(names: tuple[str, ...], value: object) -> str:
    """Return the name of an enum's member, which may be given by its name or its number."""
    text = str(getattr(value, "name", value)).strip().lower().replace("_", "")
    for number, name in enumerate(names):
        if text in (name.lower(), name.lstrip("k").lower(), str(number)):
            return name
    raise ValueError(value)


class Kind(NamedTuple):
    """A kind of option: the function that parses a value, and what to ask for if that fails."""

    parse: Callable[[Any], object]
    expected: str


KINDS = {
    "flag": Kind(lambda value: "1" if _parse_boolean(value) else "0", "true or false"),
    "switch": Kind(_parse_boolean, "true or false"),  # TensorRT takes the words, but not 1 and 0.
    "count": Kind(
        lambda value: _parse_integer(value, NON_NEGATIVE_INT), "a whole number, 0 or more"
    ),
    "device": Kind(
        _parse_device_id, "a GPU's number from 0, a name such as 'cuda:1', a UUID, 'auto' or 'cpu'"
    ),
    "integer": Kind(lambda value: _parse_integer(value, INT), "a whole number"),
    "bytes": Kind(_parse_size, "a number of bytes, such as 2e9 or '2GiB'"),
    "address": Kind(lambda value: _parse_integer(value, SIZE_T), "an address, as an integer"),
    "stream": Kind(_parse_stream, "a stream of torch or CuPy, or its address"),
    "text": Kind(os.fsdecode, "a string or a path"),
}
