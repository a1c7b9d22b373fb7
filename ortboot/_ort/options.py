"""Provider options: from what people type to what the installed ONNX Runtime parses."""

from __future__ import annotations

import operator
import os
from typing import Any, Callable, Iterable, Mapping, NamedTuple

from ortboot._data.providers import (
    CUDA,
    NEWEST_KNOWN_RELEASE,
    OPTIONS,
    RENAMED,
    TENSORRT,
    VALUE_SINCE,
)
from ortboot._errors import bad_option, warn
from ortboot._gpu import devices
from ortboot._gpu.devices import Device
from ortboot._ort import streams
from ortboot._system import modules

TRUTH = {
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
# The C types that ONNX Runtime parses into.
INT, NON_NEGATIVE_INT, SIZE_T = range(-(2**31), 2**31), range(2**31), range(2**64)
TODAYS_NAMES = {former: name for name, (former, _) in RENAMED.items()}


def _integer(value: Any, allowed: range) -> int:
    if isinstance(value, str):
        number = int(value, 16 if value.strip().startswith("0x") else 10)
    elif isinstance(value, float) and value.is_integer():
        number = int(value)
    elif type(value).__name__.startswith("bool"):  # Python's or NumPy's
        raise TypeError(value)
    else:
        number = operator.index(value)
    if number not in allowed:
        raise ValueError(value)
    return number


def _size(value: Any) -> int:
    if isinstance(value, str):
        text = value.strip().lower()
        digits = text.rstrip("kmgtib")
        amount = int(digits) if digits.isdecimal() else float(digits)  # a float would round 2**64-1
        value = amount * UNITS[text[len(digits) :]]
    if "float" in type(value).__name__ and value >= 1:  # below 1, a share of the GPU was meant
        value = int(value)
    return _integer(value, SIZE_T)


def _stream(value: Any) -> int:
    return _integer(streams.address_of(value), SIZE_T)


def _device(value: Any) -> Device:
    text = str(value).strip().lower()  # which suits a torch.device and a uuid.UUID too
    if text == "cuda":
        return _torchs_current_device()
    named = devices.named_by(text)
    return _integer(value, NON_NEGATIVE_INT) if named is None else named


def _torchs_current_device() -> int:
    """Where torch puts a tensor for "cuda": on GPU 0, unless it has been told otherwise."""
    cuda = modules.attributes("torch.cuda")
    has_started = "is_initialized" in cuda and cuda["is_initialized"]()
    return int(cuda["current_device"]()) if has_started else 0


def _truth(value: object) -> bool:
    return TRUTH[str(value).strip().lower()]


def _member(names: tuple[str, ...], value: object) -> str:
    text = str(getattr(value, "name", value)).strip().lower().replace("_", "")
    for number, name in enumerate(names):
        if text in (name.lower(), name.lstrip("k").lower(), str(number)):
            return name
    raise ValueError(value)


class Kind(NamedTuple):
    convert: Callable[[Any], object]
    expected: str  # what to say when that fails


KINDS = {
    "flag": Kind(lambda value: "1" if _truth(value) else "0", "true or false"),
    "switch": Kind(_truth, "true or false"),  # TensorRT's parser takes the words but not 1 and 0
    "count": Kind(lambda value: _integer(value, NON_NEGATIVE_INT), "a whole number, 0 or more"),
    "device": Kind(_device, "a GPU's number from 0, a name such as 'cuda:1', a UUID or 'auto'"),
    "integer": Kind(lambda value: _integer(value, INT), "a whole number"),
    "bytes": Kind(_size, "a number of bytes, such as 2e9 or '2GiB'"),
    "address": Kind(lambda value: _integer(value, SIZE_T), "an address, as an integer"),
    "stream": Kind(_stream, "a stream of torch or CuPy, or its address"),
    "text": Kind(os.fsdecode, "a string or a path"),
}


def as_device(value: object) -> Device:
    text = convert(CUDA, "device_id", value)
    return int(text) if text.isdecimal() else text


def convert(provider: str, name: str, value: object) -> str:
    kind = _kind(OPTIONS[provider][name].kind)
    try:
        return str(kind.convert(value))
    except (TypeError, ValueError, KeyError, OverflowError):
        raise bad_option(f"{name} must be {kind.expected}, not {value!r}.") from None


def todays_name(key: object) -> str:
    name = str(key).strip().lower().replace("-", "_")
    return TODAYS_NAMES.get(name, name)


def normalise(
    provider: str, options: Iterable[tuple[object, object]], release: tuple[int, ...]
) -> dict[str, str]:
    """Check options and give them today's names. `release` is () if it is unknown."""
    result: dict[str, str] = {}
    for key, value in options:
        name = todays_name(key)
        if name in OPTIONS[provider]:
            text = convert(provider, name, value)
        elif release > NEWEST_KNOWN_RELEASE:
            name, text = str(key), str(value)
        elif name in OPTIONS[TENSORRT]:
            raise bad_option(f"{key!r} is a TensorRT option; pass tensorrt=True to use it.")
        else:
            hint = suggestion(name, OPTIONS[provider])
            raise bad_option(f"{provider} has no option {key!r}.{hint}")
        if name in result and result[name] != text:
            raise bad_option(f"{name} is given twice, as {result[name]} and as {text}.")
        result[name] = text
    return {name: text for name, text in result.items() if text}


def first_minor_with(provider: str, name: str, value: str) -> int:
    """The first 1.x release that takes a checked option with that value; 0 for an unknown one."""
    option = OPTIONS[provider].get(name)
    return VALUE_SINCE.get((name, value), option.since if option else 0)


def for_release(
    provider: str, options: Mapping[str, str], release: tuple[int, ...]
) -> dict[str, str]:
    """Spell checked options as one release does, and deal with those it is too old for."""
    release = release or NEWEST_KNOWN_RELEASE
    result = {}
    for name, value in options.items():
        option = OPTIONS[provider].get(name)
        since = first_minor_with(provider, name, value)
        if option is None or release >= (1, since):
            result[_spelling(name, release)] = value
        elif value != option.before:
            message = f"{name}={value} needs ONNX Runtime 1.{since}; this is 1.{release[1]}."
            if not option.tuning:
                why = "Without it, results, memory use or streams would differ."
                raise bad_option(message, why)
            warn(RuntimeWarning(f"{message} It only tunes speed, and is left out."))
    return result


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to add to a message, or ""."""
    from difflib import get_close_matches

    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def _kind(kind: str | tuple[str, ...]) -> Kind:
    if isinstance(kind, str):
        return KINDS[kind]
    return Kind(lambda value: _member(kind, value), f"one of {', '.join(kind)}")


def _spelling(name: str, release: tuple[int, ...]) -> str:
    if name not in RENAMED:
        return name
    former, replaced_in = RENAMED[name]
    return former if release < (1, replaced_in) else name
