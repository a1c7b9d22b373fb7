"""What can be installed: builds of onnxruntime-gpu, and the packages of NVIDIA's libraries."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from ortboot._binary.fatbin import GpuCode
from ortboot._facts import libraries

LINUX, LINUX_ARM, WINDOWS = ("linux", "x86_64"), ("linux", "aarch64"), ("windows", "x86_64")


class Build(NamedTuple):
    cuda: int
    versions: str
    oldest_python: tuple[int, int]
    newest_python: tuple[int, int] | None  # None while new ones are still being added
    code: Mapping[tuple[str, str], str]  # by system and processor; a + marks PTX
    minor: int = 0  # of the CUDA that compiled that PTX, which the driver must not be behind

    def gpu_code(self, system: str, processor: str) -> list[GpuCode]:
        """Empty where there is no wheel."""
        words = self.code.get((system, processor), "").split()
        return [_parse(word, (self.cuda, self.minor)) for word in words]


BEFORE_HOPPER = "52 60 61 70 75 80 +52"
# Best first. Installers take the newest release of a range, so a row describes that one.
BUILDS = (
    Build(
        13,
        ">=1.27",
        (3, 11),
        None,
        {
            LINUX: "75 80 86 89 90a 120a",
            LINUX_ARM: "87 89 90a 100f 110a 120f",
            WINDOWS: "75 80 86 89 120a +120",
        },
    ),
    Build(13, ">=1.27,<1.29", (3, 11), (3, 14), {LINUX: "75 80 86 89 90a 100a 120a +120"}),
    Build(
        12,
        ">=1.19,<1.27",
        (3, 10),
        (3, 14),
        {LINUX: "60 70 75 80 86 90a", WINDOWS: "52 61 75 86 89"},
    ),
    Build(12, ">=1.21,<1.23", (3, 10), (3, 13), {LINUX: "60 70 75 80 86 90 +90"}, minor=2),
    Build(12, ">=1.19,<1.21", (3, 8), (3, 13), dict.fromkeys([LINUX, WINDOWS], BEFORE_HOPPER), 2),
    Build(11, ">=1.11,<1.19", (3, 8), (3, 12), dict.fromkeys([LINUX, WINDOWS], BEFORE_HOPPER), 8),
)
LAST_CUDA_WITH_NUMPY_1 = 11  # PyPI's builds for it all came before NumPy 2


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
FIRST_CUDA_WITH_CUDNN_9 = 12
FIRST_CUDA_SPLIT_ON_CONDA = 12  # before it, there is the one package cudatoolkit
FIRST_CUDA_WITHOUT_SUFFIX = 13
FIRST_TENSORRT_ON_PYPI = 10
CURAND_MAJOR = 10  # in every CUDA
OLDEST_GPU_OF_CUDNN_9_11 = 75
CUDNN_THAT_TAKES_A_STRANGERS_PART = "9.20."  # see libraries.CUDNN_FIRST_SHIPPED


class Wheel(NamedTuple):
    name: str
    versions: str


def wheel(family: str, cuda: int, major: int, arch: int | None) -> Wheel | None:
    """A family's wheel, if PyPI has one. `major` is the library's own, or 0 for the usual one."""
    if cuda < FIRST_CUDA_ON_PYPI:
        return None
    if family == "tensorrt" and major >= FIRST_TENSORRT_ON_PYPI:
        return Wheel(f"tensorrt-cu{cuda}-libs", f"=={major}.*")
    if family not in PACKAGES:
        return None
    name = PACKAGES[family].wheel
    if family == "cudnn":
        return Wheel(f"{name}-cu{cuda}", cudnn_versions(cuda, major, arch))
    if cuda < FIRST_CUDA_WITHOUT_SUFFIX:
        return Wheel(f"{name}-cu{cuda}", "")
    own_numbering = {"cufft": libraries.cufft_version(cuda), "curand": CURAND_MAJOR}
    return Wheel(name, f"=={own_numbering.get(family, cuda)}.*")


def cudnn_versions(cuda: int, major: int, arch: int | None) -> str:
    if not major:
        major = 9 if cuda >= FIRST_CUDA_WITH_CUDNN_9 else 8
    if major == 9 and arch and arch < OLDEST_GPU_OF_CUDNN_9_11:
        return ">=9,<9.11"
    return f"=={major}.*"


def share_paths(one: str, other: str) -> bool:
    """Whether two wheels are the same library for different CUDA majors, at the same paths."""
    base, cuda = _split_suffix(one)
    other_base, other_cuda = _split_suffix(other)
    if not (cuda.isdecimal() and other_cuda.isdecimal()):
        return False
    return base == other_base and base in SHARE_PATHS and one != other


def _split_suffix(name: str) -> tuple[str, str]:
    """Both "tensorrt-cu12" and "tensorrt-cu12-libs" give ("tensorrt", "12")."""
    base, _, rest = name.rpartition("-cu")
    return base, rest.partition("-")[0]


def _parse(word: str, cuda: tuple[int, int]) -> GpuCode:
    arch = word.strip("+af")
    code = GpuCode(int(arch), variant=word.partition(arch)[2])
    return code._replace(ptx=True, cuda=cuda) if word.startswith("+") else code
