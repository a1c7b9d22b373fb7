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


class Block(NamedTuple):
    """Consecutive taps of a transposed convolution's axis, and where their products go.

    The input at position `i` adds the first of them to output `(i + shift) * stride + phase`.
    """

    taps: range
    shift: int
    phase: int


def convolve(builder: Builder, conv: Convolution, x: str, weights: str, parts: int) -> str:
    """Multiply the weights by the patches of the input, which are made in so many parts.

    The patches hold the input once for each tap. Only one part of them is in memory at a time.
    Groups are the better thing to divide, as their results need not be added up.
    """
    is_pointwise = all(axis == Axis(1, 1, axis.dilation, [(0, 0)]) for axis in conv.axes)
    if is_pointwise and conv.groups == len(conv.axes) == 1:
        return builder.add("MatMul", builder.add("Reshape", weights, [0, -1]), x)

    padded, results = _pad(builder, conv, x), []
    for groups in _divide(conv.groups, parts):
        channels = _part_of(builder, padded, 1, groups, conv.groups, each=conv.inputs)
        total = None
        for taps in _divide(conv.taps, math.ceil(parts / conv.groups)):
            if len(taps) > 1 and conv.taps > MAX_SLICES and builder.opset >= FIRST_WITH_RANGE:
                indexes = _indexes(builder, conv, padded, taps)
                rows = builder.add("Flatten", channels, axis=2)
                patches = builder.add("Gather", rows, indexes, axis=1)
            else:
                patches = _sliced_patches(builder, conv, channels, taps)
            left = _weights_of(builder, conv, weights, groups, taps)
            right = builder.as_matrices(patches, len(groups), conv.inputs * len(taps))
            total = builder.sum(total, builder.add("MatMul", left, right))
        results.append(str(total))
    return _as_output(builder, conv, x, builder.concat(results, 1), builder.spatial_shape(patches))


