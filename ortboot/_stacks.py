"""What can be installed: builds of onnxruntime-gpu, and the packages of NVIDIA's libraries."""

from __future__ import annotations

from typing import NamedTuple

from ._binary import Target

STACK = ("cudart", "cublas", "cufft", "curand", "nvrtc", "cudnn")
# Family: its wheel, less the -cuNN that it has before CUDA 13; and its conda-forge package.
PACKAGES = {
    "cudart": ("nvidia-cuda-runtime", "cuda-cudart"),
    "cublas": ("nvidia-cublas", "libcublas"),
    "cufft": ("nvidia-cufft", "libcufft"),
    "curand": ("nvidia-curand", "libcurand"),
    "nvrtc": ("nvidia-cuda-nvrtc", "cuda-nvrtc"),
    "nvjitlink": ("nvidia-nvjitlink", "libnvjitlink"),
    "cudnn": ("nvidia-cudnn", "cudnn"),
}
# Where that conda package is only a front, those that hold the files.
CONDA_FILES = {
    "cudnn": ("libcudnn",),
    "cudart": ("cuda-cudart_linux-64", "cuda-cudart_linux-aarch64", "cuda-cudart_win-64"),
}
OLDEST_GPU_OF_CUDNN_9_11 = 75


class Build(NamedTuple):
    cuda: int
    versions: str
    pythons: tuple[int, int]  # the first and last 3.x
    linux: str  # GPU code; a + marks PTX
    windows: str

    def runs_on(self, system: str, arch: int) -> bool:
        words = (self.windows if system == "windows" else self.linux).split()
        targets = (Target(int(w.strip("+a")), "a" * w.endswith("a"), w[0] == "+") for w in words)
        return any(target.runs_on(arch) for target in targets)


# Best first. Installers take the newest release of a range, so a row describes that one.
BUILDS = (
    Build(13, ">=1.27", (11, 99), "75 80 86 89 90a 120a", "75 80 86 89 120a +120"),
    Build(13, ">=1.27,<1.29", (11, 14), "75 80 86 89 90a 100a 120a +120", ""),
    Build(12, ">=1.19,<1.27", (8, 14), "60 70 75 80 86 90a", "52 61 75 86 89"),
    Build(12, ">=1.21,<1.23", (10, 13), "60 70 75 80 86 +90", ""),
    Build(12, ">=1.19,<1.21", (8, 13), "+52", "+52"),
    Build(11, ">=1.11,<1.19", (8, 12), "+52", "+52"),
)


def builds(system: str, python: int, driver: int, arch: int) -> list[Build]:
    """The builds that would work, best first. A driver or GPU that is unknown is 0."""
    return [
        build
        for build in BUILDS
        if build.pythons[0] <= python <= build.pythons[1]
        and build.cuda <= (driver or build.cuda)
        and (not arch or build.runs_on(system, arch))
    ]


def wheel(family: str, cuda: int, major: int, arch: int) -> tuple[str, str]:
    """The name and version specifier of a family's wheel. `major` is the library's, or 0."""
    if family == "tensorrt":
        return f"tensorrt-cu{cuda}-libs", f"=={major}.*"
    name = PACKAGES[family][0]
    if family == "cudnn":
        major = major or (8 if cuda < 12 else 9)
        capped = major == 9 and 0 < arch < OLDEST_GPU_OF_CUDNN_9_11
        return f"{name}-cu{cuda}", ">=9,<9.11" if capped else f"=={major}.*"
    if cuda < 13:
        return f"{name}-cu{cuda}", ""
    return name, f"=={({'cufft': cuda - 1, 'curand': 10}).get(family, cuda)}.*"


def shares_files(one: str, other: str) -> bool:
    """Whether two wheels, for different CUDA majors, install libraries at the same paths."""
    (base, _, cuda), (other_base, _, other_cuda) = one.rpartition("-cu"), other.rpartition("-cu")
    majors_differ = cuda != other_cuda and cuda[:2].isdecimal() and other_cuda[:2].isdecimal()
    return (
        majors_differ
        and base == other_base
        and base in ("nvidia-cudnn", "nvidia-curand", "tensorrt")
    )
