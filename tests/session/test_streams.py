"""The option `user_compute_stream`. tests/gpu shows that the streams are really shared."""

import gc
import weakref
from types import SimpleNamespace

import pytest

import ortboot
from ortboot._data.providers import CUDA, NEWEST_KNOWN_RELEASE, STREAM_OPTION
from ortboot._errors import Failure
from ortboot._ort import request


def build(release=NEWEST_KNOWN_RELEASE, **options):
    return request.build(release=release, provider_options=options).providers[CUDA]


@pytest.mark.parametrize(
    "stream, address",
    [
        (0, "1"),
        ("0", "1"),
        (0x7F00, "32512"),
        (SimpleNamespace(cuda_stream=0), "1"),
        (SimpleNamespace(cuda_stream=64), "64"),
        (SimpleNamespace(native_handle=64), "64"),
        (SimpleNamespace(ptr=2), "2"),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 64)), "64"),
    ],
)
def test_address(stream, address):
    assert build(user_compute_stream=stream)[STREAM_OPTION] == address


@pytest.mark.parametrize("value", [None, object(), -1, SimpleNamespace(ptr="stream")])
def test_what_is_no_stream(value):
    with pytest.raises(Failure, match="a stream of torch or CuPy"):
        build(user_compute_stream=value)


def test_options_that_a_session_reported_ask_for_no_stream():
    assert build(user_compute_stream="0", has_user_compute_stream="0")[STREAM_OPTION] == "0"


@pytest.mark.parametrize(
    "arguments, passed, words",
    [({"release": (1, 17)}, None, "before 1.18"), ({"enable_cuda_graph": True}, "0", "capture")],
)
def test_default_stream_that_cannot_be_shared(arguments, passed, words):
    with pytest.warns(RuntimeWarning, match=words):
        assert build(user_compute_stream=0, **arguments).get(STREAM_OPTION) == passed


@pytest.mark.provider
@pytest.mark.parametrize("release", ["1.20.2", "1.32.0"], indirect=True)
def test_session_has_the_stream_and_keeps_its_object(provider):
    def program():
        ortboot.patch()
        from onnxruntime import InferenceSession

        class Stream:
            ptr = 0

        def created(options):
            return ortboot.create_session("model.onnx", provider_options=options)

        def constructed(options):
            return InferenceSession("model.onnx", None, [(CUDA, options)])

        def observe(make):
            stream = Stream()
            session, stream = make({STREAM_OPTION: stream}), weakref.ref(stream)
            gc.collect()
            address, is_kept = (
                session.get_provider_options()[CUDA][STREAM_OPTION],
                stream() is not None,
            )
            del session
            gc.collect()
            return address, is_kept, stream() is not None

        return observe(created), observe(constructed)

    assert provider.run(program) == [["1", True, False]] * 2
