"""Arrays of other libraries in `run`. The stand-in GPU's memory is the host's."""

import collections
import ctypes
import itertools
import sys
import types
import warnings

import numpy
import pytest
from onnx import TensorProto, helper
from support import models, stub_cuda
from support.running import calls_of, failure_of, graph_session

import ortboot

pytestmark = pytest.mark.provider

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
DEVICES = ("cpu", "cuda")
THEIR_STREAM = 7


def on_gpu(values):
    """Return a copy of an array in memory that the stand-in driver takes for the GPU's."""
    address, size = ctypes.c_void_p(), ctypes.c_size_t(values.nbytes)
    assert ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(address), size) == 0
    memory = (ctypes.c_char * values.nbytes).from_address(address.value)
    array = numpy.ndarray(values.shape, values.dtype, memory)
    array[...] = values
    return array


def by_interface(array, **more):
    interface = {**array.__array_interface__, "stream": THEIR_STREAM, **more}
    return types.SimpleNamespace(array=array, __cuda_array_interface__=interface)


def by_dlpack(array):
    return types.SimpleNamespace(
        __dlpack__=lambda stream: array.__dlpack__(), __dlpack_device__=lambda: (2, 0)
    )


def pretend_cupy():
    """Put in a module with as much of CuPy as ortboot uses, and return its class of arrays."""

    class ndarray:
        __dlpack__ = None

        def __init__(self, array):
            self.array, self.shape, self.dtype = array, array.shape, array.dtype
            self.flags, self.device = array.flags, types.SimpleNamespace(id=0)
            self.data = types.SimpleNamespace(ptr=array.ctypes.data)

        def copy(self, order):
            return ndarray(on_gpu(self.array))

        def view(self, dtype):
            return ndarray(self.array.view(dtype))

    sys.modules["cupy"] = types.SimpleNamespace(
        ndarray=ndarray,
        asarray=lambda array: ndarray(on_gpu(array)),
        empty=lambda shape, dtype: ndarray(on_gpu(numpy.empty(shape, dtype))),
        cuda=types.SimpleNamespace(get_current_stream=lambda: types.SimpleNamespace(ptr=9)),
    )
    return ndarray


def views():
    big = on_gpu(numpy.random.default_rng().random((6, 8), "float32"))
    return big, big.T, big[::-2, 1::3], big[1:], big[:0]


@pytest.mark.parametrize("release", stub_cuda.RELEASES, indirect=True)
def test_views_by_either_standard_come_back_as_numpy(copying):
    def program():
        session = ortboot.create_session("model.onnx")
        for wrap in (by_interface, by_dlpack):
            for x in views():
                [y] = session.run(None, {"x": wrap(x)})
                assert type(y) is numpy.ndarray and numpy.array_equal(y, x)
        return calls_of("wait").count(THEIR_STREAM)

    assert copying.run(program) == 5


@pytest.mark.parametrize("graph", [False, True])
def test_library_gets_its_own_kind_in_its_own_memory(copying, graph):
    def program():
        session = ortboot.create_session(
            "model.onnx", provider_options={"enable_cuda_graph": graph}
        )
        ndarray = pretend_cupy()
        inputs = [x for _ in range(4) for x in views()]
        outputs = [session.run(["y", "y"], {"x": ndarray(x)})[1] for x in inputs]
        del session
        assert all(numpy.array_equal(y.array, x) for x, y in zip(inputs, outputs))
        return calls_of("wait").count(9), bool(calls_of("launch"))

    assert copying.run(program) == [2 * 2 * 10, graph]


def test_only_aligned_arrays_in_order_are_bound_where_they_are(copying):
    def program():
        session, bound = ortboot.create_session("model.onnx"), []
        native = sys.modules["onnxruntime"].capi._pybind_state.SessionIOBinding
        bind_input = native.bind_input
        native.bind_input = lambda *given: bound.append(given[-1]) or bind_input(*given)
        big = on_gpu(numpy.ones((4, 4), "float32"))
        for x in (big, big[1:], big.T):
            session.run(None, {"x": by_interface(x)})
        return bound == [big.ctypes.data]

    assert copying.run(program)


