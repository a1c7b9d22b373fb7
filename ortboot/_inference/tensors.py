"""Running a session on tensors that are on the GPU.

Two races would give wrong results here. ONNX Runtime has a stream of its own, and could read an
input that is still being written, so `accept` waits for each input's stream. And its next run would
overwrite an output that queued work has yet to read, so `deliver` copies each one into an array of
the caller's library, which knows of that work.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable

import numpy

from ortboot._data.element_types import DTYPES_BY_ORT_NAME, ELEMENT_TYPES
from ortboot._errors import bad_option
from ortboot._gpu import streams
from ortboot._inference import exchange
from ortboot._inference.call import Call, foreign_arrays, run_entry
from ortboot._inference.exchange import ALIGNMENT, Library, Source, Tensor

if TYPE_CHECKING:
    from ortboot._session.protocols import Binding, Session

NO_WAIT_ENTRY = "disable_synchronize_execution_providers"


class Signature:
    """The names of a model's inputs and outputs, each with its dtype, or None if it has none."""

    def __init__(self, session: Session) -> None:
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self.inputs = {each.name: DTYPES_BY_ORT_NAME.get(each.type) for each in inputs}
        self.outputs = {e.name: DTYPES_BY_ORT_NAME.get(e.type) for e in session.get_outputs()}
        self.required = {each.name for each in session.get_inputs()}

    def can_bind(self, call: Call) -> bool:
        """Return whether a call has only arrays of numbers, by the names that the model has."""
        return (
            self.required <= call.feed.keys()
            and all(isinstance(value, (numpy.ndarray, Tensor)) for value in call.feed.values())
            and all(map(self.inputs.get, call.feed))
            and all(map(self.outputs.get, call.names or self.outputs))
        )


def accept(call: Call, signature: Signature, device_id: int) -> Call:
    """Check a call's tensors, wait until they are written, and return it with a Tensor for each.

    The outputs are to belong to the first of torch and CuPy that the feed has, or else to NumPy.
    """
    sources: dict[str, Source] = {}
    libraries: list[Library] = []
    for name in foreign_arrays(call.feed):
        value = call.feed[name]
        library = exchange.library_of(value, device_id)
        source = library.read(value) if library else exchange.read_by_standard(value, device_id)
        sources[name] = _checked(name, source, signature, device_id)
        libraries += [library] if library else []
    for name, value in call.feed.items():
        if isinstance(value, numpy.ndarray) and signature.inputs.get(name):
            _require_dtype(name, value.dtype.name, signature)

    for stream in {source.stream for source in sources.values()}:
        streams.wait_for(stream)
    usable = {name: _for_kernels(name, source.tensor) for name, source in sources.items()}
    return call._replace(feed={**call.feed, **usable}, library=[*libraries, exchange.NumPy()][0])


def run(session: Session, call: Call, signature: Signature, device_id: int) -> list[Any]:
    """Run a call that has been accepted, and return arrays of its library."""
    assert call.library
    if not signature.can_bind(call):
        return _run_through_host(session, call, call.library)

    binding = session.io_binding()
    for name, value in call.feed.items():
        if isinstance(value, Tensor):
            bind(binding.bind_input, name, value, device_id)
        else:
            binding.bind_cpu_input(name, value)
    names = list(call.names or signature.outputs)
    for name in names:
        binding.bind_output(name, "cuda", device_id)

    session.run_with_iobinding(binding, call.run_options)
    if run_entry(call.run_options, NO_WAIT_ENTRY) == "1":
        binding.synchronize_outputs()
    outputs = dict(zip(dict.fromkeys(names), outputs_of(binding)))
    return deliver([outputs[name] for name in names], call.library)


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


def from_numpy(array: Any) -> Tensor:
    """Return a NumPy array as a tensor on the host, with its elements in order."""
    dense = numpy.ascontiguousarray(array)
    return Tensor(dense.ctypes.data, array.shape, array.dtype.name, dense)


def _checked(name: str, source: Source | None, signature: Signature, device_id: int) -> Source:
    if source is None or source.device_id != device_id:
        place = "not on a GPU" if not source or source.device_id is None else "on another GPU"
        raise bad_option(
            f"The input {name!r} is {place}, and the session is on GPU {device_id}.",
            f"Move it to cuda:{device_id}, or pass a NumPy array.",
        )
    _require_dtype(name, source.tensor.dtype, signature)
    return source


def _require_dtype(name: str, dtype: str, signature: Signature) -> None:
    if name not in signature.inputs:
        raise bad_option(f"The model has no input {name!r}. It has {', '.join(signature.inputs)}.")
    if dtype != signature.inputs[name]:
        wanted = signature.inputs[name] or "a type that cannot be passed on the GPU"
        raise bad_option(f"The input {name!r} is {dtype}, and the model takes {wanted}.")


def _for_kernels(name: str, tensor: Tensor) -> Any:
    """Return a tensor if kernels can read it where it is, and otherwise a copy on the host."""
    if tensor.nbytes and _is_in_order(tensor) and tensor.address % ALIGNMENT == 0:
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


def _run_through_host(session: Session, call: Call, library: Library) -> list[Any]:
    """Make an ordinary run, for strings, sequences and whatever else cannot be bound."""
    feed = {n: _to_host(n, v) if isinstance(v, Tensor) else v for n, v in call.feed.items()}
    outputs = list(session.run(call.names, feed, call.run_options))
    for index, output in enumerate(outputs):
        if isinstance(output, numpy.ndarray) and output.dtype.name in ELEMENT_TYPES:
            [outputs[index]] = deliver([from_numpy(output)], library)
    return outputs
