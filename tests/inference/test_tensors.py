"""Arrays of other libraries in `run`. The stand-in GPU's memory is the host's."""

import ctypes
import sys
import types

import numpy
import pytest
from support import models, stub_cuda
from support.running import calls_of, failure_of

import ortboot

pytestmark = pytest.mark.provider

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

    sys.modules["cupy"] = types.SimpleNamespace(
        ndarray=ndarray,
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
        import onnxruntime

        bind_input = onnxruntime.IOBinding.bind_input
        onnxruntime.IOBinding.bind_input = lambda *given: (
            bound.append(given[-1]) or bind_input(*given)
        )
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


def test_wrong_input_is_named(copying):
    def program():
        session = ortboot.create_session("model.onnx", 1)
        x = on_gpu(numpy.ones((2, 2), "float32"))
        feeds = {"x": by_interface(x)}, {"x": by_interface(numpy.ones((2, 2), "float32"))}
        refusals = [failure_of(session.run, None, feed) for feed in feeds]

        session = ortboot.create_session("model.onnx", 0)
        on_cpu = types.SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (1, 0))
        wrong = on_cpu, by_dlpack(x.astype("float16")), by_interface(x, mask=x)
        feeds = *({"x": each} for each in wrong), {"z": by_dlpack(x)}
        return refusals + [failure_of(session.run, None, feed) for feed in feeds]

    expected = [
        "'x' is on another GPU, and the session is on GPU 1",
        "'x' is not on a GPU",
        "'x' is not on a GPU",
        "'x' is float16, and the model takes float32",
        "'x' is masked float32",
        "no input 'z'",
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
