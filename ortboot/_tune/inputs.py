"""Turning `--shape`, `--dim` and `--inputs` into the arrays with which a model is timed."""

from __future__ import annotations

import itertools
import math
import os
import pickle
import shlex
import zipfile
import zlib
from typing import Any, Collection, Dict, Iterator, Mapping, NamedTuple, Sequence, Tuple, TypeVar

import numpy

from ortboot._doctor.placement import UNNAMED_DIMENSION, Input
from ortboot._errors import bad_option

T = TypeVar("T")
Shape = Tuple[int, ...]
# A feed is what `session.run` takes: an array under the name of each input.
Feed = Dict[str, numpy.ndarray]

# This limits all the inputs together, because each timed process is sent a copy.
MAX_BYTES = 2**30
TOO_LARGE = "The inputs take more than 1 GiB. Use fewer or smaller ones."
HOW_TO_WRITE = "Write it with numpy.savez(FILE, NAME=array, ...), from plain arrays."
READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, pickle.PickleError)
NUMPY_TYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(string)": "object",
    **{f"tensor({name})": name for name in ("float16", "bool", "int8", "int16", "int32", "int64")},
    **{f"tensor({name})": name for name in ("uint8", "uint16", "uint32", "uint64")},
}
# A batch can have any size, but networks that halve an image five times need a multiple of 32.
BATCH_STEP, SIDE_STEP = 1, 32
STEP_COUNTS = (1, 2, 3, -1, -2, -3)
MAX_TRIES_WITH_ZEROS = 32  # This covers every choice among five inputs.


class GivenShape(NamedTuple):
    """One `--shape`. If it names no input, it applies to each free input that it fits."""

    name: str
    sizes: Shape


class GivenSizes(NamedTuple):
    """Each `--shape`, and each `--dim` as a dimension's name and its size."""

    shapes: Sequence[GivenShape] = ()
    dimensions: Sequence[tuple[str, int]] = ()


def read_files(paths: Sequence[str]) -> list[Feed]:
    """Return the arrays of each file, under the names that they have there."""
    files, bytes_left = [], MAX_BYTES
    for path in paths:
        try:
            bytes_left -= _unpacked_size(os.path.expanduser(path))
            if bytes_left < 0:
                raise bad_option(TOO_LARGE)
            files.append(_read_arrays(os.path.expanduser(path)))
        except READ_ERRORS as error:
            reason = getattr(error, "strerror", None)
            summary = f"{path!r} cannot be read: {reason or 'it is not a whole .npz of arrays'}."
            raise bad_option(summary, "" if reason else HOW_TO_WRITE) from error
    return files


def match_names(path: str, arrays: Feed, inputs: Sequence[Input]) -> Feed:
    """Return a file's arrays under the names of the inputs. Unnamed arrays are taken in order."""
    names = [spec.name for spec in inputs]
    in_order = {f"arr_{index}": name for index, name in enumerate(names)}
    feed = {key if key in names else in_order.get(key, key): array for key, array in arrays.items()}
    unknown = [repr(name) for name in feed if name not in names]
    if unknown or not feed:
        content = f"{', '.join(unknown)}, which is no input" if unknown else "no array"
        raise bad_option(f"{path!r} holds {content}.", _describe_inputs(inputs))
    return feed


def make_feeds(inputs: Sequence[Input], sizes: GivenSizes, files: Sequence[Feed]) -> list[Feed]:
    """Return a feed for each file, each shape of an input, or each size of a dimension.

    One that is given only once goes into every feed. An input that no file has gets made-up values.
    """
    inputs = [spec for spec in inputs if not spec.type.startswith("optional")]
    for spec in inputs:
        if spec.type not in NUMPY_TYPES:
            raise bad_option(f"The input {spec.name!r} is a {spec.type}, which tune cannot feed.")
    by_name = _assign_shapes(inputs, sizes.shapes, {name for file in files for name in file})
    by_dimension = _assign_dimensions(inputs, sizes.dimensions)
    counts = {len(given) for given in (files, *by_name.values(), *by_dimension.values())} - {0, 1}
    if len(counts) > 1:
        listed = " and ".join(map(str, sorted(counts)))
        raise bad_option(f"Give each input one shape, size or file, or all as many, not {listed}.")

    # All the shapes are worked out first, so that nothing is allocated if they are too large.
    arrays_of_feeds, shapes_of_feeds = [], []
    for index in range(max(counts, default=1)):
        arrays = _nth_or_only(files, index) if files else {}
        given = {name: _nth_or_only(each, index) for name, each in by_name.items()}
        dimensions = {name: _nth_or_only(each, index) for name, each in by_dimension.items()}
        arrays_of_feeds.append(arrays)
        shapes_of_feeds.append(_complete_shapes(inputs, given, dimensions, arrays))
    if sum(_size_in_bytes(inputs, each) for each in shapes_of_feeds) > MAX_BYTES:
        raise bad_option(TOO_LARGE)
    return [_make_feed(inputs, *each) for each in zip(shapes_of_feeds, arrays_of_feeds)]


