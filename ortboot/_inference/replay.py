"""Capturing one run of a session as a CUDA graph, proving it right, and replaying it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, Sequence

import numpy

from ortboot._data.providers import DTYPES_BY_ORT_NAME
from ortboot._gpu.capture import CannotReplay, Graph
from ortboot._inference import exchange, streams, tensors
from ortboot._inference.exchange import ALIGNMENT, Tensor
from ortboot._inference.streams import Buffer, Stream
from ortboot._ort import construct, failures

if TYPE_CHECKING:
    from ortboot._inference.call import Call
    from ortboot._ort.protocols import Binding, Ort, RunOptions, Session

# Kernels that add with atomic operations round differently each time.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 1e-5
UNWRITTEN = 0xFF  # Floats that consist of this byte are NaN.


class Replay:
    """A graph of `run` for one set of shapes, with the buffers that it reads and writes.

    The buffers are not in the session's arena, where another graph's scratch memory may lie.
    """

    def __init__(
        self, stream: Stream, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        """Allocate a buffer for each of these tensors, of which only shape and dtype count."""
        self.nbytes = size_of([*inputs.values(), *outputs.values()])
        self._stream, self._numpy = stream, exchange.NumPy(stream.handle)
        self._graph = Graph(stream)
        self._buffer = Buffer(stream.device_id, self.nbytes)
        self._inputs = _laid_out(inputs, self._buffer.address)
        self._outputs = _laid_out(outputs, self._buffer.address + size_of([*inputs.values()]))

    def capture(self, ort: Ort, session: Session, call: Call) -> None:
        """Capture the graph, with the values of a call that has just been run without one."""
        binding = session.io_binding()
        for name, tensor in self._inputs.items():
            tensors.bind(binding.bind_input, name, tensor, self._stream.device_id)
        for name, tensor in self._outputs.items():
            tensors.bind(binding.bind_output, name, tensor, self._stream.device_id)
        self._copy_inputs(call, self._stream.handle)
        session.run_with_iobinding(binding)
        capture_binding(ort, session, binding, self._graph, self._stream, owns_outputs=True)

    def run(self, call: Call) -> list[Any]:
        """Replay the graph with a call's values, on the stream that will use the outputs."""
        library = call.library or self._numpy
        stream = library.stream()
        self._copy_inputs(call, stream)
        self._graph.launch(stream)
        return tensors.deliver(map(self._outputs.__getitem__, call.names or self._outputs), library)

    def _copy_inputs(self, call: Call, stream: int) -> None:
        for name, target in self._inputs.items():
            value = call.feed[name]
            if isinstance(value, Tensor):
                streams.copy(target.address, value.address, value.nbytes, stream)
            else:  # The driver has read pageable memory by the time that it returns.
                dense = numpy.ascontiguousarray(value)
                streams.copy(target.address, dense.ctypes.data, dense.nbytes, stream)


def capture_binding(
    ort: Ort,
    session: Session,
    binding: Binding,
    graph: Graph,
    stream: Stream,
    run_options: RunOptions | None = None,
    *,
    owns_outputs: bool,
) -> None:
    """Capture a binding that has just been run, and check a replay against one more run.

    With `owns_outputs` they are wiped first, which shows an output that the graph does not write.

    Raises:
        CannotReplay: The model is not fit for a graph.
    """
    if not all(each.data_type() in DTYPES_BY_ORT_NAME for each in binding.get_outputs()):
        raise CannotReplay("an output is not a tensor of ordinary numbers")
    outputs = tensors.outputs_of(binding)

    options = ort.RunOptions()
    options.log_severity_level = construct.LOG_ONLY_FATAL
    options.add_run_config_entry(tensors.NO_WAIT_ENTRY, "1")
    try:
        with graph.capture():
            session.run_with_iobinding(binding, options)
        for output in outputs if owns_outputs else ():
            streams.fill(output.address, UNWRITTEN, output.nbytes, stream.handle)
        graph.launch(stream.handle)
        replayed = [exchange.to_numpy(output, stream.handle) for output in outputs]
    finally:
        # Whatever has happened, this leaves the true outputs. It also frees the pinned buffers that
        # a run which does not wait leaves behind, and that would abort the process at its end.
        failures.retry_during_capture(session.run_with_iobinding, binding, run_options)

    expected = [exchange.to_numpy(output, stream.handle) for output in outputs]
    if not all(map(_is_close, replayed, expected)):
        raise CannotReplay("a replay gave other results than a run")


def size_of(all_tensors: Sequence[Tensor]) -> int:
    """Return the bytes that tensors take side by side, each at an aligned address of its own."""
    return sum((tensor.nbytes // ALIGNMENT + 1) * ALIGNMENT for tensor in all_tensors)


def _laid_out(named: Mapping[str, Tensor], address: int) -> dict[str, Tensor]:
    placed = {}
    for name, tensor in named.items():
        placed[name] = Tensor(address, tensor.shape, tensor.dtype, owner=None)
        address += size_of([tensor])
    return placed


def _is_close(actual: Any, expected: Any) -> bool:
    if expected.dtype.kind != "f":
        return bool(numpy.array_equal(actual, expected))
    tolerances = RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE
    return bool(numpy.allclose(actual, expected, *tolerances, equal_nan=True))
