"""Capturing one run of a native session as a CUDA graph, and proving that it is right.

https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__GRAPH.html
"""

from __future__ import annotations

import ctypes
import gc
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

import numpy

from ortboot._gpu import driver
from ortboot._inference import arrays, streams, tensors
from ortboot._inference.streams import (
    CU_MEMORYTYPE_DEVICE,
    CU_MEMORYTYPE_HOST,
    Buffer,
    Stream,
)
from ortboot._ort import failures, runtime, state
from ortboot._ort.construct import LOG_ONLY_FATAL

if TYPE_CHECKING:
    from ortboot._inference.arrays import Tensor
    from ortboot._ort.protocols import Binding, Native

CU_GRAPH_NODE_TYPE_MEMCPY, CU_GRAPH_NODE_TYPE_HOST = 1, 3
# In this mode a capture forbids calls such as cudaMalloc only to the thread that makes it.
CAPTURE_MODE_THREAD_LOCAL = 1
# The first run of a shape plans its memory, and the second allocates by that plan.
RUNS_TO_WARM_UP = 2
# Kernels that add with atomic operations round differently each time.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 1e-5


class CannotReplay(Exception):
    """A graph of this work would give wrong results. The message follows the word "as"."""


class Sample(NamedTuple):
    """The inputs of a caller's run, and the outputs that it got without a graph, in NumPy."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]


class CopyEnd(ctypes.Structure):
    """The fields of CUDA_MEMCPY3D that describe the source of a copy, or its target."""

    _fields_ = (
        ("offsets", c_size_t * 4),
        ("memory_type", c_int),
        ("host", c_void_p),
        ("device", c_void_p),
        ("array_and_reserved", c_void_p * 2),
        ("pitch_and_height", c_size_t * 2),
    )

    @property
    def address(self) -> int:
        return (self.host if self.memory_type == CU_MEMORYTYPE_HOST else self.device) or 0


class Copy(ctypes.Structure):
    """The structure CUDA_MEMCPY3D."""

    _fields_ = (
        ("source", CopyEnd),
        ("target", CopyEnd),
        ("width", c_size_t),
        ("height", c_size_t),
        ("depth", c_size_t),
    )


class Replay:
    """A graph of one run, which reads and writes tensors at fixed addresses."""

    def __init__(
        self,
        native: Native,
        stream: Stream,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        sample: Sample,
    ) -> None:
        """Capture a run of a session that works on the stream, and check it against a sample.

        Raises:
            CannotReplay: The model is not fit for a graph.
            Failure: The capture was broken, as by another thread's wait for the whole GPU.
        """
        self.inputs, self.outputs, self._stream = inputs, outputs, stream
        self._tables: list[Buffer] = []
        binding = tensors.bind_inputs(native, inputs)
        for name, tensor in outputs.items():
            binding.bind_output(name, *tensors.place_of(tensor))
        for _ in range(RUNS_TO_WARM_UP):
            self._reset(sample)
            failures.retry_during_capture(native.run_with_iobinding, binding, None)

        try:
            self._executable = self._capture(native, binding)
        finally:
            # A run that does not wait leaves pinned buffers behind, which would abort the process
            # at the session's end. This one has them freed.
            self._reset(sample)
            failures.retry_during_capture(native.run_with_iobinding, binding, None)

        self._reset(sample)
        self.launch()
        replayed = [arrays.to_numpy(tensor, stream.handle) for tensor in outputs.values()]
        if not all(map(_is_close, replayed, sample.outputs)):
            raise CannotReplay("a replay gave other results than a run")

    def launch(self) -> None:
        """Queue the captured work on the stream."""
        streams.call("cuGraphLaunch", self._executable, c_void_p(self._stream.handle))

    def _reset(self, sample: Sample) -> None:
        """Give the inputs the sample's values, and make each bit of the outputs wrong.

        So an output that the graph does not write cannot pass the check. The inputs come last,
        because a caller may have bound one to the same memory as an output.
        """
        wrong = [~numpy.frombuffer(output.tobytes(), "uint8") for output in sample.outputs]
        write(
            [*self.outputs.values(), *self.inputs.values()], [*wrong, *sample.inputs], self._stream
        )

    def _capture(self, native: Native, binding: Binding) -> c_void_p:
        """Record what a run queues on the stream, and return that as an executable graph."""
        options = runtime.imported().RunOptions()
        options.log_severity_level = LOG_ONLY_FATAL
        options.add_run_config_entry(tensors.NO_WAIT_ENTRY, "1")
        stream, graph, was_collecting = c_void_p(self._stream.handle), c_void_p(), gc.isenabled()
        try:
            with state.capture_lock:
                try:
                    gc.disable()  # A collection could end a session, which waits for the whole GPU.
                    streams.call("cuStreamBeginCapture_v2", stream, CAPTURE_MODE_THREAD_LOCAL)
                    native.run_with_iobinding(binding, options)
                finally:
                    status = driver.call("cuStreamEndCapture", stream, byref(graph))
                    if was_collecting:
                        gc.enable()
            streams.check("cuStreamEndCapture", status)
            for node in _nodes_of(graph):
                self._make_independent_of_host(node)
            executable = c_void_p(streams.create("cuGraphInstantiateWithFlags", graph, c_uint64(0)))
        finally:
            if graph:
                driver.call("cuGraphDestroy", graph)

        # cuBLAS allocates inside a graph, and the driver would keep that memory for later graphs.
        gpu = self._stream.gpu
        streams.call_after(self, gpu, "cuDeviceGraphMemTrim", driver.device_handle(gpu))
        streams.call_after(self, gpu, "cuGraphExecDestroy", executable)
        return executable

    def _make_independent_of_host(self, node: c_void_p) -> None:
        """See that a node uses no host memory, which will hold something else at the next launch.

        Kernels such as Concat pass their tables through pinned buffers, which ONNX Runtime has not
        yet used again. Those are moved to the GPU. Any other host memory is already gone.
        """
        node_type, copy = c_int(), Copy()
        streams.call("cuGraphNodeGetType", node, byref(node_type))
        if node_type.value == CU_GRAPH_NODE_TYPE_HOST:
            raise CannotReplay("it calls back to the CPU")
        if node_type.value != CU_GRAPH_NODE_TYPE_MEMCPY:
            return

        streams.call("cuGraphMemcpyNodeGetParams", node, byref(copy))
        source, target = (streams.memory_type(end.address) for end in (copy.source, copy.target))
        if source == target == CU_MEMORYTYPE_DEVICE:
            return
        is_table = (source, target) == (CU_MEMORYTYPE_HOST, CU_MEMORYTYPE_DEVICE)
        if not is_table or copy.height * copy.depth > 1:
            raise CannotReplay("it copies data between the CPU and the GPU")

        table = Buffer(self._stream.gpu, copy.width)
        self._tables.append(table)
        streams.copy(table.address, copy.source.address, copy.width, self._stream.handle)
        streams.wait_for(self._stream.handle)
        copy.source = CopyEnd(memory_type=CU_MEMORYTYPE_DEVICE, device=table.address)
        streams.call("cuGraphMemcpyNodeSetParams", node, byref(copy))


def write(targets: Sequence[Tensor], values: Sequence[Any], stream: Stream) -> None:
    """Copy NumPy arrays into tensors on the GPU, and wait until that is done."""
    dense = [numpy.ascontiguousarray(value) for value in values]
    for target, value in zip(targets, dense):
        streams.copy(target.address, arrays.address_of(value), value.nbytes, stream.handle)
    streams.wait_for(stream.handle)


def _nodes_of(graph: c_void_p) -> list[c_void_p]:
    count = c_size_t()
    streams.call("cuGraphGetNodes", graph, None, byref(count))
    nodes = (c_void_p * count.value)()
    if count.value:
        streams.call("cuGraphGetNodes", graph, nodes, byref(count))
    return [c_void_p(node) for node in nodes]


def _is_close(actual: Any, expected: Any) -> bool:
    if expected.dtype.kind != "f":
        return bool(actual.tobytes() == expected.tobytes())
    tolerances = RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE
    return bool(numpy.allclose(actual, expected, *tolerances, equal_nan=True))
