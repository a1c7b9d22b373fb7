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

# Any call into cuDNN's front library can abort the process if one of these parts is absent.
CUDNN_PARTS = {
    8: ("ops_infer", "cnn_infer", "adv_infer"),
    9: (
        "graph",
        "ops",
        "cnn",
        "adv",
        "heuristic",
        "engines_precompiled",
        "engines_runtime_compiled",
    ),
}
CUDNN_TRAINING_PARTS = {8: ("ops_train", "cnn_train", "adv_train")}
# These parts name the cuBLASLt they were built against: the only trace of cuDNN's CUDA major.
CUDNN_TELLTALES = ("cudnn_adv", "cudnn_engines_precompiled", "cudnn_ops_infer")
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

# Library versions that do not follow the pattern in late_names(), by CUDA major.
_CUFFT_VERSIONS = {10: "10"}
_NVRTC_VERSIONS = {10: "10.2", 11: "11.2"}

DRIVER_NAMES = {"linux": "libcuda.so.1", "windows": "nvcuda.dll"}
# The first driver branch that runs each CUDA major.
DRIVER_BRANCHES = {10: 410, 11: 450, 12: 525, 13: 580}


class Name(NamedTuple):
    stem: str
    version: str


def split(name: str) -> Name:
    """Take apart "libcublasLt.so.12" or "cublasLt64_12.dll": both give ("cublasLt", "12")."""
    if name.lower().endswith(".dll"):
        stem = name[:-4].rstrip("0123456789_")
        version = name[len(stem) : -4]
        return Name(stem, version[3:] if version.startswith("64_") else version.lstrip("_"))
    stem, suffix, version = name.partition(".so")
    return Name(stem[3:], version[1:]) if suffix and stem.startswith("lib") else Name("", "")


def file_name(system: str, stem: str, version: object) -> str:
    if system != "windows":
        return f"lib{stem}.so.{version}"
    return f"{stem}{'' if stem == 'nvJitLink' else '64'}_{version}.dll"


def family_of(name: str) -> str:
    """The family of a library file, or "" if it is none of our business."""
    stem = split(name).stem.lower()
    return "cudnn" if stem.startswith("cudnn_") else _FAMILY_OF.get(stem, "")


def major_of(name: str) -> int:
    """The major version in a file name, or 0. Windows runs two digits together with the minor."""
    digits = split(name).version.replace("_", ".").partition(".")[0][:2]
    return int(digits) if digits.isdecimal() else 0


def cudnn_names(system: str, major: int) -> tuple[str, ...]:
    """The files a cuDNN cannot work without, the front library last."""
    parts = CUDNN_PARTS.get(min(major, max(CUDNN_PARTS)), ())
    stems = [*(f"cudnn_{part}" for part in parts), "cudnn"]
    return tuple(file_name(system, stem, major) for stem in stems)


def late_names(system: str, cuda: int) -> tuple[str, ...]:
    """Libraries that ORT, cuDNN or cuBLAS may open on demand, and can often do without."""
    nvrtc = _NVRTC_VERSIONS.get(cuda, str(cuda))
    if system == "windows":
        nvrtc = nvrtc.replace(".", "").ljust(3, "0") + "_0"
    names = [
        file_name(system, "nvrtc", nvrtc),
        file_name(system, "cufft", _CUFFT_VERSIONS.get(cuda, cuda - 1)),
    ]
    if cuda >= 12:
        names += [file_name(system, "nvJitLink", nvrtc), file_name(system, "cudart", cuda)]
    return tuple(names)


def is_companion(name: str, member: str) -> bool:
    """Whether a file beside `member` is opened by it at run time, in the releases that have it."""
    (stem, version), wanted = split(name), split(member)
    if wanted.stem == "nvrtc":
        # Named after the exact minor, as "12.4"; longer names are the targets of links.
        exact = version.count(".") == (0 if name.endswith(".dll") else 1)
        return stem == "nvrtc-builtins" and exact and major_of(name) == major_of(member)
    if wanted.stem == "nvinfer":
        # On Linux, TensorRT finds its builder resources through its own RUNPATH.
        resource = stem.startswith("nvinfer_builder_resource") and name.endswith(".dll")
        return version == wanted.version and (resource or stem == "nvinfer_plugin")
    return wanted.stem == "cudnn" and stem.startswith("cudnn_") and version == wanted.version
