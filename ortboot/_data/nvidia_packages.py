"""The packages of NVIDIA's libraries, on PyPI and on conda-forge."""

from __future__ import annotations

from typing import NamedTuple

from ortboot._data import libraries


class Packages(NamedTuple):
    """The names of the packages that hold one library family.

    Attributes:
        wheel: The name on PyPI, without any suffix such as -cu12.
        conda: The name on conda-forge.
        conda_files: The packages that hold the files, if `conda` only depends on them.
    """

    wheel: str
    conda: str
    conda_files: tuple[str, ...] = ()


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
# A fresh installation needs these families.
STACK = ("cudart", "cublas", "cufft", "curand", "nvrtc", "cudnn")
# The wheels of these for different CUDA majors install their libraries at the same paths.
SHARE_PATHS = ("nvidia-cudnn", "nvidia-curand", "tensorrt")

FIRST_CUDA_ON_PYPI = 11
# Before this major, conda-forge has all the libraries in the one package cudatoolkit.
FIRST_CUDA_SPLIT_ON_CONDA = 12
# conda-forge's ONNX Runtime for CUDA 12 is as new as that for 13, and runs on more machines.
USUAL_CUDA_ON_CONDA = 12
# Before this major, the name of a wheel ends in a suffix such as -cu12.
FIRST_CUDA_WITHOUT_SUFFIX = 13
FIRST_TENSORRT_ON_PYPI = 10
# This release may load a part from another installation. See libraries.CUDNN_FIRST_SHIPPED.
CUDNN_WITH_UNSHIPPED_PART = "9.20."


class Wheel(NamedTuple):
    """A wheel to install, with a version specifier such as "==9.*"."""

    name: str
    versions: str = ""

    def __str__(self) -> str:
        return self.name + self.versions


class WheelName(NamedTuple):
    """The parts of a wheel's name. "tensorrt-cu12-libs" has "tensorrt", 12 and "-libs"."""

    base: str
    cuda: int = 0  # This is 0 if the name does not say.
    part: str = ""

    def __str__(self) -> str:
        return f"{self.base}-cu{self.cuda}{self.part}" if self.cuda else self.base


def wheel(family: str, cuda: int, major: int = 0) -> Wheel | None:
    """Return the wheel of a family for a CUDA major, or None if PyPI has none.

    `major` is the major version of cuDNN or TensorRT, or 0 for the usual one.
    """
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
    """Return the names of the wheels that a fresh installation needs for a CUDA major."""
    wheels = (wheel(family, cuda) for family in STACK)
    return [each.name for each in wheels if each]


def parse_name(name: str) -> WheelName:
    """Split a wheel's name around its CUDA suffix, if it has one."""
    base, _, rest = name.rpartition("-cu")
    cuda, dash, part = rest.partition("-")
    return WheelName(base, int(cuda), dash + part) if base and cuda.isdecimal() else WheelName(name)


def share_paths(one: str, other: str) -> bool:
    """Return whether two wheels are for different CUDA majors, but overwrite each other's files."""
    first, second = parse_name(one), parse_name(other)
    if not (first.cuda and second.cuda):
        return False
    return first.base == second.base and first.base in SHARE_PATHS and first.cuda != second.cuda
