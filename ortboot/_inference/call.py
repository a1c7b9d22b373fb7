"""One call of `run`, and what the model takes and gives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping, NamedTuple, Sequence

from numpy import ndarray

from ortboot._data.providers import DTYPES_BY_ORT_NAME
from ortboot._errors import is_ort_class

if TYPE_CHECKING:
    from ortboot._inference.arrays import Library
    from ortboot._ort.protocols import Native, RunOptions, Session


class Call(NamedTuple):
    """The arguments of `run`, and the means to answer it.

    Attributes:
        native: The native session.
        inherited: The bound method that plain ONNX Runtime would have called.
        library: The library that is to own the outputs, once the feed's tensors have been read.
    """

    native: Native
    inherited: Callable[..., Sequence[Any]]
    names: Sequence[str] | None
    feed: Mapping[str, Any]
    run_options: RunOptions | None
    library: Library | None = None

    def run_inherited(self) -> Sequence[Any]:
        """Make the call as plain ONNX Runtime would."""
        if self.run_options is None:  # A wrapper may lack that parameter.
            return self.inherited(self.names, self.feed)
        return self.inherited(self.names, self.feed, self.run_options)


class Signature(NamedTuple):
    """A model's inputs and outputs.

    Attributes:
        inputs: The dtype of each input, or None for one that is not a tensor of ordinary numbers.
        outputs: The same for each output.
        required: The inputs that have no default in the model.
    """

    inputs: Mapping[str, str | None]
    outputs: Mapping[str, str | None]
    required: frozenset[str]

    @classmethod
    def of(cls, session: Session) -> Signature:
        """Read the signature of a session's model."""
        return cls(
            _dtypes_of([*session.get_inputs(), *session.get_overridable_initializers()]),
            _dtypes_of(session.get_outputs()),
            frozenset(each.name for each in session.get_inputs()),
        )

    def can_bind(self, call: Call) -> bool:
        """Return whether IO binding would answer a call as `run` does, given arrays in the feed."""
        # Only `run` applies the LoRA adapters of the options, which fill in the other inputs.
        needed = self.required if call.run_options is None else self.inputs.keys()
        return (
            call.feed.keys() >= needed
            and all(map(self.inputs.get, call.feed))
            and all(map(self.outputs.get, call.names or self.outputs))
        )


def has_tensors(feed: Mapping[str, Any]) -> bool:
    """Return whether a feed has an array that ONNX Runtime's own `run` does not take."""
    for value in feed.values():  # noqa: SIM110  Every run comes here, and a generator is slower.
        if type(value) is not ndarray and is_tensor(value):
            return True
    return False


def is_tensor(value: object) -> bool:
    """Return whether a value is an array of some library other than NumPy and ONNX Runtime."""
    is_array = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return is_array and not isinstance(value, ndarray) and not is_ort_class(type(value))


def _dtypes_of(arguments: Iterable[Any]) -> dict[str, str | None]:
    return {each.name: DTYPES_BY_ORT_NAME.get(each.type) for each in arguments}
