"""Facts about ONNX Runtime's execution providers: their options, operators and element types."""

from __future__ import annotations

from typing import NamedTuple

CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
TENSORRT_RTX = "NvTensorRTRTXExecutionProvider"
CPU = "CPUExecutionProvider"
GPU_PROVIDERS = (TENSORRT, TENSORRT_RTX, CUDA)  # This is their usual order of precedence.
# These providers take no node from the CPU, so listing one is not a choice of hardware.
NO_ACCELERATOR = (CPU, "AzureExecutionProvider")

CONV_SEARCH_OPTION = "cudnn_conv_algo_search"
STREAM_OPTION = "user_compute_stream"
NHWC_OPTION = "prefer_nhwc"
GRAPH_OPTION = "enable_cuda_graph"
GRAPH_OPTIONS = {CUDA: GRAPH_OPTION, TENSORRT: "trt_cuda_graph_enable"}

# On later releases, an option that is not listed here is left for ONNX Runtime to judge.
NEWEST_KNOWN_RELEASE = (1, 32)


class Option(NamedTuple):
    """An option of a provider.

    Attributes:
        kind: The kind of value, such as "flag" or "bytes", or an enum's names in numeric order.
        since: The minor of the first 1.x release that takes the option.
        before: The value that describes how earlier releases behave, if there is one.
        tuning: Whether it changes only speed, and not results, memory or streams.
    """

    kind: str | tuple[str, ...]
    since: int
    before: str | None = None
    tuning: bool = False


OPTIONS = {
    CUDA: {
        "device_id": Option("device", 0),
        "gpu_mem_limit": Option("bytes", 0),
        "arena_extend_strategy": Option(("kNextPowerOfTwo", "kSameAsRequested"), 0),
        "cudnn_conv_algo_search": Option(
            ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"), 7, "EXHAUSTIVE", True
        ),
        "do_copy_in_default_stream": Option("flag", 7, "1"),
        "gpu_external_alloc": Option("address", 8, "0"),
        "gpu_external_free": Option("address", 8, "0"),
        "gpu_external_empty_cache": Option("address", 10, "0"),
        "cudnn_conv_use_max_workspace": Option("flag", 10, "0", True),
        "enable_cuda_graph": Option("flag", 11, "0", True),
        "cudnn_conv1d_pad_to_nc1d": Option("flag", 12, "0", True),
        "tunable_op_enable": Option("flag", 14, "0", True),
        "tunable_op_tuning_enable": Option("flag", 15, "0", True),
        "enable_skip_layer_norm_strict_mode": Option("flag", 15, "0"),
        "has_user_compute_stream": Option("flag", 16, "0"),
        "tunable_op_max_tuning_duration_ms": Option("count", 16, "0", True),
        "use_ep_level_unified_stream": Option("flag", 17, "0"),
        "prefer_nhwc": Option("flag", 17, "0", True),
        "use_tf32": Option("flag", 18, "1"),
        "user_compute_stream": Option("stream", 18, "0"),
        "sdpa_kernel": Option("count", 19, "0", True),
        "fuse_conv_bias": Option("flag", 20, "0", True),
        "enable_cudnn": Option("flag", 28, "1"),
        "external_data_loader_reading_threads": Option("count", 31, None, True),
        "external_data_loader_chunk_bytes": Option("bytes", 32, None, True),
        "external_data_loader_pinned_memory_bytes": Option("bytes", 32),
        "min_num_runs_before_cuda_graph_capture": Option("count", 32, None, True),
    },
    TENSORRT: {
        "device_id": Option("device", 0),
        "trt_max_partition_iterations": Option("count", 0),
        "trt_min_subgraph_size": Option("count", 0),
        "trt_max_workspace_size": Option("bytes", 0),
        "trt_fp16_enable": Option("switch", 0),
        "trt_int8_enable": Option("switch", 0),
        "trt_int8_calibration_table_name": Option("text", 0),
        "trt_int8_use_native_calibration_table": Option("switch", 0),
        "trt_dla_enable": Option("switch", 0),
        "trt_dla_core": Option("count", 0),
        "trt_dump_subgraphs": Option("switch", 0),
        "trt_engine_cache_enable": Option("switch", 0),
        "trt_engine_cache_path": Option("text", 0),
        "trt_engine_decryption_enable": Option("switch", 0),
        "trt_engine_decryption_lib_path": Option("text", 0),
        "trt_force_sequential_engine_build": Option("switch", 0),
        "trt_context_memory_sharing_enable": Option("switch", 12, "False"),
        "trt_layer_norm_fp32_fallback": Option("switch", 14, "False"),
        "trt_timing_cache_enable": Option("switch", 15, "False", True),
        "trt_force_timing_cache": Option("switch", 15, "False", True),
        "trt_detailed_build_log": Option("switch", 15, "False", True),
        "trt_build_heuristics_enable": Option("switch", 15, "False", True),
        "trt_sparsity_enable": Option("switch", 15, "False", True),
        "trt_builder_optimization_level": Option("count", 15, "3", True),
        "trt_auxiliary_streams": Option("integer", 15, "-1"),
        "trt_tactic_sources": Option("text", 15, None, True),
        "trt_extra_plugin_lib_paths": Option("text", 15),
        "trt_profile_min_shapes": Option("text", 15, None, True),
        "trt_profile_max_shapes": Option("text", 15, None, True),
        "trt_profile_opt_shapes": Option("text", 15, None, True),
        "trt_cuda_graph_enable": Option("switch", 16, "False", True),
        "trt_engine_cache_prefix": Option("text", 17),
        "trt_timing_cache_path": Option("text", 17, None, True),
        "trt_dump_ep_context_model": Option("switch", 17, "False"),
        "trt_ep_context_file_path": Option("text", 17),
        "trt_ep_context_embed_mode": Option("count", 17, "0"),
        "user_compute_stream": Option("stream", 18, "0"),
        "trt_weight_stripped_engine_enable": Option("switch", 18, "False"),
        "trt_onnx_model_folder_path": Option("text", 18),
        "trt_engine_hw_compatible": Option("switch", 18, "False"),
        "trt_op_types_to_exclude": Option("text", 21),
        "trt_preview_features": Option("text", 22),
        "trt_bf16_enable": Option("switch", 23, "False"),
    },
}
# For an option that has been renamed, its earlier name and the 1.x release that replaced that.
RENAMED = {"gpu_mem_limit": ("cuda_mem_limit", 8), "tunable_op_enable": ("tunable_op_enabled", 15)}
# Released wheels refuse these values until the given 1.x release, although they know the option.
VALUE_SINCE = {("prefer_nhwc", "1"): 21}
# The CUDA plugin reads these options. It ignores any other, but still reports it as set.
# https://github.com/microsoft/onnxruntime/tree/main/onnxruntime/core/providers/cuda/plugin
PLUGIN_OPTIONS = (
    *("device_id", "prefer_nhwc", "use_tf32", "sdpa_kernel", "fuse_conv_bias", "enable_cudnn"),
    *(CONV_SEARCH_OPTION, "cudnn_conv_use_max_workspace", "cudnn_conv1d_pad_to_nc1d"),
    *("enable_cuda_graph", "min_num_runs_before_cuda_graph_capture"),
    *(STREAM_OPTION, "has_user_compute_stream", "do_copy_in_default_stream"),
    "use_ep_level_unified_stream",
    *("gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache"),
)


