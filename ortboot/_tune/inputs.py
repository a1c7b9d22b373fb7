"""From `--shape` and `--inputs` to the arrays that a model is timed with."""

from __future__ import annotations

import math
from typing import Dict, Iterator, Mapping, NamedTuple, Sequence, Tuple, TypeVar

import numpy

from ortboot._doctor.signature import UNNAMED_DIMENSION, Input
from ortboot._errors import bad_option

T = TypeVar("T")
Shape = Tuple[int, ...]
Feed = Dict[str, numpy.ndarray]

MOST_BYTES = 2**30  # of all inputs together, as each timed process is sent a copy
TOO_LARGE = "The inputs take more than 1 GiB. Use fewer or smaller ones."
NUMPY_TYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(string)": "object",
    **{f"tensor({name})": name for name in ("float16", "bool", "int8", "int16", "int32", "int64")},
    **{f"tensor({name})": name for name in ("uint8", "uint16", "uint32", "uint64")},
}
# Networks that halve an image five times need a multiple of 32. A batch can have any size.
STEP_OF_A_BATCH, STEP_OF_A_SIDE = 1, 32
STEPS = (1, 2, 3, -1, -2, -3)


class GivenShape(NamedTuple):
    name: str  # of the input, or "" for each free one that it fits
    sizes: Shape


def feeds(
    inputs: Sequence[Input], shapes: Sequence[GivenShape], files: Sequence[Feed]
) -> list[Feed]:
    """One for each file, or for each shape of an input. What is given once goes into them all."""
    inputs = [each for each in inputs if not each.type.startswith("optional")]
    for each in inputs:
        if each.type not in NUMPY_TYPES:
            raise bad_option(f"The input {each.name!r} is a {each.type}, which tune cannot feed.")
    by_name = _shapes_by_name(inputs, shapes, taken={name for file in files for name in file})
    counts = {len(given) for given in (files, *by_name.values())} - {0, 1}
    if len(counts) > 1:
        listed = " and ".join(map(str, sorted(counts)))
        raise bad_option(f"Give each input one shape or file, or all as many, not {listed}.")

    arrays, sizes = [], []
    for index in range(max(counts, default=1)):
        arrays.append(_nth(files, index) if files else {})
        given = {name: _nth(each, index) for name, each in by_name.items()}
        sizes.append(_all_shapes(inputs, given, arrays[index]))
    if sum(_bytes(inputs, each) for each in sizes) > MOST_BYTES:
        raise bad_option(TOO_LARGE)
    return [_feed(inputs, *case) for case in zip(sizes, arrays)]


def shapes_of(feed: Feed) -> tuple[Shape, ...]:
    return tuple(array.shape for array in feed.values())


def with_other_shapes(inputs: Sequence[Input], feed: Feed) -> Iterator[Feed]:
    """The last free dimension of the first input that has one, longer and then shorter."""
    free = [each for each in inputs if each.is_free and each.name in feed]
    if not free:
        return
    axis = max(index for index, size in enumerate(free[0].shape) if isinstance(size, str))
    dimension, length = free[0].shape[axis], feed[free[0].name].shape[axis]
    for steps in STEPS:
        other = length + steps * (STEP_OF_A_SIDE if axis else STEP_OF_A_BATCH)
        if length > 0 and other > 0:
            changed = {
                each.name: _stretched(feed[each.name], each, dimension, length, other)
                for each in free
            }
            yield {**feed, **changed}


def _stretched(
    array: numpy.ndarray, spec: Input, dimension: int | str, length: int, other: int
) -> numpy.ndarray:
    """Real values are repeated, as made-up ones might be out of range."""
    axes = [
        axis
        for axis, size in enumerate(spec.shape)
        if size == dimension and array.shape[axis] == length
    ]
    for axis in axes[-1:] if dimension == UNNAMED_DIMENSION else axes:
        array = array.take(range(other), axis, mode="wrap")
    return array


def _nth(items: Sequence[T], index: int) -> T:
    return items[index] if len(items) > 1 else items[0]


