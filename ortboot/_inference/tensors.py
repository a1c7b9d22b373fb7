"""Running a session on other libraries' tensors, whichever devices they and the session are on.

Two races would give wrong results here. ONNX Runtime has a stream of its own, and could read an
input that is still being written, so `accept` waits for each input's stream. And its next run would
overwrite an output that queued work has yet to read, so `deliver` copies each one into an array of
the caller's library, which knows of that work.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

import numpy

from ortboot._data.providers import ELEMENT_TYPES
from ortboot._errors import Failure, bad_option
from ortboot._inference import arrays, streams
from ortboot._inference.arrays import (
    ALIGNMENT,
    BFLOAT16,
    DTYPE_NAMES,
    NUMPY_DTYPES,
    Standard,
    Tensor,
    Torch,
)
from ortboot._inference.streams import DEFAULT_STREAM
from ortboot._ort import private
from ortboot._ort.construct import run_entry

if TYPE_CHECKING:
    from ortboot._inference.arrays import Library
    from ortboot._inference.runner import Call, Signature
    from ortboot._ort.protocols import Binding, Native

NO_WAIT_ENTRY = "disable_synchronize_execution_providers"
# Only newer releases take ONNX's number for a type, so that is kept for the one NumPy lacks.
TYPES_TO_BIND = {**NUMPY_DTYPES, BFLOAT16: ELEMENT_TYPES[BFLOAT16].number}


class Tensors(NamedTuple):
    """Takes tensors for a model with that signature, on that GPU or else on the CPU."""

    signature: Signature
    gpu: int | None

    def accept(self, call: Call) -> Call:
        """Check the arrays of a call, and wait for their values.

        In the call that is returned, each is a NumPy array or a Tensor that can be bound.
        """
        signature, gpu = self.signature, self.gpu
        feed, libraries, to_move = dict(call.feed), {}, []
        for name, value in call.feed.items():
            library, wanted = arrays.library_of(value), signature.inputs.get(name)
            if library:
                libraries[library] = True
                value = feed[name] = library.read(value)
            if type(value) is Tensor:
                if value.dtype != wanted:
                    raise _wrong_type(name, value.dtype, signature)
                if value.gpu != gpu or not value.is_fit_for_kernels():
                    to_move.append(name)
            elif isinstance(value, numpy.ndarray) and wanted not in (
                None,
                DTYPE_NAMES.get(value.dtype),
            ):
                raise _wrong_type(name, str(value.dtype), signature)

        for library in libraries:
            if not isinstance(library, Standard) and library.gpu is not None:
                with streams.using(library.gpu):
                    streams.wait_for(library.stream())
        for name in to_move:
            feed[name] = _moved(name, feed[name], gpu)
        # Outputs go to the first library with an input on a GPU, or else to torch or to NumPy.
        owner = max(
            libraries, key=lambda each: (each.gpu is not None, not isinstance(each, Standard))
        )
        return call._replace(feed=feed, library=owner)

    def run(self, call: Call) -> list[Any]:
        """Run a call that has been accepted, and return arrays of its library."""
        signature, gpu = self.signature, self.gpu
        library, names = call.library, call.names
        assert library
        if not self._should_bind(call):
            feed = {name: _for_run(name, value) for name, value in call.feed.items()}
            return [_from_run(each, library) for each in call.run_inherited(feed)]

        binding, device = bind_inputs(call.native, call.feed), private.device(gpu)
        distinct_names = dict.fromkeys(names)
        for name in distinct_names:
            binding.bind_output(name, device)
        call.native.run_with_iobinding(binding, call.run_options)
        if run_entry(call.run_options, NO_WAIT_ENTRY) == "1":
            binding.synchronize_outputs()
        by_name = dict(zip(distinct_names, binding.get_outputs()))
        values = [by_name[name] for name in names]
        dtypes = [signature.outputs[name] for name in names]
        if (
            isinstance(library, Torch)
            and library.gpu == gpu
            and library.can_copy_at_once(values, dtypes)
        ):
            return library.copy_at_once(values)
        outputs = [
            Tensor(value.data_ptr(), value.shape(), str(dtype), gpu, value)
            for value, dtype in zip(values, dtypes)
        ]
        return deliver(outputs, library)

    def _should_bind(self, call: Call) -> bool:
        """Return whether IO binding can answer a call, and do so better than NumPy's arrays."""
        kinds = set(map(type, call.feed.values()))
        return (
            private.is_orts_own(call.inherited)
            and kinds <= {Tensor, numpy.ndarray}
            and self.signature.can_bind(call)
            and (Tensor in kinds or BFLOAT16 in map(self.signature.outputs.get, call.names))
        )