def is_plugin_only_option(name: str) -> bool:
    """Return whether the CUDA plugin reads an option that onnxruntime-gpu's provider refuses."""
    return name.startswith("arena.") or name == "enable_gemm_auto_tune"


# ONNX and ONNX Runtime define their operators in these domains.
STANDARD_DOMAINS = ("", "ai.onnx", "com.microsoft", "com.ms.internal.nhwc")
# cuDNN plans these for each shape, and ortboot can rewrite them so that they need no plans.
PLANNED_OPERATORS = ("Conv", "ConvTranspose")
# The sets below say what kind of work operators do, and so what it costs to run one on the CPU.
# Whether CUDA has a kernel for an operator is not tabled, but asked of ONNX Runtime.
CONVOLUTIONS = frozenset((*PLANNED_OPERATORS, "FusedConv", "NhwcConv"))
# What `onnxruntime.quantization.quantize_dynamic` puts in a model, and what those are fused into.
DYNAMIC_QUANTISATION_OPERATORS = frozenset(
    (
        *("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM"),
        *("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention"),
    )
)
# These work on a network's large tensors, wherever they stand in it.
HEAVY_OPERATORS = frozenset(
    (
        *CONVOLUTIONS,
        *DYNAMIC_QUANTISATION_OPERATORS,
        *("DeformConv", "QLinearConv"),
        *("MatMul", "Gemm", "Einsum", "MatMulNBits", "QLinearMatMul", "QGemm"),
        *("Attention", "MultiHeadAttention", "GroupQueryAttention", "LSTM", "GRU", "RNN"),
        *("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool"),
        *("BatchNormalization", "InstanceNormalization", "GroupNormalization"),
        *("LayerNormalization", "RMSNormalization", "LRN"),
        *("Resize", "GridSample", "RoiAlign", "DFT", "STFT"),
    )
)
# ONNX Runtime puts these between the nodes on the GPU and those on the CPU.
COPY_TO_CPU, COPY_TO_GPU = "MemcpyToHost", "MemcpyFromHost"
# These read only a tensor's size.
SHAPE_OPERATORS = frozenset(("Shape", "Size"))
# These make a large tensor out of a few numbers, and so end a stretch of shape arithmetic.
EXPANDING_OPERATORS = frozenset(("ConstantOfShape", "Expand", "Tile", "Range", "OneHot"))


class ElementType(NamedTuple):
    """A type's name in ONNX Runtime, its number in onnx.TensorProto, and its size in bytes."""

    ort_name: str
    number: int
    size: int


# The key is the name that NumPy, torch and CuPy have for the type. NumPy lacks bfloat16.
ELEMENT_TYPES = {
    "float32": ElementType("tensor(float)", 1, 4),
    "uint8": ElementType("tensor(uint8)", 2, 1),
    "int8": ElementType("tensor(int8)", 3, 1),
    "uint16": ElementType("tensor(uint16)", 4, 2),
    "int16": ElementType("tensor(int16)", 5, 2),
    "int32": ElementType("tensor(int32)", 6, 4),
    "int64": ElementType("tensor(int64)", 7, 8),
    "bool": ElementType("tensor(bool)", 9, 1),
    "float16": ElementType("tensor(float16)", 10, 2),
    "float64": ElementType("tensor(double)", 11, 8),
    "uint32": ElementType("tensor(uint32)", 12, 4),
    "uint64": ElementType("tensor(uint64)", 13, 8),
    "bfloat16": ElementType("tensor(bfloat16)", 16, 2),
}
DTYPES_BY_ORT_NAME = {each.ort_name: dtype for dtype, each in ELEMENT_TYPES.items()}
