"""A released onnxruntime-gpu on libraries that do nothing, so that it works with no GPU.

The provider's option parser, its placement of nodes and its error messages are all real.
"""

import functools
import re
import sys
import tempfile
from pathlib import Path

import ortboot

from . import child_coverage, machine, native, stacks
from .process import Environment

# Each release and its CUDA. In 1.15 only a profile tells where nodes ran, in 1.20 the constructor
# cannot be told not to retry, and 1.32 opens cuDNN late.
RELEASES = {"1.15.1": 11, "1.20.2": 12, "1.23.2": 12, "1.32.0": 13}
RELEASES_ON_REQUEST = {"1.27.0": 13}  # Only a test that names one gets it.
SOURCE = Path(__file__).with_name("stub_cuda.c").read_text()
WRITTEN_OUT = set(re.findall(r"^\w[\w *]*?(\w+)\(", SOURCE, re.M))
# How the names of each library's functions start. The longest match counts.
PREFIXES = {
    "cudart": ("cuda", "__cuda"),
    "cublas": ("cublas",),
    "cublasLt": ("cublasLt",),
    "cudnn": ("cudnn",),
    "cufft": ("cufft",),
    "curand": ("curand",),
    "nvrtc": ("nvrtc",),
}


@functools.lru_cache(maxsize=None)
def install(release):
    """Return the environment of a release. All tests share it, so none may change it."""
    cuda = {**RELEASES, **RELEASES_ON_REQUEST}[release]
    sources = [Path(module.__file__).read_text() for module in (native, sys.modules[__name__])]
    sources += [SOURCE, native.DRIVER_SOURCE, child_coverage.RECORDER, child_coverage.HOOK]
    inputs = (release, sources, sorted(stacks.LOOKED_UP))
    home = machine.cached_folder("provider", inputs, lambda home: _build(home, release, cuda))

    # The stubs are found before any system CUDA, so that need not be hidden.
    shared = Environment(Path(tempfile.mkdtemp(dir=native.scratch())), home / "venv/bin/python")
    shared.site = next(home.glob("venv/lib/python*/site-packages"))
    shared.env["PYTHONPATH"] = str(machine.REPO)
    shared.env["LD_LIBRARY_PATH"] = str(home / "driver")
    shared.env["STUB_RESULT"] = str(shared.home / "result")
    shared.run(_save_smoke_result)
    return shared


def use(shared, home):
    """Return the same environment with a working directory of its own."""
    environment = Environment(home, shared.python)
    environment.env = dict(shared.env)
    return environment


def _build(home, release, cuda):
    """Install a release, and compile libraries that have each function which it calls."""
    numpy = "numpy<2" if cuda < 12 else "numpy"
    requirements = (f"onnxruntime-gpu=={release}", numpy, "onnx", "packaging", "tomlkit")
    stack = stacks.Stack(home, *requirements, with_ortboot=False).add_driver()
    child_coverage.install_in(stack.site)
    functions = _functions(stack.site / "onnxruntime/capi/libonnxruntime_providers_cuda.so")
    folder = stack.site / "nvidia/stub/lib"
    native.cudnn(folder, cuda)
    names = {**native.names(cuda), "cudnn": f"libcudnn.so.{native.cudnn_major(cuda)}"}
    for stem in PREFIXES:
        _compile(folder / names[stem], [name for name in functions if _home_of(name) == stem])


def _save_smoke_result():
    """Save the smoke model's true result, which the stubs hand back in place of their zeros."""
    ortboot.preload()
    import onnxruntime

    from ortboot._session import smoke

    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    session.run(None, smoke._inputs(with_conv=True))[0].tofile("result")


def _functions(provider):
    """Return the functions that the provider links, and those that it looks up later."""
    from elftools.elf.elffile import ELFFile  # which the GPU tests can do without

    with open(provider, "rb") as file:
        elf = ELFFile(file)
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        linked = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
        late = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", elf.get_section_by_name(".rodata").data())
    return sorted(linked | WRITTEN_OUT | {name.decode() for name in late})


def _home_of(function):
    """Return the stem of the library that has a function, or None."""
    matches = {
        p: stem for stem, starts in PREFIXES.items() for p in starts if function.startswith(p)
    }
    return matches[max(matches, key=len)] if matches else None


def _compile(path, functions):
    bodies = [f"int {name}() {{ return STATUS; }}" for name in functions if name not in WRITTEN_OUT]
    exported = "".join(f"{name};" for name in [*functions, "stub"])
    # The provider asks for each function at a version named after the library.
    script = path.with_name("versions")
    script.write_text(f"{path.name} {{ global: {exported} local: *; }};")
    link = f"-Wl,-soname,{path.name},--version-script={script}"
    machine.call(
        "gcc", "-shared", "-fPIC", link, "-o", path, "-xc", "-", input="\n".join([SOURCE, *bodies])
    )
