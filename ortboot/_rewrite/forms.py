"""The nodes that take the place of a convolution.

The weights are only ever rearranged by nodes, which ONNX Runtime folds as it loads the model. So
they may be of any size, in another file, or computed. No weight of zero is made up either, as that
would spread an infinity or a NaN to outputs that it does not reach.
"""

from __future__ import annotations

import itertools
import math
from typing import Iterator, NamedTuple, Sequence

import numpy
from onnx import TensorProto

from ortboot._rewrite.builder import Builder
from ortboot._rewrite.convolution import Axis, Convolution

FIRST_WITH_RANGE = 11
# Slices take a kernel launch for each tap. A Gather and its indexes take about this many in all.
MAX_SLICES = 4
# Indexes that take no more than this share of the input's memory are made at once, and are shared.
MAX_KEPT_INDEXES = 2 / 3
ALIGNMENT = 8  # cuBLAS has its quickest kernels for rows of a multiple of so many elements.


class Input(NamedTuple):
    """A convolution's input, and a value of the same batch and lengths to read those from."""

    value: str
    like: str


class Block(NamedTuple):
    """Consecutive taps of a transposed convolution's axis, and where their products go.

    The input at position `i` adds the first of them to output `(i + shift) * stride + phase`.
    """

    taps: range
    shift: int
    phase: int


def convolve(builder: Builder, conv: Convolution, x: Input, weights: str, parts: int) -> str:
    """Multiply the weights by the patches of the input, which are made in so many parts.

    The patches hold the input once for each tap. Only one part of them is in memory at a time.
    """
    if conv.keeps_lengths and conv.taps == conv.groups == len(conv.axes) == 1:
        matrix = builder.add("Reshape", weights, [1, conv.outputs, -1])
        return builder.add("MatMul", builder.for_batch_of(x.like, matrix), x.value)

    padded = _pad(builder, conv, x.value)
    padded = builder.unshared(padded) if parts > 1 else padded
    gathers = builder.opset >= FIRST_WITH_RANGE and (parts > 1 or conv.taps > MAX_SLICES)
    form = _by_gathering if gathers else _by_slicing
    return _as_output(builder, conv, x, *form(builder, conv, x, padded, weights, parts))