def _shapes_by_name(
    inputs: Sequence[Input], shapes: Sequence[GivenShape], taken: set[str]
) -> dict[str, list[Shape]]:
    named = {shape.name for shape in shapes}
    open_ones = [each for each in inputs if each.name not in named | taken]
    by_name: dict[str, list[Shape]] = {}
    for name, sizes in shapes:
        if name in taken:
            raise bad_option(f"The input {name!r} is given by both --shape and --inputs.")
        if name:
            fitting = [each for each in inputs if each.name == name and _fits(each, sizes)]
        else:
            choice = [each for each in open_ones if each.is_free] or open_ones
            fitting = [each for each in choice if _fits(each, sizes)]
        if not fitting:
            typed = (f"{name}=" if name else "") + ",".join(map(str, sizes))
            raise bad_option(f"--shape {typed} fits no input.", takes(inputs))
        for each in fitting:
            by_name.setdefault(each.name, []).append(sizes)
    return by_name


def takes(inputs: Sequence[Input]) -> str:
    return f"The model takes {', '.join(map(str, inputs)) or 'no input'}."


def _fits(spec: Input, sizes: Shape) -> bool:
    if not spec.shape:  # which ONNX Runtime also reports of an unknown rank
        return True
    pairs = zip(spec.shape, sizes)
    return len(sizes) == len(spec.shape) and all(isinstance(a, str) or a == b for a, b in pairs)


def _all_shapes(
    inputs: Sequence[Input], given: Mapping[str, Shape], arrays: Feed
) -> dict[str, Shape]:
    """A dimension's size carries over to the other inputs that have its name."""
    shapes = {**given, **{name: array.shape for name, array in arrays.items()}}
    known: dict[int | str, int] = {}
    for each in inputs:
        if each.name in shapes:
            if not _fits(each, shapes[each.name]):
                found = f"An array for {each.name!r} has the shape {list(shapes[each.name])}."
                raise bad_option(found, takes(inputs))
            known.update(zip(each.shape, shapes[each.name]))
    known.pop(UNNAMED_DIMENSION, None)

    for each in inputs:
        if each.name not in shapes:
            shapes[each.name] = tuple(_size(each, size, known) for size in each.shape)
    return shapes


def _size(spec: Input, dimension: int | str, known: Mapping[int | str, int]) -> int:
    if isinstance(dimension, int):
        return dimension
    if dimension in known:
        return known[dimension]
    form = ",".join(str(size) if isinstance(size, int) else "N" for size in spec.shape)
    raise bad_option(
        f"The input {spec} has a free dimension, and no size is given for it.",
        f"Pass --shape {spec.name}={form} with a number for each N, or --inputs FILE.npz.",
    )


def _bytes(inputs: Sequence[Input], shapes: Mapping[str, Shape]) -> int:
    return sum(
        math.prod(shapes[each.name]) * numpy.dtype(NUMPY_TYPES[each.type]).itemsize
        for each in inputs
    )


def _feed(inputs: Sequence[Input], shapes: Mapping[str, Shape], arrays: Feed) -> Feed:
    return {
        each.name: _converted(each, arrays[each.name])
        if each.name in arrays
        else _made_up(each, shapes[each.name])
        for each in inputs
    }


def _converted(spec: Input, array: numpy.ndarray) -> numpy.ndarray:
    """NumPy's float64 and int64 are taken for narrower types, unless a whole number changes."""
    wanted = numpy.dtype(NUMPY_TYPES[spec.type])
    is_text = array.dtype.kind == "U"
    if is_text == (wanted.kind == "O") and array.dtype.kind in "Ubiuf":
        with numpy.errstate(all="ignore"):
            converted = array.astype(wanted, order="C")
        if wanted.kind == "f" or numpy.array_equal(converted, array):
            return converted
    raise bad_option(f"The input {spec.name!r} takes {spec.type}; its array holds {array.dtype}.")


def _made_up(spec: Input, shape: Shape) -> numpy.ndarray:
    kind = numpy.dtype(NUMPY_TYPES[spec.type])
    if kind.kind == "O":
        raise bad_option(f"The input {spec.name!r} takes text, which needs --inputs FILE.npz.")
    if kind.kind == "f":
        return numpy.asarray(numpy.random.default_rng(0).random(shape, "float32"), kind)
    return numpy.ones(shape, kind)  # which is valid as a token, a mask and a length
