"""How ONNX Runtime is packaged, and the releases in which its behaviour changed."""

CPU_WHEEL, GPU_WHEEL = "onnxruntime", "onnxruntime-gpu"
# Distributions that write to the same `onnxruntime` folder.
WHEELS_WITHOUT_CUDA = (
    CPU_WHEEL,
    "onnxruntime-directml",
    "onnxruntime-migraphx",
    "onnxruntime-openvino",
    "onnxruntime-qnn",
    "onnxruntime-rocm",
    "onnxruntime-trt-rtx",
    "onnxruntime-webgpu",
    "onnxruntime-windowsml",
    "ort-nightly",
)
WHEELS = (GPU_WHEEL, "onnxruntime-training", "ort-nightly-gpu", *WHEELS_WITHOUT_CUDA)
STAND_IN_MARK = "+ortboot"  # ends the version of an empty wheel that takes the place of one

# Files in onnxruntime/capi. The {} is "cuda", "tensorrt" or "shared".
PROVIDER_FILES = {
    "linux": "libonnxruntime_providers_{}.so",
    "windows": "onnxruntime_providers_{}.dll",
}
# The modules of plugins. Each holds a file that is named in the same way.
CUDA_PLUGIN, RTX_PLUGIN = "onnxruntime_ep_cuda", "onnxruntime_ep_nv_tensorrt_rtx"
# ORT 1.11 to 1.15 set these if they are imported before their libraries can be found.
CUDA_UNAVAILABLE = "ORT_CUDA_UNAVAILABLE"
TENSORRT_UNAVAILABLE = "ORT_TENSORRT_UNAVAILABLE"

FIRST_WITH_OPTIONS_IN_PROVIDERS = (1, 7)  # as (name, options) pairs
FIRST_TO_REFUSE_CPU_NODES = (1, 16)  # given session.disable_cpu_ep_fallback
FIRST_FOR_NUMPY_2 = (1, 19)
LAST_CUDA_WITH_NUMPY_1 = 11  # PyPI's builds for it all came before that
FIRST_WITH_CUDNN_PLANS = (1, 20)  # for convolutions, in place of algorithms chosen by trial
FIRST_TO_LOG_PLACEMENT_BY_SESSION = (1, 21)  # before, the reasons went to the global logger
FIRST_FOR_THE_CUDA_PLUGIN = (1, 24, 4)
FIRST_TO_TAKE_THE_PLUGIN_BY_NAME = (1, 28)  # in `providers`; before, only through SessionOptions
FIRST_TO_WARN_OF_DEVICE_ID = (1, 28)  # "No registered plugin EP device found"
FIRST_TO_KEEP_PLANS, PLANS_KEPT = (1, 32), 8  # before, each convolution kept only its last