def test_what_cannot_be_bound_goes_through_the_host(copying):
    inputs = {"x": ("FLOAT", (2,)), "shape": ("INT64", (2,))}
    models.save(models.one_node("Reshape", inputs), copying)

    def program():
        session = ortboot.create_session("model.onnx")
        x = pretend_cupy()(on_gpu(numpy.float32([3, 4])))
        shapes = numpy.array([2, 1]), [1, 2]
        return [session.run(None, {"x": x, "shape": each})[0].array.tolist() for each in shapes]

    assert copying.run(program) == [[[3], [4]], [[3, 4]]]


def pretend_torch():
    """Put in a module with as much of torch as ortboot uses, and return its class of tensors."""
    Device = collections.namedtuple("Device", "type index")

    class Tensor:
        __dlpack__ = None

        def __init__(self, array, device, dtype=None):
            self.device = Device("cuda", 0) if device == "cuda" else Device("cpu", None)
            self.array = on_gpu(array) if device == "cuda" else array
            self.shape, self.dtype = array.shape, dtype or array.dtype.name
            self.detach = self.resolve_neg = lambda: self
            self.numpy, self.data_ptr = lambda: self.array, lambda: self.array.ctypes.data
            self.is_contiguous, self.is_neg = lambda: self.array.flags.c_contiguous, lambda: False
            self.clone = lambda memory_format: Tensor(self.array.copy(), device, self.dtype)
            self.cpu = lambda: Tensor(self.array, "cpu", self.dtype)
            self.to = lambda target: Tensor(self.array, target.type, self.dtype)
            self.view = lambda other: Tensor(self.array, device, other)

    def empty(shape, dtype, device):
        return Tensor(numpy.empty(shape, dtype.replace("bfloat", "int")), device.type, dtype)

    sys.modules["torch"] = types.SimpleNamespace(
        **{name: name for name in ("float32", "int16", "bfloat16", "contiguous_format")},
        Tensor=Tensor,
        empty=empty,
        from_numpy=lambda array: Tensor(array, "cpu"),
        cuda=types.SimpleNamespace(current_stream=lambda _: types.SimpleNamespace(cuda_stream=9)),
    )
    return Tensor


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_session_returns_torchs_tensors_where_the_inputs_were(copying, dtype):
    def program():
        warnings.simplefilter("ignore")
        sessions = [ortboot.create_session("pair.onnx", device) for device in (0, "cpu")]
        sessions.append(ortboot.create_session("pair.onnx", 9, fallback="cpu"))
        sessions.append(graph_session("pair.onnx"))
        ortboot.patch(9, fallback="cpu")
        plain_class = sys.modules["onnxruntime"].InferenceSession
        sessions += [plain_class("pair.onnx", None, [each]) for each in (CUDA, CPU)]
        ortboot.unpatch()

        Tensor, places = pretend_torch(), set()
        values = numpy.arange(6).reshape(2, 3).astype(dtype.replace("bfloat", "int"))
        for session, devices in itertools.product(
            sessions * 3, [*itertools.product(DEVICES, DEVICES)]
        ):
            feed = {name: Tensor(values, device, dtype) for name, device in zip("ab", devices)}
            for output in session.run(None, collections.UserDict(feed)):
                assert output.dtype == dtype and numpy.array_equal(output.array, values)
                places.add(f"{' and '.join(devices)} give {output.device.type}")
        return sorted(places)

    kind = TensorProto.BFLOAT16 if dtype == "bfloat16" else TensorProto.FLOAT
    nodes = [helper.make_node("Flatten", [x], [y]) for x, y in ("ay", "bz")]
    model = models.build(nodes, dict.fromkeys("ab", (2, 3)), dict.fromkeys("yz", (2, 3)))
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.elem_type = kind
    models.save(model, copying, "pair.onnx")
    assert copying.run(program) == [
        "cpu and cpu give cpu",
        "cpu and cuda give cuda",
        "cuda and cpu give cuda",
        "cuda and cuda give cuda",
    ]


