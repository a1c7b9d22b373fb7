"""Provider options: from what people type to what the installed ONNX Runtime parses."""

from __future__ import annotations

import operator
import os
from typing import Any, Callable, Iterable, Mapping

from ._errors import bad_option, warn
from ._option_table import CUDA, NEWEST, OPTIONS, RENAMED, TENSORRT, VALUE_SINCE

TRUTH = {"1": True, "true": True, "yes": True, "on": True}
TRUTH.update({"0": False, "false": False, "no": False, "off": False})
UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    UNITS.update({_letter: 1024**_power, f"{_letter}ib": 1024**_power, f"{_letter}b": 1000**_power})
_FORMER_NAMES = {former: name for name, (former, _) in RENAMED.items()}


def _integer(value: Any, low: int = -(2**31), high: int = 2**31) -> int:
    if isinstance(value, str):
        number = int(value, 16 if value.strip().startswith("0x") else 10)
    elif isinstance(value, float) and value.is_integer():
        number = int(value)
    elif type(value).__name__.startswith("bool"):  # Python's or NumPy's
        raise TypeError(value)
    else:
        number = operator.index(value)
    if not low <= number < high:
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
    return _integer(value, 0, 2**64)


def _truth(value: object) -> bool:
    return TRUTH[str(value).strip().lower()]


def _member(names: tuple[str, ...], value: Any) -> str:
    text = str(getattr(value, "name", value)).strip().lower().replace("_", "")
    for number, name in enumerate(names):
        if text in (name.lower(), name.lstrip("k").lower(), str(number)):
            return name
    raise ValueError(value)


# Each kind of value: how to convert it, and what to say when that fails.
KINDS: dict[str, tuple[Callable[[Any], object], str]] = {
    "flag": (lambda value: int(_truth(value)), "true or false"),
    "switch": (_truth, "true or false"),  # TensorRT's parser takes the words but not 1 and 0
    "count": (lambda value: _integer(value, 0), "a whole number, 0 or more"),
    "integer": (_integer, "a whole number"),
    "bytes": (_size, "a number of bytes, such as 2e9 or '2GiB'"),
    "address": (lambda value: _integer(value, 0, 2**64), "an address, as an integer"),
    "text": (os.fsdecode, "a string or a path"),
}


def device_number(value: object) -> int:
    return int(convert(CUDA, "device_id", value))


def convert(provider: str, name: str, value: object) -> str:
    kind = OPTIONS[provider][name].kind
    try:
        return _member(kind, value) if isinstance(kind, tuple) else str(KINDS[kind][0](value))
    except (TypeError, ValueError, KeyError, OverflowError):
        expected = f"one of {', '.join(kind)}" if isinstance(kind, tuple) else KINDS[kind][1]
        raise bad_option(f"{name} must be {expected}, not {value!r}.") from None


def normalise(
    provider: str, options: Iterable[tuple[object, object]], release: tuple[int, ...]
) -> dict[str, str]:
    """Check options and give them today's names. `release` is () if it is unknown."""
    result: dict[str, str] = {}
    for key, value in options:
        name = str(key).strip().lower().replace("-", "_")
        name = _FORMER_NAMES.get(name, name)
        if name in OPTIONS[provider]:
            text = convert(provider, name, value)
        elif release > NEWEST:
            name, text = str(key), str(value)
        elif name in OPTIONS[TENSORRT]:
            raise bad_option(f"{key!r} is a TensorRT option; pass tensorrt=True to use it.")
        else:
            raise bad_option(f"{provider} has no option {key!r}.{nearest(name, OPTIONS[provider])}")
        if result.setdefault(name, text) != text:
            raise bad_option(f"{name} is given twice, as {result[name]} and as {text}.")
    return {name: text for name, text in result.items() if text}


def for_release(
    provider: str, options: Mapping[str, str], release: tuple[int, ...]
) -> dict[str, str]:
    """Spell checked options as one release does, and deal with those it is too old for."""
    release = release or NEWEST
    result = {}
    for name, value in options.items():
        option = OPTIONS[provider].get(name)
        since = VALUE_SINCE.get((name, value), option.since if option else 0)
        if option is None or release >= (1, since):
            former, replaced_in = RENAMED.get(name, (name, 0))
            result[former if release < (1, replaced_in) else name] = value
        elif value != option.before:
            message = f"{name}={value} needs ONNX Runtime 1.{since}; this is 1.{release[1]}."
            if not option.tuning:
                raise bad_option(
                    message, "Without it, results, memory use or streams would differ."
                )
            warn(RuntimeWarning(f"{message} It only tunes speed, and is left out."))
    return result


def nearest(word: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(word, [*choices], 1))
