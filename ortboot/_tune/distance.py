"""How far one result is from another."""

from __future__ import annotations

import math
from typing import Any

import numpy

# The most that still counts as the same result. TF32 and float16 give 0.001 to 0.01.
TOLERATED = 0.02
OF_ROUNDING = 0.0001  # between two runs on the CPU


def between(result: Any, expected: Any) -> float:
    """For floats, the norm of the difference over that of `expected`; else the share that differ.

    Of a list or a dict, it is the greatest among the parts.
    """
    if isinstance(expected, dict):
        if not isinstance(result, dict) or result.keys() != expected.keys():
            return math.inf
        return between(
            numpy.array([result[key] for key in expected]), numpy.array([*expected.values()])
        )
    if isinstance(expected, list):
        if not isinstance(result, list) or len(result) != len(expected):
            return math.inf
        return max(map(between, result, expected), default=0.0)
    return _between_arrays(numpy.asarray(result), numpy.asarray(expected))


def _between_arrays(result: numpy.ndarray, expected: numpy.ndarray) -> float:
    if result.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(numpy.mean(result != expected)) if expected.size else 0.0
    finite = numpy.isfinite(expected)
    if not numpy.array_equal(result[~finite], expected[~finite], equal_nan=True):
        return math.inf
    ours, theirs = result[finite].astype("float64"), expected[finite].astype("float64")
    difference, size = float(numpy.linalg.norm(ours - theirs)), float(numpy.linalg.norm(theirs))
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf
