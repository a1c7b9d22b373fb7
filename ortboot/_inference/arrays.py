"""Reading other libraries' arrays, and making new ones that belong to those libraries.

torch and CuPy are known by name, but never imported. Any other array is read through a standard:
https://dmlc.github.io/dlpack/latest/python_spec.html
https://numba.readthedocs.io/en/stable/cuda/cuda_array_interface.html
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, Iterable, NamedTuple, Sequence, Union

import numpy

from ortboot._data.providers import ELEMENT_TYPES
from ortboot._errors import bad_option
from ortboot._inference import streams
from ortboot._inference.runner import is_tensor
from ortboot._inference.streams import DEFAULT_STREAM

# The kernels of ONNX Runtime and cuDNN count on the alignment that cudaMalloc gives.
ALIGNMENT = 256
BFLOAT16 = "bfloat16"
# NumPy lacks bfloat16, whose bits it holds as unsigned integers.
NUMPY_DTYPES = {name: numpy.dtype("uint16" if name == BFLOAT16 else name) for name in ELEMENT_TYPES}
DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items() if name != BFLOAT16}
FLOATS, MANY_TENSORS = frozenset(("float32", "float16", BFLOAT16)), 4
DLPACK_CUDA, DLPACK_CUDA_MANAGED = 2, 13
DLPACK_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedTuple):
    """An array in memory that `owner` keeps alive.

    `gpu` is None on the host. `strides` are in bytes, and None if the elements lie in order.
    """

    address: int
    shape: tuple[int, ...]
    dtype: str
    gpu: int | None
    owner: object = None
    strides: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ELEMENT_TYPES[self.dtype].size

    def is_fit_for_kernels(self) -> bool:
        """Return whether the elements lie in order, from an aligned address."""
        if self.strides:
            step = ELEMENT_TYPES[self.dtype].size
            for count, stride in zip(self.shape[::-1], self.strides[::-1]):
                if count > 1 and stride != step:
                    return False
                step *= count
        return self.address != 0 and self.address % ALIGNMENT == 0


class Torch:
    """torch, on one device. `gpu` is that device's number if it is one of CUDA's."""

    def __init__(self, device: Any) -> None:
        self._torch, self._device = sys.modules["torch"], device
        self._dtypes = {name: getattr(self._torch, name, None) for name in ELEMENT_TYPES}
        self._names = {dtype: name for name, dtype in self._dtypes.items()}
        self.gpu = device.index if device.type == "cuda" else None

    def read(self, array: Any) -> Any:
        """Return an array as a Tensor, or as NumPy's if it is on no GPU and NumPy has its type."""
        dtype = self._names.get(array.dtype) or str(array.dtype)
        if self.gpu is None:
            array = array.detach().cpu().resolve_neg()
            if dtype in DTYPE_NAMES.values():
                return array.numpy()
        address = array.data_ptr()
        if address % ALIGNMENT or not array.is_contiguous() or array.is_neg():
            array = array.detach().clone(memory_format=self._torch.contiguous_format)
            address = array.data_ptr()
        return Tensor(address, array.shape, dtype, self.gpu, array)

    def from_numpy(self, array: Any, dtype: str) -> Any:
        """Return an array of the library's with these values. It may share their memory."""
        if dtype == BFLOAT16:  # An older torch has no uint16.
            return self.from_numpy(array.view("int16"), "int16").view(self._torch.bfloat16)
        return self._torch.from_numpy(array).to(self._device)

    def stream(self) -> int:
        """Return the stream on which the library would now use an array on the GPU."""
        return int(self._torch.cuda.current_stream(self._device).cuda_stream)

    def empty(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        """Return a new array on the GPU, and its address."""
        array = self._torch.empty(shape, dtype=self._dtypes[dtype], device=self._device)
        return array, array.data_ptr()

    def can_copy_at_once(self, values: Sequence[Any], dtypes: Iterable[object]) -> bool:
        """Return whether these native OrtValues are many floats on a GPU, as a decoder's are."""
        if self.gpu is None or len(values) < MANY_TENSORS or not FLOATS.issuperset(dtypes):
            return False
        has_means = hasattr(self._torch, "_foreach_copy_") and hasattr(values[0], "to_dlpack")
        return has_means and all(value.data_ptr() for value in values)

    def copy_at_once(self, values: Sequence[Any]) -> list[Any]:
        """Copy such values into new tensors with one kernel, and wait for that."""
        sources = [self._torch.from_dlpack(value.to_dlpack()) for value in values]
        copies = [self._torch.empty_like(source) for source in sources]
        self._torch._foreach_copy_(copies, sources)
        self._torch.cuda.current_stream(self._device).synchronize()
        return copies


class CuPy:
    """CuPy on one GPU, with the methods of `Torch`. The last two need its context to be current."""

    def __init__(self, gpu: int) -> None:
        self._cupy, self.gpu = sys.modules["cupy"], gpu

    def read(self, array: Any) -> Tensor:
        if not array.flags.c_contiguous or array.data.ptr % ALIGNMENT:
            with streams.using(self.gpu):
                array = array.copy(order="C")
        dtype = DTYPE_NAMES.get(array.dtype) or array.dtype.name
        return Tensor(array.data.ptr, array.shape, dtype, self.gpu, array)

    def from_numpy(self, array: Any, dtype: str) -> Any:
        with streams.using(self.gpu):
            return self._cupy.asarray(array).view(_require_known(dtype, "CuPy"))

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def empty(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        array = self._cupy.empty(shape, _require_known(dtype, "CuPy"))
        return array, array.data.ptr


class Standard:
    """Any other library. Its arrays are read through a standard, and it gets NumPy's back."""

    gpu = None

    def read(self, array: Any) -> Any:
        """Return an array as a Tensor whose values have been written, or as NumPy's."""
        if hasattr(array, "__dlpack__"):
            is_on_gpu = array.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_CUDA_MANAGED)
            if not is_on_gpu:
                return numpy.asarray(array)
            tensor, stream = _read_dlpack(array), DEFAULT_STREAM
        else:
            interface = array.__cuda_array_interface__
            tensor, stream = _read_interface(interface, array), interface.get("stream")
        if tensor.gpu is not None:
            with streams.using(tensor.gpu):
                streams.wait_for(stream or DEFAULT_STREAM)
        return tensor

    def from_numpy(self, array: Any, dtype: str) -> Any:
        _require_known(dtype, "NumPy")
        return array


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


Library = Union[Torch, CuPy, Standard]
STANDARD = Standard()
_torch_on = functools.lru_cache(maxsize=None)(Torch)
_cupy_on = functools.lru_cache(maxsize=None)(CuPy)


def library_of(value: Any) -> Library | None:
    """Return the library of a value, or None if that is one which ONNX Runtime has to judge."""
    torch_tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(value, torch_tensor):
        return _torch_on(value.device)
    cupy_array: Any = getattr(sys.modules.get("cupy"), "ndarray", ())
    if isinstance(value, cupy_array):
        return _cupy_on(value.device.id)
    return STANDARD if is_tensor(value) else None


def to_numpy(array: Any, stream: int = DEFAULT_STREAM) -> Any:
    """Copy a Tensor to the host. A NumPy array is returned as it is."""
    if not isinstance(array, Tensor):
        return array
    dtype = NUMPY_DTYPES[array.dtype]
    result = memory = numpy.empty(array.shape, dtype)
    first = 0
    if array.strides and result.size:
        reaches = [(count - 1) * stride for count, stride in zip(array.shape, array.strides)]
        first = sum(reach for reach in reaches if reach < 0)
        memory = numpy.empty(sum(map(abs, reaches)) + dtype.itemsize, "uint8")
        result = numpy.ndarray(array.shape, dtype, memory, -first, array.strides)
    if array.gpu is None:
        ctypes.memmove(address_of(memory), array.address + first, memory.nbytes)
    else:
        with streams.using(array.gpu):
            streams.copy(address_of(memory), array.address + first, memory.nbytes, stream)
            streams.wait_for(stream)
    return result


def address_of(array: Any) -> int:
    """Return where a NumPy array starts. Its attribute `ctypes` fails while Python is exiting."""
    address: int = array.__array_interface__["data"][0]
    return address


def _require_known(dtype: str, library: str) -> Any:
    if dtype == BFLOAT16:
        remedy = "Pass torch tensors, or leave that output out."
        raise bad_option(f"An output is bfloat16, which {library} does not have.", remedy)
    return NUMPY_DTYPES[dtype]


def _read_interface(interface: dict[str, Any], owner: object) -> Tensor:
    (address, _is_read_only), dtype = interface["data"], numpy.dtype(interface["typestr"])
    name = f"masked {dtype}" if interface.get("mask") is not None else str(dtype)
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    return Tensor(address, shape, name, streams.gpu_of(address), owner, strides)


def _read_dlpack(array: Any) -> Tensor:
    # The library has this stream wait for its work. The capsule frees the export when it goes.
    try:
        capsule = array.__dlpack__(stream=DEFAULT_STREAM)
    except (RuntimeError, TypeError):  # TensorFlow refuses any stream.
        capsule = array.__dlpack__()
    exported = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    kind = DLPACK_TYPE_CODES.get(exported.code, f"DLPack type {exported.code} of ")
    dtype = kind if kind == "bool" else f"{kind}{exported.bits}"
    if exported.lanes != 1:
        dtype += f"x{exported.lanes}"
    shape, strides = tuple(exported.shape[: exported.ndim]), None
    if exported.strides:
        # The product must wrap as in C, for CuPy exports a negative stride as a huge one:
        # https://github.com/cupy/cupy/issues/10172
        steps = exported.strides[: exported.ndim]
        strides = tuple(c_int64(step * exported.bits // 8).value for step in steps)
    address = (exported.data or 0) + exported.byte_offset
    # DLPack gives managed memory the device 0, whichever GPU it was allocated on.
    is_managed = exported.device_type == DLPACK_CUDA_MANAGED
    gpu = streams.gpu_of(address) if is_managed else exported.device_id
    return Tensor(address, shape, dtype, gpu, capsule, strides)
