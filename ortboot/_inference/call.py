"""The arguments of one call of `run`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

from ortboot._errors import is_ort_class

if TYPE_CHECKING:
    from ortboot._inference.exchange import Library
    from ortboot._ort.protocols import RunOptions


class Call(NamedTuple):
    """What `run` was given. `library` is to own the outputs, if the feed has GPU tensors."""

    names: Sequence[str] | None
    feed: Mapping[str, Any]
    run_options: RunOptions | None
    library: Library | None = None


def foreign_arrays(feed: Mapping[str, Any]) -> list[str]:
    """Return the names of the arrays in a feed that ONNX Runtime's own `run` does not take."""
    import numpy  # This module is imported before the head start, which NumPy must not precede.

    return [
        name
        for name, value in feed.items()
        if not isinstance(value, numpy.ndarray)
        and not is_ort_class(type(value))
        and (hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"))
    ]
