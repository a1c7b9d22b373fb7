"""Reading other libraries' arrays on the GPU, and making new ones that belong to those libraries.

torch and CuPy are known by name. Any other array is read through one of two standards:
https://dmlc.github.io/dlpack/latest/python_spec.html
https://numba.readthedocs.io/en/stable/cuda/cuda_array_interface.html
"""

from __future__ import annotations

import ctypes
import math
import sys
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple, Protocol

import numpy

from ortboot._data.providers import ELEMENT_TYPES
from ortboot._inference import streams
from ortboot._inference.streams import DEFAULT_STREAM

# The kernels of ONNX Runtime and cuDNN count on the alignment that cudaMalloc gives.
ALIGNMENT = 256
DLPACK_CUDA_DEVICES = (2, 13)  # These are kDLCUDA and kDLCUDAManaged.
DLPACK_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedTuple):
    """An array in memory that `owner` keeps alive.

    `strides` are in bytes, and None if the elements lie in order and without gaps.
    """

    address: int
    shape: tuple[int, ...]
    dtype: str
    owner: object
    strides: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ELEMENT_TYPES[self.dtype].size


class Source(NamedTuple):
    """An array of the caller's, with its GPU and the stream that may still be writing it."""

    tensor: Tensor
    device_id: int | None
    stream: int
    library: Library | None = None


class Library(Protocol):
    """A library whose kind of array `run` returns."""

    def stream(self) -> int:
        """Return the stream on which the library would now use an array."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Return a new array of the library's, as the `owner` of a Tensor."""


class NumPy:
    """NumPy, whose arrays are copied on a stream that is given."""

    def __init__(self, stream: int = DEFAULT_STREAM) -> None:
        self._stream = stream

    def stream(self) -> int:
        return self._stream

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        array = numpy.empty(shape, dtype)
        return Tensor(array.ctypes.data, shape, dtype, array)


class Torch:
    """torch, on one GPU."""

    def __init__(self, device_id: int) -> None:
        self._torch, self._device_id = sys.modules["torch"], device_id

    def stream(self) -> int:
        return int(self._torch.cuda.current_stream(self._device_id).cuda_stream)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        device = self._torch.device("cuda", self._device_id)
        tensor = self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=device)
        return Tensor(tensor.data_ptr(), shape, dtype, tensor)

    def read(self, tensor: Any) -> Source | None:
        if not tensor.is_cuda:
            return None
        if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
            tensor = tensor.detach().clone(memory_format=self._torch.contiguous_format)
        dtype = str(tensor.dtype).rpartition(".")[2]
        dense = Tensor(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor)
        return Source(dense, tensor.get_device(), self.stream(), self)


class CuPy:
    """CuPy, on the GPU that is current."""

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        array = self._cupy.empty(shape, dtype)
        return Tensor(array.data.ptr, shape, dtype, array)

    def read(self, array: Any) -> Source:
        if not array.flags.c_contiguous or array.data.ptr % ALIGNMENT:
            array = array.copy(order="C")
        dense = Tensor(array.data.ptr, array.shape, array.dtype.name, array)
        return Source(dense, array.device.id, self.stream(), self)


class DLTensor(ctypes.Structure):
    """The structure of that name in dlpack.h, with which a DLManagedTensor starts."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def read(value: Any, device_id: int) -> Source | None:
    """Read an array for a session on that GPU, or return None if it is on no GPU.

    This imports neither torch nor CuPy.
    """
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return Torch(device_id).read(value)
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return CuPy().read(value)
    if hasattr(value, "__dlpack__"):
        return _read_dlpack(value)

    interface = value.__cuda_array_interface__
    (address, _is_read_only), dtype = interface["data"], numpy.dtype(interface["typestr"])
    name = f"masked {dtype}" if interface.get("mask") is not None else str(dtype)
    tensor = Tensor(address, tuple(interface["shape"]), name, value, interface.get("strides"))
    its_gpu = streams.gpu_of(address) if address else device_id  # An empty array has no address.
    return Source(tensor, its_gpu, interface.get("stream") or DEFAULT_STREAM)


def to_numpy(tensor: Tensor, stream: int = DEFAULT_STREAM) -> Any:
    """Copy an array to the host. A type that NumPy lacks comes as unsigned integers."""
    dtype = numpy.dtype("uint16" if tensor.dtype == "bfloat16" else tensor.dtype)
    first, size = 0, tensor.nbytes
    if tensor.strides and size:
        reaches = [(count - 1) * stride for count, stride in zip(tensor.shape, tensor.strides)]
        first = sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + dtype.itemsize
    memory = numpy.empty(size, "uint8")
    streams.copy(memory.ctypes.data, tensor.address + first, size, stream)
    streams.wait_for(stream)
    return numpy.ndarray(tensor.shape, dtype, memory, -first, tensor.strides if size else None)


def _read_dlpack(value: Any) -> Source | None:
    if value.__dlpack_device__()[0] not in DLPACK_CUDA_DEVICES:
        return None
    # The library has this stream wait for its work. The capsule frees the export when it goes.
    capsule = value.__dlpack__(stream=DEFAULT_STREAM)
    exported = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    kind = DLPACK_TYPE_CODES.get(exported.code, f"DLPack type {exported.code} of ")
    dtype = kind if kind == "bool" else f"{kind}{exported.bits * exported.lanes}"
    shape, strides = tuple(exported.shape[: exported.ndim]), None
    if exported.strides:
        # The product must wrap as in C, for CuPy exports a negative stride as a huge one:
        # https://github.com/cupy/cupy/issues/10172
        steps = exported.strides[: exported.ndim]
        strides = tuple(c_int64(step * exported.bits // 8).value for step in steps)
    address = (exported.data or 0) + exported.byte_offset
    tensor = Tensor(address, shape, dtype, capsule, strides)
    return Source(tensor, exported.device_id, DEFAULT_STREAM)
