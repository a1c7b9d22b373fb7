"""The packages of NVIDIA's libraries, on PyPI and on conda-forge."""

from __future__ import annotations

from typing import NamedTuple

from ortboot._data import libraries


class Packages(NamedTuple):
    wheel: str  # less the -cuNN that it has before CUDA 13
    conda: str
    conda_files: tuple[str, ...] = ()  # where `conda` is only a front, those that hold the files


PACKAGES = {
    "cudart": Packages(
        "nvidia-cuda-runtime",
        "cuda-cudart",
        ("cuda-cudart_linux-64", "cuda-cudart_linux-aarch64", "cuda-cudart_win-64"),
    ),
    "cublas": Packages("nvidia-cublas", "libcublas"),
    "cufft": Packages("nvidia-cufft", "libcufft"),
    "curand": Packages("nvidia-curand", "libcurand"),
    "nvrtc": Packages("nvidia-cuda-nvrtc", "cuda-nvrtc"),
    "nvjitlink": Packages("nvidia-nvjitlink", "libnvjitlink"),
    "cudnn": Packages("nvidia-cudnn", "cudnn", ("libcudnn",)),
}
STACK = ("cudart", "cublas", "cufft", "curand", "nvrtc", "cudnn")  # what a fresh install needs
# Their wheels for different CUDA majors install libraries at the same paths.
SHARE_PATHS = ("nvidia-cudnn", "nvidia-curand", "tensorrt")

FIRST_CUDA_ON_PYPI = 11
FIRST_CUDA_SPLIT_ON_CONDA = 12  # before it, there is the one package cudatoolkit
USUAL_CUDA_ON_CONDA = 12  # its ONNX Runtime is as new as that for 13, and runs on more machines
FIRST_CUDA_WITHOUT_SUFFIX = 13
FIRST_TENSORRT_ON_PYPI = 10
CUDNN_WITH_UNSHIPPED_PART = "9.20."  # see libraries.CUDNN_FIRST_SHIPPED


class Wheel(NamedTuple):
    name: str
    versions: str = ""

    def __str__(self) -> str:
        return self.name + self.versions


class Name(NamedTuple):
    """A wheel's name in parts: "tensorrt-cu12-libs" is ("tensorrt", 12, "-libs")."""

    base: str
    cuda: int = 0  # 0 where the name does not say
    part: str = ""

    def __str__(self) -> str:
        return f"{self.base}-cu{self.cuda}{self.part}" if self.cuda else self.base


def wheel(family: str, cuda: int, major: int = 0) -> Wheel | None:
    """A family's wheel, if PyPI has one. `major` is the library's own, or 0 for the usual one."""
    if cuda < FIRST_CUDA_ON_PYPI:
        return None
    if family == "tensorrt":
        major = major or FIRST_TENSORRT_ON_PYPI
        is_on_pypi = major >= FIRST_TENSORRT_ON_PYPI
        return Wheel(f"tensorrt-cu{cuda}-libs", f"=={major}.*") if is_on_pypi else None
    if family not in PACKAGES:
        return None
    name = PACKAGES[family].wheel
    if family == "cudnn":
        return Wheel(f"{name}-cu{cuda}", f"=={major or libraries.usual_cudnn(cuda)}.*")
    if cuda < FIRST_CUDA_WITHOUT_SUFFIX:
        name += f"-cu{cuda}"
    own_numbering = {"cufft": libraries.cufft_version(cuda), "curand": libraries.CURAND_MAJOR}
    return Wheel(name, f"=={own_numbering.get(family, cuda)}.*")


def stack_names(cuda: int) -> list[str]:
    wheels = (wheel(family, cuda) for family in STACK)
    return [each.name for each in wheels if each]


def parse_name(name: str) -> Name:
    base, _, rest = name.rpartition("-cu")
    cuda, dash, part = rest.partition("-")
    return Name(base, int(cuda), dash + part) if base and cuda.isdecimal() else Name(name)


def share_paths(one: str, other: str) -> bool:
    """Whether two wheels are the same library for different CUDA majors, at the same paths."""
    first, second = parse_name(one), parse_name(other)
    if not (first.cuda and second.cuda):
        return False
    return first.base == second.base and first.base in SHARE_PATHS and first.cuda != second.cuda