def convolve_transposed(builder: Builder, conv: Convolution, x: str, weights: str) -> str:
    """Multiply the input by each block of taps, and add the products up where they belong.

    The sum has an axis for the phases of each stride, which are then interleaved. A block spans no
    more than a stride, so that no product is larger than the output.
    """
    axes, rank, lengths = conv.axes, len(conv.axes), builder.spatial_shape(x)
    matrices = builder.as_matrices(x, conv.groups, conv.inputs)
    # Each axis grows by this many strides, which is enough for the kernel and for any padding.
    growth = [(axis.span + axis.output_padding - 1) // axis.stride for axis in axes]

    total = None
    for blocks in itertools.product(*map(_blocks, axes)):
        starts, stops = zip(*((block.taps.start, block.taps.stop) for block in blocks))
        counts = [len(block.taps) for block in blocks]
        matrix = builder.slice(weights, 2, starts, stops)
        matrix = builder.add("Reshape", matrix, [conv.groups, conv.inputs, -1])
        product = builder.add("MatMul", builder.add("Transpose", matrix, perm=[0, 2, 1]), matrices)
        product = builder.add("Reshape", product, builder.concat([[-1, *counts], lengths], 0))
        phases, shifts = [block.phase for block in blocks], [block.shift for block in blocks]
        later_phases = [a.stride - phase - count for a, phase, count in zip(axes, phases, counts)]
        later_shifts = [grown - shift for grown, shift in zip(growth, shifts)]
        term = builder.pad(product, [0, *phases, *shifts], [0, *later_phases, *later_shifts])
        total = builder.sum(total, term)

    order = [0, *(each for index in range(1, rank + 1) for each in (rank + index, index))]
    lengths = builder.add("Mul", builder.add("Add", lengths, growth), [a.stride for a in axes])
    whole = _as_output(builder, conv, x, builder.add("Transpose", str(total), perm=order), lengths)
    surplus = [
        (grown + 1) * axis.stride - axis.span - axis.output_padding + axis.pads[0][1]
        for axis, grown in zip(axes, growth)
    ]
    return builder.slice(whole, 2, [axis.pads[0][0] for axis in axes], [-each for each in surplus])


def add_bias(builder: Builder, conv: Convolution, x: str, bias: str) -> str:
    """Add a number to each channel."""
    return builder.add("Add", x, builder.add("Reshape", bias, [-1, *[1] * len(conv.axes)]))


def _as_output(builder: Builder, conv: Convolution, x: str, result: str, lengths: str) -> str:
    """Give a result its shape. With the batch of `x`, too many channels there are an error."""
    shape = builder.concat([builder.batch(x), [conv.groups * conv.outputs], lengths], axis=0)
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


def _weights_of(
    builder: Builder, conv: Convolution, weights: str, groups: range, taps: range
) -> str:
    """Return the weights of some groups and taps, as [groups, outputs, inputs * taps]."""
    weights = _part_of(builder, weights, 0, groups, conv.groups, each=conv.outputs)
    if len(taps) < conv.taps:
        weights = _part_of(builder, builder.add("Reshape", weights, [0, 0, -1]), 2, taps, conv.taps)
    return builder.add("Reshape", weights, [len(groups), conv.outputs, -1])


def _sliced_patches(builder: Builder, conv: Convolution, x: str, taps: range) -> str:
    """Return what some taps read, as [batch * channels, taps, *output] or in that order."""
    if len(taps) > 1:
        x = builder.add("Reshape", x, [-1, 1, *[0] * len(conv.axes)])
    kernel = itertools.product(*(range(0, axis.span, axis.dilation) for axis in conv.axes))
    offsets = itertools.islice(kernel, taps.start, taps.stop)
    return builder.concat([_read_by(builder, conv, x, 2, each) for each in offsets], axis=1)


def _indexes(builder: Builder, conv: Convolution, padded: str, taps: range) -> str:
    """Return where in a flattened channel some taps read, as [taps, *output]."""
    axes, zeros = conv.axes, [0] * len(conv.axes)
    area = builder.add("Gather", builder.add("Shape", builder.add("Flatten", padded, axis=2)), 1)
    area = builder.add("Cast", area, to=TensorProto.INT32)
    places = builder.add("Range", numpy.array(0, numpy.int32), area, numpy.array(1, numpy.int32))
    places = builder.add("Reshape", places, builder.spatial_shape(padded))

    spans, dilations = [axis.span for axis in axes], [axis.dilation for axis in axes]
    offsets = builder.slice(places, 0, zeros, spans, dilations)
    offsets = builder.add("Reshape", offsets, [conv.taps, *[1] * len(axes)])
    corners = _read_by(builder, conv, places, 0, zeros)
    return builder.add("Add", _part_of(builder, offsets, 0, taps, conv.taps), corners)


def _read_by(
    builder: Builder, conv: Convolution, x: str, first_axis: int, offset: Sequence[int]
) -> str:
    """Return the elements that the tap at some offset in the kernel reads, one for each output."""
    ends = [start + 1 - axis.span for start, axis in zip(offset, conv.axes)]
    return builder.slice(x, first_axis, offset, ends, [axis.stride for axis in conv.axes])


def _blocks(axis: Axis) -> Iterator[Block]:
    """Divide the taps of a transposed convolution's axis into those that land side by side."""
    size = axis.stride if axis.dilation == 1 else 1
    for first in range(0, axis.taps, size):
        taps = range(first, min(first + size, axis.taps))
        yield Block(taps, *divmod(first * axis.dilation, axis.stride))


def _divide(count: int, parts: int) -> list[range]:
    """Divide a count into so many even ranges, or into as many as there can be."""
    bounds = sorted({count * index // parts for index in range(parts + 1)})
    return [range(start, stop) for start, stop in zip(bounds, bounds[1:])]


def _part_of(builder: Builder, x: str, axis: int, part: range, count: int, each: int = 1) -> str:
    """Return a range of an axis that holds `count` items of `each` elements.

    The last range is left open, so that an input with too many channels is still an error.
    """
    return builder.slice(x, axis, [part.start * each], [part.stop % count * each])