def bind_inputs(native: Native, feed: Mapping[str, Any]) -> Binding:
    """Return a new binding with these inputs, which are Tensors or NumPy arrays."""
    binding = private.new_binding(native)
    for name, value in feed.items():
        if isinstance(value, Tensor):
            binding.bind_input(name, *place_of(value))
        else:
            binding.bind_input(name, value)
    return binding


def place_of(tensor: Tensor) -> tuple[object, ...]:
    """Return the arguments with which a native binding takes a tensor's address."""
    return private.device(tensor.gpu), TYPES_TO_BIND[tensor.dtype], tensor.shape, tensor.address


def deliver(outputs: Sequence[Tensor], library: Library, stream: int = DEFAULT_STREAM) -> list[Any]:
    """Copy tensors into new arrays of a library, and wait until their memory may be used again.

    `stream` is the one on which they may still be being written.
    """
    if isinstance(library, Standard) or library.gpu is None or library.gpu != outputs[0].gpu:
        return [library.from_numpy(arrays.to_numpy(each, stream), each.dtype) for each in outputs]
    results = []
    with streams.using(library.gpu):
        its_stream = library.stream()  # Its earlier work may still be using the new arrays' memory.
        if stream != DEFAULT_STREAM:
            streams.wait_for(stream)
        for output in outputs:
            array, address = library.empty(output.shape, output.dtype)
            streams.copy(address, output.address, output.nbytes, its_stream)
            results.append(array)
        streams.wait_for(its_stream)
    return results


def _wrong_type(name: str, dtype: str, signature: Signature) -> Failure:
    if name not in signature.inputs:
        return bad_option(f"The model has no input {name!r}, only {', '.join(signature.inputs)}.")
    wanted = signature.inputs[name] or "a type that cannot be passed as a tensor"
    return bad_option(f"The input {name!r} is {dtype}, and the model takes {wanted}.")


def _moved(name: str, tensor: Tensor, gpu: int | None) -> Any:
    """Return what to bind in place of a tensor that a session cannot read where it is."""
    if gpu is not None and tensor.gpu not in (gpu, None):
        summary = f"The input {name!r} is on another GPU, and the session is on GPU {gpu}."
        raise bad_option(summary, f"Move it to cuda:{gpu} or to the CPU.")
    if 0 in tensor.shape:  # ONNX Runtime will read nothing there, but refuses the address 0.
        return tensor._replace(address=ALIGNMENT, gpu=gpu, strides=None)
    copy = numpy.require(arrays.to_numpy(tensor), requirements="C")
    if tensor.dtype == BFLOAT16:
        return Tensor(arrays.address_of(copy), tensor.shape, BFLOAT16, None, copy)
    return copy


def _for_run(name: str, value: Any) -> Any:
    """Return a value of an accepted feed as ONNX Runtime's own `run` takes it."""
    if isinstance(value, Tensor) and value.dtype == BFLOAT16:
        raise bad_option(f"The input {name!r} has to pass through NumPy, which has no bfloat16.")
    return arrays.to_numpy(value)


def _from_run(output: Any, library: Library) -> Any:
    """Return an output of ONNX Runtime's own `run` with its arrays of numbers in a library's."""
    if isinstance(output, list):
        return [_from_run(each, library) for each in output]
    if isinstance(output, numpy.ndarray) and output.dtype in DTYPE_NAMES:
        return library.from_numpy(output, DTYPE_NAMES[output.dtype])
    return output
