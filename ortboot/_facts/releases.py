"""How ONNX Runtime is packaged, and the releases in which its behaviour changed."""

GPU_WHEEL = "onnxruntime-gpu"
# Distributions that write to the same `onnxruntime` folder.
WHEELS_WITHOUT_CUDA = (
    "onnxruntime",
    "onnxruntime-directml",
    "onnxruntime-openvino",
    "onnxruntime-qnn",
    "onnxruntime-rocm",
    "onnxruntime-webgpu",
    "ort-nightly",
)
WHEELS = (GPU_WHEEL, "onnxruntime-training", "ort-nightly-gpu", *WHEELS_WITHOUT_CUDA)

# Files in onnxruntime/capi. The {} is "cuda", "tensorrt" or "shared".
PROVIDER_FILES = {
    "linux": "libonnxruntime_providers_{}.so",
    "windows": "onnxruntime_providers_{}.dll",
}
# ORT 1.11 to 1.15 set these if they are imported before their libraries can be found.
CUDA_UNAVAILABLE = "ORT_CUDA_UNAVAILABLE"
TENSORRT_UNAVAILABLE = "ORT_TENSORRT_UNAVAILABLE"

FIRST_WITH_OPTIONS_IN_PROVIDERS = (1, 7)  # as (name, options) pairs
FIRST_TO_REFUSE_CPU_NODES = (1, 16)  # given session.disable_cpu_ep_fallback
FIRST_FOR_NUMPY_2 = (1, 19)
FIRST_WITH_ENABLE_FALLBACK = (1, 23)  # a keyword of InferenceSession
