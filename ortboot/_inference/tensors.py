"""Running a session on tensors that are on the GPU.

Two races would give wrong results here. ONNX Runtime has a stream of its own, and could read an
input that is still being written, so `accept` waits for each input's stream. And its next run would
overwrite an output that queued work has yet to read, so `deliver` copies each one into an array of
the caller's library, which knows of that work.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable

import numpy

from ortboot._data.providers import DTYPES_BY_ORT_NAME, ELEMENT_TYPES
from ortboot._errors import bad_option
from ortboot._inference import exchange, streams
from ortboot._inference.call import Call, foreign_arrays
from ortboot._inference.exchange import ALIGNMENT, Library, Source, Tensor
from ortboot._ort.construct import run_entry

if TYPE_CHECKING:
    from ortboot._ort.protocols import Binding, Session

NO_WAIT_ENTRY = "disable_synchronize_execution_providers"


class Tensors:
    """Checks and binds the tensors of one session's runs.

    Attributes:
        inputs: The dtype of each input, or None for one that is not a tensor of ordinary numbers.
        outputs: The same for each output.
        required: The inputs that have no default in the model.
    """

    def __init__(self, session: Session, device_id: int) -> None:
        self._session, self._device_id = session, device_id
        self.inputs = _dtypes_of([*session.get_inputs(), *session.get_overridable_initializers()])
        self.outputs = _dtypes_of(session.get_outputs())
        self.required = {each.name for each in session.get_inputs()}

    def accept(self, call: Call) -> Call:
        """Check a call's arrays, wait until they are written, and return a call with Tensors.

        The outputs are to belong to the first of torch and CuPy that the feed has, or to NumPy.
        """
        for name, value in call.feed.items():
            if isinstance(value, numpy.ndarray) and self.inputs.get(name):
                self._require_dtype(name, value.dtype.name)

        with streams.using(self._device_id):
            sources = {
                name: self._read(name, call.feed[name]) for name in foreign_arrays(call.feed)
            }
            for stream in {source.stream for source in sources.values()}:
                streams.wait_for(stream)
            usable = {name: _for_kernels(name, source.tensor) for name, source in sources.items()}
        libraries = (source.library for source in sources.values() if source.library)
        return call._replace(
            feed={**call.feed, **usable}, library=next(libraries, exchange.NumPy())
        )

    def can_bind(self, call: Call) -> bool:
        """Return whether a call has only arrays of numbers, by the names that the model has."""
        return (
            self.required <= call.feed.keys()
            and all(isinstance(value, (numpy.ndarray, Tensor)) for value in call.feed.values())
            and all(map(self.inputs.get, call.feed))
            and all(map(self.outputs.get, call.names or self.outputs))
        )

    def run(self, call: Call) -> list[Any]:
        """Run a call that has been accepted, and return arrays of its library."""
        assert call.library
        with streams.using(self._device_id):
            if self.can_bind(call):
                return deliver(self._run_bound(call), call.library)
            return self._run_through_host(call, call.library)

    def _read(self, name: str, value: object) -> Source:
        source = exchange.read(value, self._device_id)
        if source is None or source.device_id != self._device_id:
            is_on_a_gpu = source is not None and source.device_id is not None
            place = "on another GPU" if is_on_a_gpu else "not on a GPU"
            raise bad_option(
                f"The input {name!r} is {place}, and the session is on GPU {self._device_id}.",
                f"Move it to cuda:{self._device_id}, or pass a NumPy array.",
            )
        self._require_dtype(name, source.tensor.dtype)
        return source

    def _require_dtype(self, name: str, dtype: str) -> None:
        if name not in self.inputs:
            raise bad_option(f"The model has no input {name!r}, only {', '.join(self.inputs)}.")
        if dtype != self.inputs[name]:
            wanted = self.inputs[name] or "a type that cannot be passed on the GPU"
            raise bad_option(f"The input {name!r} is {dtype}, and the model takes {wanted}.")

    def _run_bound(self, call: Call) -> list[Tensor]:
        """Run with each tensor bound by its address, and return the outputs in the arena."""
        binding = self._session.io_binding()
        for name, value in call.feed.items():
            if isinstance(value, Tensor):
                bind(binding.bind_input, name, value, self._device_id)
            else:
                binding.bind_cpu_input(name, value)
        names = call.names or list(self.outputs)
        for name in names:
            binding.bind_output(name, "cuda", self._device_id)

        self._session.run_with_iobinding(binding, call.run_options)
        if run_entry(call.run_options, NO_WAIT_ENTRY) == "1":
            binding.synchronize_outputs()
        outputs = dict(zip(dict.fromkeys(names), outputs_of(binding)))
        return [outputs[name] for name in names]

    def _run_through_host(self, call: Call, library: Library) -> list[Any]:
        """Make an ordinary run, for strings, sequences and whatever else cannot be bound."""
        feed = {
            name: _to_host(name, value) if isinstance(value, Tensor) else value
            for name, value in call.feed.items()
        }
        outputs = list(self._session.run(call.names, feed, call.run_options))
        for index, output in enumerate(outputs):
            if isinstance(output, numpy.ndarray) and output.dtype.name in ELEMENT_TYPES:
                on_host = Tensor(output.ctypes.data, output.shape, output.dtype.name, output)
                [outputs[index]] = deliver([on_host], library)
        return outputs


def bind(method: Any, name: str, tensor: Tensor, device_id: int) -> None:
    """Call `bind_input` or `bind_output` with a tensor's address."""
    # Only newer releases take ONNX's number for a type, so that is kept for the one NumPy lacks.
    is_known = tensor.dtype != "bfloat16"
    element_type = numpy.dtype(tensor.dtype) if is_known else ELEMENT_TYPES[tensor.dtype].number
    method(name, "cuda", device_id, element_type, list(tensor.shape), tensor.address)


