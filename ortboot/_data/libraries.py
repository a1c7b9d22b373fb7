"""Facts about NVIDIA's libraries: what they are called, what they open, and where they are put.

A file name such as "libcublasLt.so.12" or "cublasLt64_12.dll" has a stem ("cublasLt") and a version
("12"). A family is a set of libraries that are released together and must not be mixed.
"""

from __future__ import annotations

from typing import NamedTuple

# The families and the stems of their members, both in load order. Any stem that starts with
# "cudnn_" belongs to cuDNN as well.
FAMILIES = {
    "zlib": ("zlibwapi",),
    "cudart": ("cudart",),
    "nvjitlink": ("nvJitLink",),
    "nvrtc": ("nvrtc-builtins", "nvrtc"),  # cuBLASLt asks for NVRTC while it is being loaded.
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
# Some releases of these families open further files at run time. See `is_companion`.
FAMILIES_WITH_COMPANIONS = ("cudnn", "nvrtc", "tensorrt")

# For each major of cuDNN, the parts that its main library and its graph part open. Any call can
# abort the process if one is absent. A copy's own list is read from its files, so this table serves
# only to start the search, and for copies that are broken.
CUDNN_PARTS: dict[int, dict[str, tuple[str, ...]]] = {
    8: {"cudnn": ("ops_infer", "cnn_infer", "adv_infer", "ops_train", "cnn_train", "adv_train")},
    9: {
        "cudnn": ("graph", "ops", "cnn", "adv"),
        "cudnn_graph": ("heuristic", "engines_precompiled", "engines_runtime_compiled"),
    },
}
# These parts are opened only by calls that inference does not make.
CUDNN_OPTIONAL_PARTS = ("cudnn_ops_train", "cudnn_cnn_train", "cudnn_adv_train", "cudnn_ext")
# The first release that came with a part. The one before it tries to open the part, but works
# without it.
# https://github.com/pytorch/pytorch/issues/188892
CUDNN_FIRST_SHIPPED = {"cudnn_engines_tensor_ir": (9, 21)}
# These parts name the cuBLASLt they were built for, which is the only trace of cuDNN's CUDA major.
CUDNN_PARTS_NAMING_CUBLAS = ("cudnn_adv", "cudnn_engines_precompiled", "cudnn_ops_infer")
# The part of each cuDNN major that has kernels for every GPU the release supports.
CUDNN_KERNELS = ("cudnn_ops", "cudnn_ops_infer")
# These parts export three bytes (patch, minor, major), which can be read without running any code.
CUDNN_RELEASE_SYMBOLS = {
    "cudnn_graph": "cudnn_graph_version",
    "cudnn_ops": "cudnn_ops_infer_version",
    "cudnn_adv": "cudnn_adv_infer_version",
    "cudnn_ops_infer": "cudnn_ops_infer_version",
    "cudnn_cnn_infer": "cudnn_cnn_infer_version",
    "cudnn_adv_infer": "cudnn_adv_infer_version",
}
# ONNX Runtime 1.28 and later do not link cuDNN, and open this major on demand.
ON_DEMAND_CUDNN_MAJOR = 9

# Some releases of this cuDNN open zlib on first use.
CUDNN_THAT_OPENS_ZLIB = "cudnn64_8.dll"
ZLIB = "zlibwapi.dll"
# These libraries find the given files through their own RUNPATH, so a plan may leave those out.
FOUND_THROUGH_RUNPATH = {"nvinfer": "libnvinfer_builder_resource*", "cufft": "libnvJitLink.so.*"}

# For some CUDA majors, the version in a library's name does not follow the usual pattern.
_CUFFT_VERSIONS = {10: "10"}
_NVRTC_VERSIONS = {10: "10.2", 11: "11.2"}
_CUDART_VERSIONS = {10: "10.2", 11: "11.0"}
CURAND_MAJOR = 10  # It is the same in every CUDA.
FIRST_CUDA_WITH_NVJITLINK = 12
FIRST_CUDA_WITH_CUDNN_9 = 12
# torch and ONNX Runtime must share one copy of each of these, even if their CUDA majors differ.
SAME_NAME_IN_EVERY_CUDA = ("cudnn", "curand")
# From 9.11, cuDNN for CUDA 12 has dropped some GPUs that ONNX Runtime for CUDA 12 still supports.
CUDAS_WHOSE_CUDNN_DROPPED_GPUS = (12,)

DRIVER_NAMES = {"linux": "libcuda.so.1", "windows": "nvcuda.dll"}
DRIVER_STEMS = ("cuda", "nvcuda")


class LibraryName(NamedTuple):
    """The two parts of a library's file name that are the same on Linux and Windows."""

    stem: str
    version: str


def parse_name(name: str) -> LibraryName:
    """Split a library's file name into its stem and version. Both are "" for any other file."""
    if name.lower().endswith(".dll"):
        base = name[: -len(".dll")]
        stem = base.rstrip("0123456789_")
        version = base[len(stem) :]
        if version.startswith("64_"):
            return LibraryName(stem, version[len("64_") :])
        return LibraryName(stem, version.lstrip("_"))
    base, suffix, version = name.partition(".so")
    if not suffix or not base.startswith("lib"):
        return LibraryName("", "")
    return LibraryName(base[len("lib") :], version[len(".") :])


def stem_of(name: str) -> str:
    return parse_name(name).stem


def family_of(name: str) -> str:
    """Return the family of a library's file name, or "" if ortboot does not manage that library."""
    stem = stem_of(name).lower()
    return "cudnn" if stem.startswith("cudnn_") else _FAMILY_OF.get(stem, "")


def major_of(name: str) -> int:
    """Return the major version in a library's file name, or 0 if it has none.

    Windows runs the major and the minor together, as in cudart64_110.dll, so only two digits count.
    """
    digits = parse_name(name).version.replace("_", ".").partition(".")[0][:2]
    return int(digits) if digits.isdecimal() else 0


def file_name(system: str, stem: str, version: object) -> str:
    """Return the file name that a library with this stem and version has on a system."""
    if system != "windows":
        return f"lib{stem}.so.{version}"
    if stem == "nvJitLink":
        return f"{stem}_{version}.dll"
    return f"{stem}64_{version}.dll"


def usual_cudnn_parts(system: str, major: int) -> dict[str, tuple[str, ...]]:
    """Return the names of the parts that a cuDNN usually opens, by the file that opens them."""
    openers = CUDNN_PARTS.get(min(major, max(CUDNN_PARTS)), {})
    return {
        file_name(system, opener, major): tuple(
            file_name(system, f"cudnn_{part}", major) for part in parts
        )
        for opener, parts in openers.items()
    }


def cudnn_names(system: str, major: int) -> tuple[str, ...]:
    """Return the files that a cuDNN usually cannot work without, with the main library last."""
    parts = [name for names in usual_cudnn_parts(system, major).values() for name in names]
    return (
        *(name for name in parts if not is_optional_cudnn_part(name)),
        file_name(system, "cudnn", major),
    )


def is_optional_cudnn_part(cudnn_part: str) -> bool:
    return stem_of(cudnn_part) in CUDNN_OPTIONAL_PARTS


def on_demand_names(system: str, cuda: int) -> tuple[str, ...]:
    """Return the libraries that ORT, cuDNN or cuBLAS may open on demand, and often do without."""
    nvrtc = _NVRTC_VERSIONS.get(cuda, str(cuda))
    if system == "windows":  # There, 11.2 is written as 112_0, and 12 as 120_0.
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
    """Return the libraries that a provider for this CUDA may link, for one not yet installed."""
    cudart = _CUDART_VERSIONS.get(cuda, str(cuda))
    return (
        file_name(system, "cudart", cudart.replace(".", "") if system == "windows" else cudart),
        file_name(system, "cublas", cuda),
        file_name(system, "curand", CURAND_MAJOR),
        file_name(system, "cudnn", usual_cudnn(cuda)),
    )


def usual_cudnn(cuda: int) -> int:
    """Return the major of the cuDNN that ONNX Runtime usually needs with a CUDA major."""
    return 9 if cuda >= FIRST_CUDA_WITH_CUDNN_9 else 8


def cufft_version(cuda: int) -> str:
    """Return the version in cuFFT's file name for a CUDA major, which is usually one less."""
    return _CUFFT_VERSIONS.get(cuda, str(cuda - 1))


def is_companion(name: str, member: str) -> bool:
    """Return whether the library `member` opens a file of this name, if there is one beside it."""
    stem, version = parse_name(name)
    member_stem, member_version = parse_name(member)
    is_dll = name.endswith(".dll")
    if member_stem == "nvrtc":
        # NVRTC opens a name with its major and minor, such as "12.4". Longer names are only the
        # targets of links.
        is_opened = is_dll or version.count(".") == 1
        return stem == "nvrtc-builtins" and is_opened and major_of(name) == major_of(member)
    if member_stem == "nvinfer":
        # On Linux, TensorRT finds its builder resources through its own RUNPATH.
        is_resource = is_dll and stem.startswith("nvinfer_builder_resource")
        return version == member_version and (is_resource or stem == "nvinfer_plugin")
    return member_stem == "cudnn" and stem.startswith("cudnn_") and version == member_version


# A fix installs a wheel into this folder of the environment, if it would otherwise overwrite one
# that torch pins.
SIDE_FOLDER = "ortboot-libs"

# In the layouts below, {target} is the processor as the CUDA toolkit names it.
TOOLKIT_TARGETS = {"aarch64": "sbsa"}
# Where an installation keeps its libraries, below its root. The matches of an asterisk are tried
# with the highest version first.
TOOLKIT_LAYOUTS = {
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
# Where wheels keep their libraries, below the folder that they were installed into.
WHEEL_LAYOUTS = {
    "linux": ("nvidia/*/lib", "tensorrt_libs", "tensorrt"),
    "windows": ("nvidia/*/bin/{processor}", "nvidia/*/bin", "tensorrt_libs", "tensorrt"),
}
CONDA_LAYOUTS = {
    "linux": ("lib", "targets/{target}-linux/lib", "targets/{processor}-linux/lib"),
    "windows": ("Library/bin", "Library/bin/x64", "bin"),
}
# These variables name the root of an installation.
ROOT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDNN_PATH")
# glibc's loader searches these folders last.
LINUX_LOADER_FOLDERS = (
    "/lib/{processor}-linux-gnu",
    "/usr/lib/{processor}-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
)
# What $LIB may stand for in a search path; it depends on the distribution.
LIB_TOKEN_VALUES = ("lib/{processor}-linux-gnu", "lib64", "lib")
HWCAPS_FOLDER = "glibc-hwcaps"
# The subfolders of glibc-hwcaps, lowest first. Each needs these flags in /proc/cpuinfo, on top of
# those of the one before it.
# https://gitlab.com/x86-psABIs/x86-64-ABI
HWCAPS_LEVELS = {
    "x86-64-v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
# The usual roots of installations, below / on Linux and below Program Files on Windows.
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
# WSL2, Kubernetes, NixOS and Jetson keep the driver here, which is not always on the loader's path.
DRIVER_FOLDERS = (
    "/usr/lib/wsl/lib",
    "/usr/local/nvidia/lib64",
    "/run/opengl-driver/lib",
    "/usr/lib/aarch64-linux-gnu/nvidia",
    "/usr/lib/aarch64-linux-gnu/tegra",
)
# Where a container keeps a driver library that is newer than its host's.
COMPAT_FOLDER = "/usr/local/cuda/compat"
