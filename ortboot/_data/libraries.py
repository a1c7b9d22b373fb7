"""Facts about NVIDIA's libraries: their names, their families and what is opened late."""

from __future__ import annotations

from typing import NamedTuple

# Families and the stems of their members, both in load order. cuDNN's parts are found by prefix.
FAMILIES = {
    "zlib": ("zlibwapi",),
    "cudart": ("cudart",),
    "nvjitlink": ("nvJitLink",),
    "nvrtc": ("nvrtc-builtins", "nvrtc"),  # before cuBLASLt, which asks for it while loading
    "cublas": ("cublasLt", "cublas"),
    "cufft": ("cufft",),
    "curand": ("curand",),
    "cusparse": ("cusparse",),
    "cusolver": ("cusolver",),
    "cupti": ("cupti",),
    "nccl": ("nccl",),
    "cudnn": ("cudnn",),
    "tensorrt": ("nvinfer", "nvinfer_plugin", "nvonnxparser"),
}
_FAMILY_OF = {stem.lower(): family for family, stems in FAMILIES.items() for stem in stems}
# Families with members that are opened at run time, in the releases that have them.
HAVE_COMPANIONS = ("cudnn", "nvrtc", "tensorrt")

# The parts that cuDNN's front and its graph part open. Any call can abort the process if one is
# absent. A copy's own list is read from it; this one is for the search, and for broken copies.
CUDNN_PARTS: dict[int, dict[str, tuple[str, ...]]] = {
    8: {"cudnn": ("ops_infer", "cnn_infer", "adv_infer", "ops_train", "cnn_train", "adv_train")},
    9: {
        "cudnn": ("graph", "ops", "cnn", "adv"),
        "cudnn_graph": ("heuristic", "engines_precompiled", "engines_runtime_compiled"),
    },
}
# Opened only by calls that inference does not make.
CUDNN_SPARE_PARTS = ("cudnn_ops_train", "cudnn_cnn_train", "cudnn_adv_train", "cudnn_ext")
# The release before these tries to open the part, and works without it.
# https://github.com/pytorch/pytorch/issues/188892
CUDNN_FIRST_SHIPPED = {"cudnn_engines_tensor_ir": (9, 21)}
# These parts name the cuBLASLt they were built against: the only trace of cuDNN's CUDA major.
CUDNN_PARTS_NAMING_CUBLAS = ("cudnn_adv", "cudnn_engines_precompiled", "cudnn_ops_infer")
# The part of each cuDNN major that has kernels for every GPU the release supports.
CUDNN_KERNELS = ("cudnn_ops", "cudnn_ops_infer")
# Exported bytes (patch, minor, major), readable without running any of cuDNN's code.
CUDNN_RELEASE_SYMBOLS = {
    "cudnn_graph": "cudnn_graph_version",
    "cudnn_ops": "cudnn_ops_infer_version",
    "cudnn_adv": "cudnn_adv_infer_version",
    "cudnn_ops_infer": "cudnn_ops_infer_version",
    "cudnn_cnn_infer": "cudnn_cnn_infer_version",
    "cudnn_adv_infer": "cudnn_adv_infer_version",
}
LATE_CUDNN_MAJOR = 9  # ORT 1.28 and later do not link cuDNN, and open this one on demand

OPENS_ZLIB = "cudnn64_8.dll"  # some of its releases do, on first use
ZLIB = "zlibwapi.dll"
# What a library finds through its own RUNPATH, and so may be left out of a plan.
FOUND_THROUGH_RUNPATH = {"nvinfer": "libnvinfer_builder_resource*", "cufft": "libnvJitLink.so.*"}

# Library versions that do not follow the pattern in late_names(), by CUDA major.
_CUFFT_VERSIONS = {10: "10"}
_NVRTC_VERSIONS = {10: "10.2", 11: "11.2"}
_CUDART_VERSIONS = {10: "10.2", 11: "11.0"}
CURAND_MAJOR = 10  # in every CUDA
FIRST_CUDA_WITH_NVJITLINK = 12
FIRST_CUDA_WITH_CUDNN_9 = 12
# So torch and ONNX Runtime must share one copy of each, even if they differ in their CUDA.
SAME_NAME_IN_EVERY_CUDA = ("cudnn", "curand")
CUDAS_WHOSE_CUDNN_DROPPED_GPUS = (12,)  # from 9.11, while ONNX Runtime kept them

DRIVER_NAMES = {"linux": "libcuda.so.1", "windows": "nvcuda.dll"}
DRIVER_STEMS = ("cuda", "nvcuda")


class Name(NamedTuple):
    stem: str
    version: str