def outputs_of(binding: Binding) -> list[Tensor]:
    """Return the outputs of a binding that has been run."""
    return [
        Tensor(each.data_ptr(), tuple(each.shape()), DTYPES_BY_ORT_NAME[each.data_type()], each)
        for each in binding.get_outputs()
    ]


def deliver(outputs: Iterable[Tensor], library: Library) -> list[Any]:
    """Copy tensors into new arrays of a library, and wait until their memory may be used again."""
    stream, arrays = library.stream(), []
    try:
        for output in outputs:
            array = library.empty(output.shape, output.dtype)
            streams.copy(array.address, output.address, output.nbytes, stream)
            arrays.append(array.owner)
    finally:
        streams.wait_for(stream)
    return arrays


def _dtypes_of(arguments: Iterable[Any]) -> dict[str, str | None]:
    return {each.name: DTYPES_BY_ORT_NAME.get(each.type) for each in arguments}


def _for_kernels(name: str, tensor: Tensor) -> Any:
    """Return a tensor if kernels can read it where it is, and otherwise a copy on the host."""
    if not tensor.nbytes:  # ONNX Runtime will read nothing there, but refuses the address 0.
        return tensor._replace(address=ALIGNMENT, strides=None)
    if _is_in_order(tensor) and tensor.address % ALIGNMENT == 0:
        return tensor._replace(strides=None)
    return _to_host(name, tensor)


def _is_in_order(tensor: Tensor) -> bool:
    step = ELEMENT_TYPES[tensor.dtype].size
    for count, stride in reversed(list(zip(tensor.shape, tensor.strides or ()))):
        if count > 1 and stride != step:
            return False
        step *= count
    return True


def _to_host(name: str, tensor: Tensor) -> Any:
    if tensor.dtype == "bfloat16":
        raise bad_option(f"The input {name!r} has to pass through NumPy, which has no bfloat16.")
    return exchange.to_numpy(tensor)
