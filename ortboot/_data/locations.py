"""Where installers put NVIDIA's libraries."""

# Where a fix installs a wheel that would otherwise overwrite one that torch pins.
SIDE_FOLDER = "ortboot-libs"

# In the layouts, {target} is the processor as the toolkit names it.
TOOLKIT_TARGETS = {"aarch64": "sbsa"}
# Where an installation keeps its libraries, below its root. A * is tried newest first.
LAYOUTS = {
    "linux": (
        "",
        "lib64",
        "lib",
        "lib/{processor}-linux-gnu",
        "targets/{target}-linux/lib",
        "targets/{processor}-linux/lib",
        "extras/CUPTI/lib64",
    ),
    "windows": ("", "bin", "bin/x64", "bin/*", "bin/*/x64", "lib"),
}
# The same below a folder that wheels were installed into.
WHEEL_LAYOUTS = {
    "linux": ("nvidia/*/lib", "tensorrt_libs", "tensorrt"),
    "windows": ("nvidia/*/bin/{processor}", "nvidia/*/bin", "tensorrt_libs", "tensorrt"),
}
CONDA_LAYOUTS = {
    "linux": ("lib", "targets/{target}-linux/lib", "targets/{processor}-linux/lib"),
    "windows": ("Library/bin", "Library/bin/x64", "bin"),
}
ROOT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDNN_PATH")
LINUX_LOADER_FOLDERS = (
    "/lib/{processor}-linux-gnu",
    "/usr/lib/{processor}-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
)
# What $LIB may stand for in a search path; it depends on the distribution.
LIB_TOKEN = ("lib/{processor}-linux-gnu", "lib64", "lib")
HWCAPS = "glibc-hwcaps"
# Its subfolders, lowest first, and what each adds to the flags in /proc/cpuinfo.
# https://gitlab.com/x86-psABIs/x86-64-ABI
HWCAPS_LEVELS = {
    "x86-64-v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
LINUX_ROOTS = (
    "usr/local/cuda",
    "usr/local/cuda-*",
    "opt/cuda",
    "usr/lib/cuda",
    "usr/lib/{processor}-linux-gnu/libcudnn/*",
    "usr/local",
    "usr/local/tensorrt",
    "usr/local/TensorRT-*",
    "opt/TensorRT-*",
)
PROGRAM_FILES_ROOTS = ("NVIDIA GPU Computing Toolkit/CUDA/v*", "NVIDIA/CUDNN/v*")
# Drivers that are not always on the loader's path: WSL2, Kubernetes, NixOS and Jetson.
DRIVER_FOLDERS = (
    "/usr/lib/wsl/lib",
    "/usr/local/nvidia/lib64",
    "/run/opengl-driver/lib",
    "/usr/lib/aarch64-linux-gnu/nvidia",
    "/usr/lib/aarch64-linux-gnu/tegra",
)
# Where a container keeps a driver library that is newer than its host's.
COMPAT_FOLDER = "/usr/local/cuda/compat"
