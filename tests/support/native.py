"""Small real libraries that stand in for NVIDIA's, compiled once and kept in the cache."""

import atexit
import functools
import os
import shutil
import struct
import tempfile
from pathlib import Path

from ortboot._data import libraries

from . import machine

COMPILERS = {"linux": "gcc", "windows": "x86_64-w64-mingw32-gcc"}
DRIVER_SOURCE = "".join(
    Path(__file__).with_name(name).read_text() for name in ("driver.c", "driver_memory.c")
)
NVML_SOURCE = Path(__file__).with_name("nvml.c").read_text()
CUDNN_RELEASES = {8: (8, 9, 7), 9: (9, 1, 0)}


@functools.lru_cache(maxsize=None)
def scratch():
    """Return a temporary folder that lasts as long as this test process."""
    folder = tempfile.mkdtemp(prefix="ortboot-tests-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def function(name):
    """Return the name of the function that a stand-in library exports."""
    return libraries.parse_name(name).stem.replace("-", "_") + "_works"


@functools.lru_cache(maxsize=None)
def _compiler(system):
    """Return the name and the version of the compiler for a system."""
    return COMPILERS[system], machine.call(COMPILERS[system], "--version")


@functools.lru_cache(maxsize=None)
def _compile(name, needs, source, flags, linked_content=()):
    """Return the path of a compiled library, which callers copy.

    `linked_content` only tells apart two calls whose flags name a file that has changed.
    """
    system = "windows" if name.endswith(".dll") else "linux"
    calls = [function(need) for need in needs if need not in libraries.DRIVER_NAMES.values()]
    declarations = [f"int {call}(void);" for call in calls]
    total = " + ".join([*(f"{call}()" for call in calls), "1"])
    text = "\n".join([source, *declarations, f"int {function(name)}(void) {{ return {total}; }}\n"])

    compiler, version = _compiler(system)
    command = [compiler, "-shared", "-fPIC", "-s", "a.c", "-o", name]
    if system == "linux":
        command += [f"-Wl,-soname,{name}", "-Wl,--no-as-needed"]
    else:
        command.append("-static-libgcc")  # Otherwise a thread-local variable needs mingw's DLL.
    command += [*(_compile(need, (), "", ()) for need in needs), *flags]

    def build(folder):
        (folder / "a.c").write_text(text)
        machine.call(*command, cwd=folder)

    if flags:  # A flag may name a file of one test, so the result is not kept for later runs.
        folder = Path(tempfile.mkdtemp(dir=scratch()))
        build(folder)
        return folder / name
    return machine.cached_folder("compiled", (version, command, text), build) / name


def library(folder, name, needs=(), source="", flags=()):
    """Write a library that links to `needs` and calls into each of them."""
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(path):
        path.unlink()
    linked_content = tuple(Path(flag).read_bytes() for flag in flags if os.path.isfile(flag))
    shutil.copy(_compile(name, tuple(needs), source, tuple(flags), linked_content), path)
    return path


def driver(folder, unsupported=(), system="linux"):
    """Write the stand-in driver. `unsupported` names more functions, which only have to exist."""
    return library(folder, libraries.DRIVER_NAMES[system], source=_with(DRIVER_SOURCE, unsupported))


def nvml(folder, unsupported=()):
    """Write the stand-in for NVML, in the same way as the driver."""
    return library(folder, "libnvidia-ml.so.1", source=_with(NVML_SOURCE, unsupported))


def _with(source, unsupported):
    extra = (f"int {name}() {{ return 801; }}" for name in unsupported if f" {name}(" not in source)
    return "\n".join([source, *extra])


def fatbin(*targets):
    """Return the headers of a fat binary.

    A target is machine code, such as 86, "90a" or "100f", or PTX. "+80" is in version 7.0 of PTX,
    and "+80 8.2" in version 8.2.
    """
    entries = b""
    for target in map(str, targets):
        target, _, version = target.partition(" ")
        major, minor = map(int, (version or "7.0").split("."))
        kind = 1 if target.startswith("+") else 2
        flags = {"a": 1 << 20, "f": 1 << 21}.get(target[-1], 0)
        arch = int(target.strip("+af"))
        header = struct.pack("<H2xIQ8xHHI8xQ16x", kind, 64, 8, minor, major, arch, flags)
        entries += header + b"payload!"
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def gpu_code(*targets, section=".nv_fatbin"):
    """Return C source that puts a fat binary for the targets into a library."""
    data = ",".join(map(str, fatbin(*targets)))
    return f'__attribute__((section("{section}"), used)) const unsigned char code[] = {{{data}}};'


def cudnn_major(cuda):
    return 8 if cuda < 12 else 9


def names(cuda=12, system="linux"):
    """Return each CUDA library's file name, by its stem."""
    if system == "linux":
        versions = {"cudart": {10: "10.2", 11: "11.0"}, "nvrtc": {10: "10.2", 11: "11.2"}}
        builtins = f"{cuda}.4"
    else:
        versions = {"cudart": {11: "110"}, "nvrtc": {11: "112_0", 12: "120_0", 13: "130_0"}}
        builtins = f"{cuda}4"
    every = {stem: versions.get(stem, {}).get(cuda, cuda) for stem in ("cudart", "nvrtc")}
    every.update(cublas=cuda, cublasLt=cuda, curand=10, cufft=max(cuda - 1, 10))
    every["nvrtc-builtins"] = builtins
    return {stem: libraries.file_name(system, stem, version) for stem, version in every.items()}


def cuda(folder_of, major=12, system="linux"):
    """Write every library but cuDNN. `folder_of` maps a wheel's component to a folder."""
    files = names(major, system)
    for stem, name in files.items():
        family = libraries.family_of(name)
        component = {"cudart": "cuda_runtime", "nvrtc": "cuda_nvrtc"}.get(family, family)
        library(folder_of(component), name, [files["cublasLt"]] if stem == "cublas" else [])


def cudnn(folder, cuda=12, release=None, system="linux", only=(), targets=("+50",), opens=None):
    """Write a cuDNN whose parts link and name each other, and show their release, as real ones do.

    `opens` changes which parts the front or another part names, and so which are written.
    """
    release = release or CUDNN_RELEASES[cudnn_major(cuda)]
    major = release[0]
    opens = {**libraries.CUDNN_PARTS[major], **(opens or {})}
    parts = [part for opened in opens.values() for part in opened]
    base, kernels = ("graph", "ops") if major == 9 else ("ops_infer", "ops_infer")
    for part in only or (*parts, ""):
        stem = f"cudnn_{part}".rstrip("_")
        needs = [] if part in (base, "") else [base]
        if part in ("cnn", "adv"):
            needs.append("ops")
        source = gpu_code(*targets) if part == kernels and system == "linux" else ""
        for other in opens.get(stem, ()):
            name = f"libcudnn_{other}.so" if system == "linux" else f"cudnn_{other}64_{major}.dll"
            source += f'const char {other}[] = "{name}";'
        if stem in libraries.CUDNN_PARTS_NAMING_CUBLAS:
            source += f'const char blas[] = "{names(cuda, system)["cublasLt"]}";'
        if stem in libraries.CUDNN_RELEASE_SYMBOLS:
            data = ",".join(map(str, reversed(release)))
            source += f"unsigned char {libraries.CUDNN_RELEASE_SYMBOLS[stem]}[] = {{{data}}};"
        needed = [libraries.file_name(system, f"cudnn_{need}", major) for need in needs]
        library(folder, libraries.file_name(system, stem, major), needed, source)


def toolkit(folder, major=12, system="linux"):
    """Write CUDA and cuDNN into one folder, and return it."""
    cuda(lambda _: folder, major, system)
    cudnn(folder, major, system=system)
    return Path(folder)


def wheels(site, major=12, system="linux"):
    """Write CUDA and cuDNN as NVIDIA's wheels lay them out."""
    lib = "lib" if system == "linux" else "bin"
    shared = "cu13/lib" if system == "linux" else "cu13/bin/x86_64"
    cuda(
        lambda part: Path(site, "nvidia", shared if major >= 13 else f"{part}/{lib}"), major, system
    )
    cudnn(Path(site, "nvidia", "cudnn", lib), major, system=system)
