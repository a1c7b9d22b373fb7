"""The types of a tensor's elements that can be bound by address."""

from __future__ import annotations

from typing import NamedTuple


class ElementType(NamedTuple):
    """A type's name in ONNX Runtime, its number in onnx.TensorProto, and its size in bytes."""

    ort_name: str
    number: int
    size: int


# The key is the name that NumPy, torch and CuPy have for the type. NumPy lacks bfloat16.
ELEMENT_TYPES = {
    "float32": ElementType("tensor(float)", 1, 4),
    "uint8": ElementType("tensor(uint8)", 2, 1),
    "int8": ElementType("tensor(int8)", 3, 1),
    "uint16": ElementType("tensor(uint16)", 4, 2),
    "int16": ElementType("tensor(int16)", 5, 2),
    "int32": ElementType("tensor(int32)", 6, 4),
    "int64": ElementType("tensor(int64)", 7, 8),
    "bool": ElementType("tensor(bool)", 9, 1),
    "float16": ElementType("tensor(float16)", 10, 2),
    "float64": ElementType("tensor(double)", 11, 8),
    "uint32": ElementType("tensor(uint32)", 12, 4),
    "uint64": ElementType("tensor(uint64)", 13, 8),
    "bfloat16": ElementType("tensor(bfloat16)", 16, 2),
}
DTYPES_BY_ORT_NAME = {each.ort_name: dtype for dtype, each in ELEMENT_TYPES.items()}