def convolve_transposed(builder: Builder, conv: Convolution, x: Input, weights: str) -> str:
    """Multiply the input by each block of taps, and add the products up where they belong.

    The sum has an axis for the phases of each stride, which are then interleaved. A block spans no
    more than a stride, so that no product is larger than the output.
    """
    axes, rank, lengths = conv.axes, len(conv.axes), builder.spatial_shape(x.like)
    strides = [axis.stride for axis in axes]
    matrices = _as_matrices(builder, x, x, [conv.groups, conv.inputs])
    # Each axis grows by this many strides, which is enough for the kernel and for any padding.
    growth = [(axis.span + axis.output_padding - 1) // axis.stride for axis in axes]

    terms = []
    for blocks in itertools.product(*map(_blocks, axes)):
        starts, stops = zip(*((block.taps.start, block.taps.stop) for block in blocks))
        matrix = builder.slice(weights, 2, starts, stops)
        matrix = builder.add("Reshape", matrix, [1, conv.groups, conv.inputs, -1])
        matrix = builder.for_batch_of(x.like, builder.add("Transpose", matrix, perm=[0, 1, 3, 2]))
        product = builder.add("MatMul", matrix, matrices)
        planes = _with_all_phases(builder, product, blocks, strides)
        planes = builder.add("Reshape", planes, builder.concat([[-1, 1], lengths], axis=0))
        shifts = [block.shift for block in blocks]
        rest = [grown - shift for grown, shift in zip(growth, shifts)]
        terms.append(builder.pad(planes, [0, 0, *shifts], [0, 0, *rest]))

    lengths = builder.add("Add", lengths, growth)
    total = builder.add("Reshape", builder.sum(terms), builder.concat([[-1, *strides], lengths], 0))
    order = [0, *(each for index in range(1, rank + 1) for each in (rank + index, index))]
    interleaved = builder.add("Transpose", total, perm=order)
    whole = _as_output(builder, conv, x, interleaved, builder.add("Mul", lengths, strides))
    surplus = [
        (grown + 1) * axis.stride - axis.span - axis.output_padding + axis.pads[0][1]
        for axis, grown in zip(axes, growth)
    ]
    return builder.slice(whole, 2, [axis.pads[0][0] for axis in axes], [-each for each in surplus])


def add_bias(builder: Builder, conv: Convolution, x: str, bias: str) -> str:
    """Add a number to each channel."""
    return builder.add("Add", x, builder.add("Reshape", bias, [-1, *[1] * len(conv.axes)]))


def _as_output(builder: Builder, conv: Convolution, x: Input, result: str, lengths: str) -> str:
    """Give a result its shape. With the batch of `x`, too many channels there are an error."""
    shape = builder.concat([builder.batch(x.like), [conv.groups * conv.outputs], lengths], axis=0)
    return builder.add("Reshape", result, shape)


def _pad(builder: Builder, conv: Convolution, x: str) -> str:
    """Pad an input. Pads that depend on its lengths are looked up in a table at each run."""
    tables = [[(0, 0)], [(0, 0)], *(axis.pads for axis in conv.axes)]
    if all(len(set(table)) == 1 for table in tables):
        return builder.pad(x, *zip(*(table[0] for table in tables)))
    sizes = [len(table) for table in tables]
    rests = builder.add("Mod", builder.add("Shape", x), sizes)
    rows = builder.add("Add", rests, [0, *itertools.accumulate(sizes[:-1])])
    pads = builder.add("Gather", numpy.concatenate(tables).T.astype(numpy.int64), rows, axis=1)
    return builder.add("Pad", x, builder.add("Reshape", pads, [-1]))


def _by_gathering(
    builder: Builder, conv: Convolution, x: Input, padded: str, weights: str, parts: int
) -> tuple[str, str]:
    """Gather the patches for a part of the outputs at a time. Return the result and its lengths."""
    rows, zeros = builder.add("Flatten", padded, axis=2), [0] * len(conv.axes)
    like, has_few_indexes = padded, conv.taps <= MAX_KEPT_INDEXES * conv.groups * conv.inputs
    if has_few_indexes:
        like = builder.first_for((x.like, repr([axis.pads for axis in conv.axes])), padded)
    # These are the indexes of a channel's elements, in the channel's own shape.
    area = builder.add("Cast", builder.add("Gather", builder.area(like), 0), to=TensorProto.INT32)
    indexes = builder.add("Range", numpy.array(0, numpy.int32), area, numpy.array(1, numpy.int32))
    indexes = builder.add("Reshape", indexes, builder.spatial_shape(like))

    # Each tap reads at a fixed offset from the corner of its patch.
    spans, dilations = [axis.span for axis in conv.axes], [axis.dilation for axis in conv.axes]
    offsets = builder.add("Reshape", builder.slice(indexes, 0, zeros, spans, dilations), [1, -1, 1])
    corners = _read_by(builder, conv, indexes, 0, zeros)
    lengths, corners = builder.add("Shape", corners), builder.add("Reshape", corners, [-1])

    table = _in_equal_parts(builder, corners, parts)
    if has_few_indexes:
        positions = builder.split(builder.add("Add", offsets, table), parts)
    else:
        positions = [builder.add("Add", offsets, each) for each in builder.split(table, parts)]

    matrix, products = _as_matrix(builder, conv, weights, x), []
    for part in positions:
        patches = builder.add("Gather", rows, part, axis=1)
        patches = builder.add("Reshape", patches, [-1, conv.groups, conv.inputs * conv.taps, 0])
        products.append(builder.add("MatMul", matrix, patches))
    if parts == 1:
        return products[0], lengths
    # Concat takes time for each position on its axis, so the parts get an axis of their own.
    joined = builder.concat([builder.unsqueeze(each, [3]) for each in products], axis=3)
    joined = builder.add("Flatten", joined, axis=3)
    return builder.add("Slice", joined, [0], builder.add("Shape", corners), [1]), lengths


def _in_equal_parts(builder: Builder, row: str, parts: int) -> str:
    """Reshape a row to [parts, 1, an aligned length]. The row starts again to fill that up."""
    if parts == 1:
        return row
    length, step = builder.add("Shape", row), parts * ALIGNMENT
    filled = builder.add("Div", builder.add("Add", length, [step - 1]), [step])
    filled = builder.add("Mul", filled, [step])
    # This is at least 1 + step / length, and a division by zero would end the process.
    repeats = builder.add("Div", [step], builder.add("Add", length, [1]))
    repeats = builder.add("Mul", builder.add("Add", repeats, [1]), [2])
    row = builder.add("Slice", builder.add("Tile", row, repeats), [0], filled)
    return builder.add("Reshape", row, [parts, 1, -1])


def _by_slicing(
    builder: Builder, conv: Convolution, x: Input, padded: str, weights: str, parts: int
) -> tuple[str, str]:
    """Slice the patches for a part of the taps at a time. Return the result and its lengths."""
    if conv.taps > 1:  # The taps of each channel are to follow one another.
        padded = builder.add("Reshape", padded, [-1, 1, *[0] * len(conv.axes)])
    offsets = list(itertools.product(*(range(0, axis.span, axis.dilation) for axis in conv.axes)))
    size, products = math.ceil(conv.taps / parts), []
    for first in range(0, conv.taps, size):
        taps = [_read_by(builder, conv, padded, 2, each) for each in offsets[first : first + size]]
        joined, matrix = builder.concat(taps, axis=1), weights
        patches = Input(joined, x.like if conv.keeps_lengths else joined)
        if len(taps) < conv.taps:
            matrix = builder.add("Reshape", matrix, [0, 0, -1])
            matrix = builder.slice(matrix, 2, [first], [first + size])
        matrix = _as_matrix(builder, conv, matrix, x)
        columns = _as_matrices(builder, x, patches, [conv.groups, conv.inputs * len(taps)])
        products.append(builder.add("MatMul", matrix, columns))
    return builder.sum(products), builder.spatial_shape(patches.like)


def _as_matrix(builder: Builder, conv: Convolution, weights: str, x: Input) -> str:
    """Return weights as [1, groups, outputs, inputs * taps], to multiply patches of `x` by."""
    matrix = builder.add("Reshape", weights, [1, conv.groups, conv.outputs, -1])
    return builder.for_batch_of(x.like, matrix)


def _as_matrices(builder: Builder, x: Input, patches: Input, sizes: Sequence[int]) -> str:
    """Reshape patches of `x` to [batch, *sizes, positions]. A -1 would fail for an empty batch."""
    shape = builder.concat([builder.batch(x.like), sizes, builder.area(patches.like)], axis=0)
    return builder.add("Reshape", patches.value, shape)


def _read_by(
    builder: Builder, conv: Convolution, x: str, first_axis: int, offset: Sequence[int]
) -> str:
    """Return the elements that the tap at some offset in the kernel reads, one for each output."""
    ends = [start + 1 - axis.span for start, axis in zip(offset, conv.axes)]
    return builder.slice(x, first_axis, offset, ends, [axis.stride for axis in conv.axes])


def _with_all_phases(
    builder: Builder, product: str, blocks: Sequence[Block], strides: Sequence[int]
) -> str:
    """Give a product rows of zeros for the phases that its blocks lack.

    It goes axis by axis, so that each Pad is a quick one.
    """
    rows = 1  # One phase of the present axis has so many.
    for block, stride in reversed(list(zip(blocks, strides))):
        before, after = block.phase, stride - block.phase - len(block.taps)
        if before or after:
            product = builder.add("Reshape", product, [-1, 1, len(block.taps) * rows, 0])
            product = builder.pad(product, [0, 0, before * rows, 0], [0, 0, after * rows, 0])
        rows *= stride
    return product


def _blocks(axis: Axis) -> Iterator[Block]:
    """Divide the taps of a transposed convolution's axis into those that land side by side."""
    size = axis.stride if axis.dilation == 1 else 1
    for first in range(0, axis.taps, size):
        taps = range(first, min(first + size, axis.taps))
        yield Block(taps, *divmod(first * axis.dilation, axis.stride))