def parse_name(name: str) -> Name:
    """Take apart "libcublasLt.so.12" or "cublasLt64_12.dll": both give ("cublasLt", "12")."""
    if name.lower().endswith(".dll"):
        base = name[: -len(".dll")]
        stem = base.rstrip("0123456789_")
        version = base[len(stem) :]
        if version.startswith("64_"):
            return Name(stem, version[len("64_") :])
        return Name(stem, version.lstrip("_"))
    base, suffix, version = name.partition(".so")
    if not suffix or not base.startswith("lib"):
        return Name("", "")
    return Name(base[len("lib") :], version[len(".") :])


def stem_of(name: str) -> str:
    return parse_name(name).stem


def family_of(name: str) -> str:
    """The family of a library file, or "" if it is none of our business."""
    stem = stem_of(name).lower()
    return "cudnn" if stem.startswith("cudnn_") else _FAMILY_OF.get(stem, "")


def major_of(name: str) -> int:
    """The major version in a file name, or 0. Windows runs two digits together with the minor."""
    digits = parse_name(name).version.replace("_", ".").partition(".")[0][:2]
    return int(digits) if digits.isdecimal() else 0


def file_name(system: str, stem: str, version: object) -> str:
    if system != "windows":
        return f"lib{stem}.so.{version}"
    if stem == "nvJitLink":
        return f"{stem}_{version}.dll"
    return f"{stem}64_{version}.dll"


def cudnn_openers(system: str, major: int) -> dict[str, tuple[str, ...]]:
    """The files that open cuDNN's parts, each with those that it usually opens."""
    openers = CUDNN_PARTS.get(min(major, max(CUDNN_PARTS)), {})
    return {
        file_name(system, opener, major): tuple(
            file_name(system, f"cudnn_{part}", major) for part in parts
        )
        for opener, parts in openers.items()
    }


def cudnn_names(system: str, major: int) -> tuple[str, ...]:
    """The files that a cuDNN usually cannot work without, the front library last."""
    parts = [name for names in cudnn_openers(system, major).values() for name in names]
    return (*(name for name in parts if not is_spare(name)), file_name(system, "cudnn", major))


def is_spare(cudnn_part: str) -> bool:
    return stem_of(cudnn_part) in CUDNN_SPARE_PARTS


def on_demand_names(system: str, cuda: int) -> tuple[str, ...]:
    """Libraries that ORT, cuDNN or cuBLAS may open on demand, and can often do without."""
    nvrtc = _NVRTC_VERSIONS.get(cuda, str(cuda))
    if system == "windows":  # 11.2 is written 112_0, and 12 is 120_0
        major, _, minor = nvrtc.partition(".")
        nvrtc = f"{major}{minor or 0}_0"
    names = [
        file_name(system, "nvrtc", nvrtc),
        file_name(system, "cufft", cufft_version(cuda)),
    ]
    if cuda >= FIRST_CUDA_WITH_NVJITLINK:
        names += [file_name(system, "nvJitLink", nvrtc), file_name(system, "cudart", cuda)]
    return tuple(names)


def usual_links(system: str, cuda: int) -> tuple[str, ...]:
    """What a provider for this CUDA may link, for one that is not installed yet."""
    cudart = _CUDART_VERSIONS.get(cuda, str(cuda))
    return (
        file_name(system, "cudart", cudart.replace(".", "") if system == "windows" else cudart),
        file_name(system, "cublas", cuda),
        file_name(system, "curand", CURAND_MAJOR),
        file_name(system, "cudnn", usual_cudnn(cuda)),
    )


def usual_cudnn(cuda: int) -> int:
    return 9 if cuda >= FIRST_CUDA_WITH_CUDNN_9 else 8


def cufft_version(cuda: int) -> str:
    return _CUFFT_VERSIONS.get(cuda, str(cuda - 1))


def is_companion(name: str, member: str) -> bool:
    """Whether a file beside `member` is opened by it at run time, in the releases that have it."""
    (stem, version), wanted = parse_name(name), parse_name(member)
    if wanted.stem == "nvrtc":
        # Named after the exact minor, as "12.4"; longer names are the targets of links.
        exact = name.endswith(".dll") or version.count(".") == 1
        return stem == "nvrtc-builtins" and exact and major_of(name) == major_of(member)
    if wanted.stem == "nvinfer":
        # On Linux, TensorRT finds its builder resources through its own RUNPATH.
        resource = stem.startswith("nvinfer_builder_resource") and name.endswith(".dll")
        return version == wanted.version and (resource or stem == "nvinfer_plugin")
    return wanted.stem == "cudnn" and stem.startswith("cudnn_") and version == wanted.version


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
