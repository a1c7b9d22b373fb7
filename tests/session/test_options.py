"""From what people type to what each release of ONNX Runtime parses."""

import enum
from pathlib import Path

import numpy
import pytest

from ortboot._data.providers import CPU, CUDA, NEWEST_KNOWN_RELEASE, TENSORRT
from ortboot._errors import Failure
from ortboot._ort import request

REPORT_4 = {
    "device_id": 0,
    "arena_extend_strategy": "kNextPowerOfTwo",
    "gpu_mem_limit": 2 * 1024**3,
    "cudnn_conv_algo_search": "EXHAUSTIVE",
    "do_copy_in_default_stream": True,
}
Search = enum.Enum("Search", {"HEURISTIC": 1})


def build(
    providers=None, options=None, device_id=None, tensorrt=False, release=NEWEST_KNOWN_RELEASE
):
    return request.build(
        device_id, release=release, providers=providers, provider_options=options, tensorrt=tensorrt
    ).providers


def refusal(**arguments):
    with pytest.raises(Failure) as caught:
        build(**arguments)
    assert caught.value.problem.code == "bad-option"
    return str(caught.value)


def test_no_defaults_are_imposed():
    assert build() == {CUDA: {"device_id": "0"}}


@pytest.mark.parametrize(
    "name, value, expected",
    [
        ("gpu_mem_limit", "2GiB", "2147483648"),
        ("gpu_mem_limit", " 1.5 gb", "1500000000"),
        ("gpu_mem_limit", "512M", "536870912"),
        ("gpu_mem_limit", 2e9, "2000000000"),
        ("gpu_mem_limit", "2e9", "2000000000"),
        ("gpu_mem_limit", numpy.int64(7), "7"),
        ("gpu_mem_limit", str(2**64 - 1), str(2**64 - 1)),
        ("cudnn_conv_algo_search", "heuristic", "HEURISTIC"),
        ("cudnn_conv_algo_search", 2, "DEFAULT"),
        ("cudnn_conv_algo_search", Search.HEURISTIC, "HEURISTIC"),
        ("arena_extend_strategy", "same_as_requested", "kSameAsRequested"),
        ("use_tf32", "yes", "1"),
        ("use_tf32", "FALSE", "0"),
        ("use_tf32", numpy.bool_(True), "1"),
        ("user_compute_stream", "0x10", "16"),
        ("device_id", numpy.int32(3), "3"),
    ],
)
def test_values(name, value, expected):
    assert build(options={name: value})[CUDA][name] == expected


@pytest.mark.parametrize(
    "name, values",
    [
        ("gpu_mem_limit", [-1, 0.5, True, None, "lots", "2XB", "", 2**64, float("inf"), "nan"]),
        ("device_id", [-1, 1.5, True, None, "cuda:-1", "cpu:1", "GPU-", "", [0], 2**31]),
        ("use_tf32", [2, None, "maybe"]),
        ("cudnn_conv_algo_search", [3, "fastest", None]),
    ],
)
def test_bad_values(name, values):
    for value in values:
        assert f"{name} must be " in refusal(options={name: value})


@pytest.mark.parametrize(
    "providers, options",
    [
        ([(CUDA, {"use_tf32": 0}), CPU], None),
        ([[CUDA, {"use_tf32": 0}], (CPU, {})], None),
        ([CUDA, CPU], [{"use_tf32": 0}, {}]),
        ((CUDA, CPU), {"use_tf32": 0}),
        (["cuda", "cpu"], {CUDA: {"USE-TF32": 0}}),
    ],
)
def test_forms(providers, options):
    assert build(providers, options) == {CUDA: {"device_id": "0", "use_tf32": "0"}, CPU: {}}


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"options": {"gpu_mem_limt": 1}}, "Did you mean 'gpu_mem_limit'?"),
        ({"options": {"gpu_mem_limit": 1, "cuda_mem_limit": 2}}, "given twice"),
        ({"options": {"device_id": 1}, "device_id": 0}, "both 0 and 1"),
        ({"options": {"trt_fp16_enable": 1}}, "tensorrt=True"),
        ({"options": "fast"}, "must be a dict or a list"),
        ({"providers": [CPU]}, "no GPU provider"),
        ({"providers": []}, "no GPU provider"),
        ({"providers": ["CUDAExecutionProvder"]}, f"Did you mean '{CUDA}'?"),
        ({"providers": [CPU, CUDA]}, "would take every node"),
        ({"providers": [CUDA, CPU], "options": [{}]}, "differ in length"),
        ({"providers": [(CUDA, 0)]}, "(name, options) pair"),
        ({"providers": [(TENSORRT, {"device_id": 1}), (CUDA, {"device_id": 0})]}, "both 0 and 1"),
    ],
)
def test_mistakes(arguments, words):
    assert words in refusal(**arguments)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("minor", range(6, 33))
def test_report_4_arguments_suit_every_release(minor):
    options = build([(CUDA, REPORT_4), CPU], release=(1, minor))[CUDA]
    assert options["cuda_mem_limit" if minor < 8 else "gpu_mem_limit"] == "2147483648"
    assert len(options) == (3 if minor == 6 else 5)


@pytest.mark.parametrize(
    "release, search", [((1, 6), None), ((1, 7), "HEURISTIC"), ((), "HEURISTIC")]
)
def test_search_is_heuristic_wherever_the_option_exists(release, search):
    plain = request.build(release=release)
    assert plain.for_ort(release).providers[CUDA].get("cudnn_conv_algo_search") == search


@pytest.mark.parametrize("minor, name", [(14, "tunable_op_enabled"), (15, "tunable_op_enable")])
def test_rename_works_both_ways(minor, name):
    for given in ("tunable_op_enable", "tunable_op_enabled"):
        assert build(options={given: True}, release=(1, minor))[CUDA][name] == "1"


@pytest.mark.filterwarnings("error")
def test_options_that_a_release_is_too_old_for():
    plain = {CUDA: {"device_id": "0"}}
    assert build(options={"use_tf32": 1}, release=(1, 17)) == plain
    assert "needs ONNX Runtime 1.18" in refusal(options={"use_tf32": 0}, release=(1, 17))
    with pytest.warns(RuntimeWarning, match="prefer_nhwc=1 needs ONNX Runtime 1.21"):
        assert build(options={"prefer_nhwc": 1}, release=(1, 20)) == plain


def test_newer_release_judges_unknown_names_itself():
    assert (
        build(options={"Novel": 1}, release=(1, NEWEST_KNOWN_RELEASE[1] + 1))[CUDA]["Novel"] == "1"
    )


def test_tensorrt_is_put_before_cuda_on_the_same_device():
    options = {"trt_engine_cache_path": Path("c"), "trt_max_workspace_size": "1K", "device_id": 2}
    assert list(build([CUDA, (TENSORRT, options)]).items()) == [
        (
            TENSORRT,
            {"device_id": "2", "trt_engine_cache_path": "c", "trt_max_workspace_size": "1024"},
        ),
        (CUDA, {"device_id": "2"}),
    ]