def with_zeros(feed: Feed, made_up: Collection[str]) -> Iterator[Feed]:
    """Yield a feed, and then copies in which ever more of its made-up ones have become zeros.

    A one suits tokens, attention masks, lengths and sizes. But only a zero is an index into any
    table, such as one with a single token type, and some masks hide whatever is not zero.
    """
    names = [name for name in feed if name in made_up and feed[name].dtype.kind in "biu"]
    some = (each for count in range(len(names)) for each in itertools.combinations(names, count))
    for chosen in (*itertools.islice(some, MAX_TRIES_WITH_ZEROS), names):
        yield {**feed, **{name: numpy.zeros_like(feed[name]) for name in chosen}}


def notes_on_guesses(made_up: Sequence[Input], feed: Feed) -> list[str]:
    """Return a sentence for each way in which made-up inputs may be unlike the real ones."""
    arrays = [(spec, feed[spec.name]) for spec in made_up if spec.name in feed]
    scalars = [spec.name for spec, array in arrays if array.ndim == 0 and spec.has_rank is None]
    # Tokens and their masks have a batch and a length. Counts, lengths and sizes have less.
    sizes = [spec.name for spec, array in arrays if array.dtype.kind in "iu" and array.ndim < 2]
    notes = []
    if scalars:
        notes.append(
            f"A scalar is fed to {', '.join(scalars)}, as ONNX Runtime cannot tell one from an "
            "input of unknown rank. If that is wrong, pass --shape."
        )
    if sizes:
        notes.append(
            f"Ones or zeros are fed to {', '.join(sizes)}. For lengths, sizes or counts, which "
            "decide how much work is done, pass real values with --inputs."
        )
    return notes


def shapes_of(feed: Feed) -> tuple[Shape, ...]:
    return tuple(array.shape for array in feed.values())


def with_other_shapes(inputs: Sequence[Input], feed: Feed) -> Iterator[Feed]:
    """Yield copies of a feed in which one free dimension is longer, and then shorter.

    That is the last free dimension of the first input that has any and is not empty. It changes in
    every input that shares it.
    """
    free = [spec for spec in inputs if spec.is_free and spec.name in feed]
    first = next((spec for spec in free if feed[spec.name].size), None)
    if first is None:
        return
    axis = max(index for index, size in enumerate(first.shape) if isinstance(size, str))
    dimension, length = first.shape[axis], feed[first.name].shape[axis]
    for count in STEP_COUNTS:
        new_length = length + count * (SIDE_STEP if axis else BATCH_STEP)
        if new_length > 0:
            resized = {
                spec.name: _resize(feed[spec.name], spec, dimension, length, new_length)
                for spec in free
            }
            yield {**feed, **resized}


def _unpacked_size(path: str) -> int:
    if not zipfile.is_zipfile(path):
        return os.path.getsize(path)
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _read_arrays(path: str) -> Feed:
    """Read a file that `numpy.savez` or `numpy.save` has written."""
    with open(path, "rb") as file:
        content = numpy.load(file, allow_pickle=False)
        arrays = {"arr_0": content} if isinstance(content, numpy.ndarray) else dict(content)
    if not all(isinstance(array, numpy.ndarray) for array in arrays.values()):
        raise ValueError("a zip archive of other files")
    return arrays


def _describe_inputs(inputs: Sequence[Input]) -> str:
    return f"The model takes {', '.join(map(str, inputs)) or 'no input'}."


def _nth_or_only(items: Sequence[T], index: int) -> T:
    return items[index] if len(items) > 1 else items[0]


def _assign_shapes(
    inputs: Sequence[Input], shapes: Sequence[GivenShape], in_files: set[str]
) -> dict[str, list[Shape]]:
    """Return the shapes that are given for each input. `in_files` names those that have arrays."""
    named = {shape.name for shape in shapes}
    remaining = [spec for spec in inputs if spec.name not in named | in_files]
    # A shape with no name is meant for the free inputs, if there are any.
    for_unnamed = [spec for spec in remaining if spec.is_free] or remaining

    by_name: dict[str, list[Shape]] = {}
    for name, sizes in shapes:
        if name in in_files:
            raise bad_option(f"The input {name!r} is given by both --shape and --inputs.")
        meant = [spec for spec in inputs if spec.name == name] if name else for_unnamed
        fitting = [spec for spec in meant if _fits(spec, sizes)]
        if not fitting:
            typed = (f"{name}=" if name else "") + ",".join(map(str, sizes))
            raise bad_option(f"--shape {typed} fits no input.", _describe_inputs(inputs))
        for spec in fitting:
            by_name.setdefault(spec.name, []).append(sizes)
    return by_name


def _assign_dimensions(
    inputs: Sequence[Input], dimensions: Sequence[tuple[str, int]]
) -> dict[str, list[int]]:
    """Return the sizes that are given for each named dimension."""
    names = {size for spec in inputs for size in spec.shape} - {UNNAMED_DIMENSION}
    by_name: dict[str, list[int]] = {}
    for name, size in dimensions:
        if name not in names:
            raise bad_option(f"No input has a dimension named {name!r}.", _describe_inputs(inputs))
        by_name.setdefault(name, []).append(size)
    return by_name


