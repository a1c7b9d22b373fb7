"""Writing ONNX nodes, in the spelling of any opset from 7."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, Hashable, Sequence, Union

import numpy
from onnx import NodeProto, helper, numpy_helper

# An operand is the name of a value, or else the integers of a constant.
Operand = Union[str, int, Sequence[int], numpy.ndarray]

END = 2**62  # A slice that stops here runs to the end of its axis.
FIRST_WITH_SLICE_INPUTS, FIRST_WITH_PAD_INPUTS, FIRST_WITH_AXES_INPUT = 10, 11, 13
FIRST_WITH_NUM_OUTPUTS = 18
# CUDA's Pad is many times as quick if it pads only the last two axes, of no more than so many.
MOST_AXES_OF_A_QUICK_PAD = 4


class Builder:
    """Collects the nodes of one graph. A node that is asked for twice is written once.

    `broadcasts_to_empty` says whether the MatMul that will run them can take an empty batch.
    """

    def __init__(self, opset: int, broadcasts_to_empty: bool) -> None:
        self.opset, self._broadcasts_to_empty = opset, broadcasts_to_empty
        self._prefix = ""
        self._nodes: list[NodeProto] = []
        self._outputs: dict[Hashable, str] = {}
        self._firsts: dict[Hashable, str] = {}
        self._uses: Counter[str] = Counter()

    def begin(self, output: str) -> None:
        """Start on the nodes that are to compute a value, after which they are named."""
        self._prefix, self._nodes = output, []

    def finish(self, result: str, name: str) -> list[NodeProto]:
        """Return the nodes since `begin`. The last gets that name, and computes the value."""
        if not self._nodes or self._nodes[-1].output[0] != result:  # An earlier node computes it.
            self._write(object(), "Identity", [result], {})
        self._nodes[-1].name, self._nodes[-1].output[0] = name, self._prefix
        self._outputs.popitem()
        return self._nodes

    def add(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        key = operator, *inputs, repr(attributes)
        return self._outputs.get(key) or self._write(key, operator, inputs, attributes)

    def for_batch_of(self, x: str, weights: str) -> str:
        """Return weights whose first axis is 1 in a form that MatMul takes for any batch of `x`."""
        if self._broadcasts_to_empty or self.opset < FIRST_WITH_SLICE_INPUTS:
            return weights
        return self.add("Slice", weights, [0], self.batch(x))  # This is empty if the batch is.

    def unshared(self, x: str) -> str:
        """Return a tensor itself the first time, and after that a copy that is like no other.

        ONNX Runtime merges equal nodes. For two convolutions of one input, it would keep all the
        parts that the first has made until the second has had them.
        """
        self._uses[x] += 1
        return self.slice(x, 0, [0], [END + 1 - self._uses[x]])

    def concat(self, parts: Sequence[Operand], axis: int) -> str:
        """Join any number of tensors."""
        first = parts[0]
        is_alone = len(parts) == 1 and isinstance(first, str)
        return str(first) if is_alone else self.add("Concat", *parts, axis=axis)

    def split(self, x: str, parts: int) -> list[str]:
        """Cut a tensor into so many equal parts, along its first axis."""
        if parts == 1:
            return [x]
        count = {"num_outputs": parts} if self.opset >= FIRST_WITH_NUM_OUTPUTS else {}
        name = self.add("Split", x, **count)
        names = [f"{name}:{index}" for index in range(parts)]
        if self._nodes and self._nodes[-1].name == name:  # Otherwise it was written earlier.
            self._nodes[-1].output[:] = names
        return names

    def sum(self, terms: Sequence[str]) -> str:
        """Add up terms, in such a way that each is computed only when its turn has come.

        Of a node's inputs, ONNX Runtime first computes the one that was written last.
        """
        return functools.reduce(functools.partial(self.add, "Add"), terms)

    def unsqueeze(self, x: str, axes: Sequence[int]) -> str:
        """Insert axes of length 1."""
        if self.opset >= FIRST_WITH_AXES_INPUT:
            return self.add("Unsqueeze", x, axes)
        return self.add("Unsqueeze", x, axes=axes)

    def slice(
        self,
        x: str,
        first_axis: int,
        starts: Sequence[int],
        ends: Sequence[int],
        steps: Sequence[int] = (),
    ) -> str:
        """Slice consecutive axes. An end of 0 cuts nothing off, and a negative one counts back."""
        axes = list(range(first_axis, first_axis + len(starts)))
        ends, has_steps = [end or END for end in ends], any(step != 1 for step in steps)
        if not has_steps and not any(starts) and min(ends) == END:
            return x
        if self.opset == FIRST_WITH_SLICE_INPUTS and first_axis > 0:
            # This Slice is inferred to keep the length of a named axis, and ONNX Runtime would then
            # give it a buffer of the wrong size. A Reshape hides the names.
            x = self.add("Reshape", x, self.add("Shape", x))
        if self.opset >= FIRST_WITH_SLICE_INPUTS:
            return self.add("Slice", x, starts, ends, axes, steps or [1] * len(axes))
        x = self.add("Slice", x, starts=starts, ends=ends, axes=axes)
        # The old Slice has no steps, but the mean of a window of one is that very element.
        windows = {"kernel_shape": [1] * len(axes), "strides": steps}
        return self.add("AveragePool", x, **windows) if has_steps else x

    def pad(self, x: str, before: Sequence[int], after: Sequence[int]) -> str:
        """Put so many zeros before and after each axis. The first two must get none."""
        pads = [*before, *after]
        if not any(pads):
            return x
        if len(before) > MOST_AXES_OF_A_QUICK_PAD:
            return self._pad_volumes(x, before, after)
        if self.opset >= FIRST_WITH_PAD_INPUTS:
            return self.add("Pad", x, pads)
        return self.add("Pad", x, pads=pads)

    def spatial_shape(self, x: str) -> str:
        """Return the sizes of a tensor's axes after the first two."""
        return self.slice(self.add("Shape", x), 0, [2], [END])

    def batch(self, x: str) -> str:
        """Return the size of a tensor's first axis, in a list of one."""
        return self.slice(self.add("Shape", x), 0, [0], [1])

    def area(self, x: str) -> str:
        """Return the product of a tensor's spatial lengths, in a list of one."""
        return self.slice(self.add("Shape", self.add("Flatten", x, axis=2)), 0, [1], [END])

    def first_for(self, key: Hashable, value: str) -> str:
        """Return the value that was first given with a key."""
        return self._firsts.setdefault(key, value)

    def _pad_volumes(self, x: str, before: Sequence[int], after: Sequence[int]) -> str:
        """Pad the last three of five axes: first each plane, and then each stack of planes."""
        shape = self.add("Shape", x)
        depth, sides = self.slice(shape, 0, [2], [3]), self.slice(shape, 0, [3], [END])
        planes = self.add("Reshape", x, self.concat([[-1, 1], sides], axis=0))
        planes = self.pad(planes, [0, 0, *before[3:]], [0, 0, *after[3:]])
        stacks = self.add("Reshape", planes, self.concat([[-1, 1], depth, self.area(planes)], 0))
        stacks = self.pad(stacks, [0, 0, before[2], 0], [0, 0, after[2], 0])
        return self.add(
            "Reshape", stacks, self.add("Add", shape, numpy.add(before, after).tolist())
        )

    def _constant(self, value: Operand) -> str:
        # Before version 4 of the format, an initializer would have to be an input of the model too.
        array = value if isinstance(value, numpy.ndarray) else numpy.array(value, numpy.int64)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._outputs:
            self._write(key, "Constant", [], {"value": numpy_helper.from_array(array)})
        return self._outputs[key]

    def _write(
        self, key: Hashable, operator: str, inputs: Sequence[str], attributes: dict[str, Any]
    ) -> str:
        name = self._outputs[key] = f"{self._prefix}/ortboot/{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name