def test_adapter_counts_with_a_feed_on_the_gpu(copying):
    """ONNX Runtime applies LoRA adapters in `run`, but not through a binding."""

    def program():
        session = ortboot.create_session("model.onnx")
        import onnxruntime

        file, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
        sevens = onnxruntime.OrtValue.ortvalue_from_numpy(numpy.full((1, 4), 7, "float32"))
        file.set_parameters({"lora": sevens})
        file.export_adapter("sevens.onnx_adapter")
        adapter.Load("sevens.onnx_adapter")
        options = onnxruntime.RunOptions()
        options.add_active_adapter(adapter)
        feed = {"x": by_interface(on_gpu(numpy.ones((1, 4), "float32")))}
        return [session.run(["w"], feed, each)[0].sum().item() for each in (options, None)]

    nodes = [helper.make_node("Flatten", [x], [y]) for x, y in (("x", "y"), ("lora", "w"))]
    inputs, outputs = dict.fromkeys(("x", "lora"), (1, 4)), dict.fromkeys("yw", (1, 4))
    weights = {"lora": numpy.zeros((1, 4), "float32")}
    models.save(models.build(nodes, inputs, outputs, weights), copying)
    assert copying.run(program) == [28, 0]


def test_wrapper_on_the_class_sees_every_call_and_may_take_tensors_itself(copying):
    def program():
        session, seen = graph_session(), []
        plain_class, Tensor = sys.modules["onnxruntime"].InferenceSession, pretend_torch()
        own, x = plain_class.run, Tensor(numpy.ones((2, 2), "float32"), "cuda")

        plain_class.run = lambda *given: (own(*given), seen.append(1))[0]
        kinds = [type(session.run(None, {"x": x})[0]).__name__ for _ in range(4)]
        plain_class.run = lambda self, names, feed: own(self, names, {"x": feed["x"].array})
        return kinds, len(seen), type(session.run(None, {"x": x})[0]).__name__

    assert copying.run(program) == [["Tensor"] * 4, 4, "ndarray"]


def exported_with(array, **fields):
    """Return an array that exports DLPack as TensorFlow does, with some fields changed."""
    from ortboot._inference.arrays import DLTensor

    def export(stream=None):
        if stream is not None:
            raise RuntimeError("tf.Tensor does not support DLPack export with a non-None stream")
        capsule, pointer_of = array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer_of.restype = ctypes.c_void_p
        tensor = DLTensor.from_address(pointer_of(ctypes.py_object(capsule), b"dltensor"))
        for name, value in fields.items():
            setattr(tensor, name, value)
        return capsule

    return types.SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (2, 0))


def test_dlpack_without_a_stream_from_managed_memory_and_from_the_cpu(copying):
    def program():
        session = ortboot.create_session("model.onnx", 1)
        x = on_gpu(numpy.ones((2, 2), "float32"))
        on_cpu = types.SimpleNamespace(
            __dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__, __array__=lambda: x
        )
        arrays = exported_with(x, device_id=1), exported_with(x, device_type=13), on_cpu
        return [session.run(None, {"x": each})[0].sum().item() for each in arrays]

    assert copying.run(program, FAKE_POINTER_GPU=1) == [4] * 3


def test_wrong_input_is_named(copying):
    def program():
        session = ortboot.create_session("model.onnx", 1)
        x = on_gpu(numpy.ones((2, 2), "float32"))
        refusals = [failure_of(session.run, None, {"x": by_interface(x)})]

        session = ortboot.create_session("model.onnx", 0)
        half = x.astype("float16")
        wrong = by_dlpack(half), exported_with(half, lanes=2), by_interface(x, mask=x)
        feeds = *({"x": each} for each in wrong), {"z": by_dlpack(x)}
        refusals += [failure_of(session.run, None, feed) for feed in feeds]
        session = ortboot.create_session("cast.onnx")
        return [*refusals, failure_of(session.run, None, {"x": by_dlpack(x)})]

    cast = models.one_node("Cast", {"x": ("FLOAT", (2, 2))}, to=TensorProto.BFLOAT16)
    models.save(cast, copying, "cast.onnx")
    expected = [
        "'x' is on another GPU, and the session is on GPU 1",
        "'x' is float16, and the model takes float32",
        "'x' is float16x2",
        "'x' is masked float32",
        "no input 'z'",
        "bfloat16, which NumPy does not have",
    ]
    refusals = copying.run(program)
    for (text, classes), words in zip(refusals, expected):
        assert words in text and "ValueError" in classes
    assert len(refusals) == len(expected)


def test_lost_context_is_an_error_of_ours(copying):
    def program():
        import os

        session, x = ortboot.create_session("model.onnx"), on_gpu(numpy.ones((2, 2), "float32"))
        os.environ["FAKE_FAULT"] = "710"
        session.run(None, {"x": by_interface(x)})

    assert copying.error(program)["code"] == "context-lost"