def _fits(spec: Input, sizes: Shape) -> bool:
    """Return whether an input can have a shape."""
    if not spec.shape and not spec.has_rank:
        return True
    if len(sizes) != len(spec.shape):
        return False
    return all(isinstance(own, str) or own == size for own, size in zip(spec.shape, sizes))


def _complete_shapes(
    inputs: Sequence[Input], given: Mapping[str, Shape], dimensions: Mapping[str, int], arrays: Feed
) -> dict[str, Shape]:
    """Return the shape of every input. A dimension's size carries over to those with its name."""
    shapes = {**given, **{name: array.shape for name, array in arrays.items()}}
    known_sizes: dict[Any, int] = dict(dimensions)
    for spec in inputs:
        if spec.name in shapes:
            if not _fits(spec, shapes[spec.name]):
                summary = f"An array for {spec.name!r} has the shape {list(shapes[spec.name])}."
                raise bad_option(summary, _describe_inputs(inputs))
            for dimension, size in zip(spec.shape, shapes[spec.name]):
                if dimensions.get(str(dimension), size) != size:
                    raise bad_option(f"--dim and {spec.name!r} disagree on {dimension}.")
                known_sizes[dimension] = size
    known_sizes.pop(UNNAMED_DIMENSION, None)

    for spec in inputs:
        if spec.name not in shapes and spec.has_rank is False:
            raise bad_option(
                f"The input {spec.name!r} has an unknown rank, and no shape is given for it.",
                f"Pass --shape {spec.name}=N,N,... ([] for a scalar), or --inputs FILE.npz.",
            )
        if spec.name not in shapes:
            shapes[spec.name] = tuple(_size_of(spec, each, known_sizes) for each in spec.shape)
    return shapes


def _size_of(spec: Input, dimension: int | str, known_sizes: Mapping[int | str, int]) -> int:
    """Return the size of one of an input's dimensions, or raise if it is free and not known."""
    if isinstance(dimension, int):
        return dimension
    if dimension in known_sizes:
        return known_sizes[dimension]
    pattern = ",".join(str(size) if isinstance(size, int) else "N" for size in spec.shape)
    flag = shlex.quote(f"{dimension}=N")
    by_name = "" if dimension == UNNAMED_DIMENSION else f"--dim {flag} or "
    raise bad_option(
        f"The input {spec} has a free dimension, and no size is given for it.",
        f"Pass {by_name}--shape {spec.name}={pattern} with a number for each N, "
        "or --inputs FILE.npz.",
    )


def _size_in_bytes(inputs: Sequence[Input], shapes: Mapping[str, Shape]) -> int:
    # A size of 0 counts as 1, since NumPy refuses even an empty array with vast dimensions.
    return sum(
        math.prod(size or 1 for size in shapes[spec.name])
        * numpy.dtype(NUMPY_TYPES[spec.type]).itemsize
        for spec in inputs
    )


def _make_feed(inputs: Sequence[Input], shapes: Mapping[str, Shape], arrays: Feed) -> Feed:
    """Return a feed with the user's arrays, and made-up ones for the other inputs."""
    feed = {}
    for spec in inputs:
        if spec.name in arrays:
            feed[spec.name] = _convert(spec, arrays[spec.name])
        else:
            feed[spec.name] = _make_up(spec, shapes[spec.name])
    return feed


def _convert(spec: Input, array: numpy.ndarray) -> numpy.ndarray:
    """Convert an array to an input's type. Floats may be rounded, but no other value may change."""
    dtype = numpy.dtype(NUMPY_TYPES[spec.type])
    suitable_kinds = "U" if dtype.kind == "O" else "biuf"  # These are NumPy's text and numbers.
    if array.dtype.kind in suitable_kinds:
        with numpy.errstate(all="ignore"):
            converted = array.astype(dtype, order="C")
        if dtype.kind == "f" or numpy.array_equal(converted, array):
            return converted
    raise bad_option(f"The input {spec.name!r} takes {spec.type}; its array holds {array.dtype}.")


def _make_up(spec: Input, shape: Shape) -> numpy.ndarray:
    """Return an array for an input, which is the same each time."""
    dtype = numpy.dtype(NUMPY_TYPES[spec.type])
    if dtype.kind == "O":
        raise bad_option(f"The input {spec.name!r} takes text, which needs --inputs FILE.npz.")
    if dtype.kind == "f":
        return numpy.asarray(numpy.random.default_rng(0).random(shape, "float32"), dtype)
    return numpy.ones(shape, dtype)  # Where these will not do, `with_zeros` has others.


def _resize(
    array: numpy.ndarray, spec: Input, dimension: int | str, length: int, new_length: int
) -> numpy.ndarray:
    """Give a dimension a new length. Values are repeated, as made-up ones might be out of range."""
    axes = [
        axis
        for axis, size in enumerate(spec.shape)
        if size == dimension and array.shape[axis] == length
    ]
    if dimension == UNNAMED_DIMENSION:  # Dimensions without names need not be the same one.
        axes = axes[-1:]
    for axis in axes:
        array = array.take(range(new_length), axis, mode="wrap")
    return array
