"""Capturing the work that is queued on a stream as a CUDA graph, to launch it again.

https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__GRAPH.html
"""

from __future__ import annotations

import ctypes
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Iterator

from ortboot._gpu import driver, state
from ortboot._inference import streams
from ortboot._inference.streams import CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST, Buffer, Stream

# In this mode a capture forbids calls such as cudaMalloc only to the thread that makes it.
CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1
CU_GRAPH_NODE_TYPE_MEMCPY, CU_GRAPH_NODE_TYPE_HOST = 1, 3


class CannotReplay(Exception):
    """A graph of this work would give wrong results. The message follows the word "as"."""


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


class Graph:
    """Work that has been captured once, and can then be launched on any stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._executable = c_void_p()
        self._constants: list[Buffer] = []

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Record what a block queues on the stream. None of it is carried out.

        Raises:
            CannotReplay: The work depends on the host.
            Failure: The capture was broken, as by a wait for the whole GPU.
        """
        stream, graph = c_void_p(self._stream.handle), c_void_p()
        try:
            with state.capture_lock:
                try:
                    mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
                    streams.call("cuStreamBeginCapture_v2", stream, mode)
                    yield
                except BaseException:
                    driver.call("cuStreamEndCapture", stream, byref(graph))
                    raise
                streams.call("cuStreamEndCapture", stream, byref(graph))
            for node in _nodes_of(graph):
                self._make_independent_of_host(node)
            executable = streams.create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        finally:
            if graph:
                driver.call("cuGraphDestroy", graph)
        self._executable, device_id = c_void_p(executable), self._stream.device_id
        # cuBLAS allocates inside a graph, and the driver would keep that memory for later graphs.
        streams.call_after(self, device_id, "cuDeviceGraphMemTrim", driver.device_handle(device_id))
        streams.call_after(self, device_id, "cuGraphExecDestroy", self._executable)

    def launch(self, stream: int) -> None:
        """Queue the captured work on a stream."""
        streams.call("cuGraphLaunch", self._executable, c_void_p(stream))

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

        table = Buffer(self._stream.device_id, copy.width)
        self._constants.append(table)
        streams.copy(table.address, copy.source.address, copy.width, self._stream.handle)
        streams.wait_for(self._stream.handle)
        copy.source = CopyEnd(memory_type=CU_MEMORYTYPE_DEVICE, device=table.address)
        streams.call("cuGraphMemcpyNodeSetParams", node, byref(copy))


def _nodes_of(graph: c_void_p) -> list[c_void_p]:
    count = c_size_t()
    streams.call("cuGraphGetNodes", graph, None, byref(count))
    nodes = (c_void_p * count.value)()
    if count.value:
        streams.call("cuGraphGetNodes", graph, nodes, byref(count))
    return [c_void_p(node) for node in nodes]
