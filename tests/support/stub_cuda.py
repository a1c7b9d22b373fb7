"""A released onnxruntime-gpu on libraries that do nothing, so that it works with no GPU.

The provider's option parser, its placement of nodes and its error messages are all real.
"""

import re
from pathlib import Path

from . import machine, native
from .process import Environment
from .stacks import Stack

# Each release and its CUDA. In 1.15 only a profile tells where nodes ran, in 1.20 the constructor
# cannot be told not to retry, and 1.32 opens cuDNN late.
RELEASES = {"1.15.1": 11, "1.20.2": 12, "1.23.2": 12, "1.32.0": 13}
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


def install(home, release, cuda):
    """Make an environment for one release. It is not to be changed, so tests can share it."""
    numpy = "numpy<2" if cuda < 12 else "numpy"
    stack = Stack(home, f"onnxruntime-gpu=={release}", numpy, "onnx").add_driver()
    functions = _functions(stack.site / "onnxruntime/capi/libonnxruntime_providers_cuda.so")
    folder = stack.site / "nvidia/stub/lib"
    native.cudnn(folder, cuda)
    names = {**native.names(cuda), "cudnn": f"libcudnn.so.{native.cudnn_major(cuda)}"}
    for stem in PREFIXES:
        _compile(folder / names[stem], [name for name in functions if _home_of(name) == stem])

    stack.wrapper = ()  # the stubs are found before any system CUDA, so it need not be hidden
    stack.env["PYTHONPATH"] = str(machine.REPO)
    machine.measure_coverage_in(stack.site)
    # The smoke model's true result, which the stubs hand back in place of their zeros.
    stack.run("""
        ortboot.preload()
        import onnxruntime
        from ortboot._ort import smoke
        session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
        session.run(None, smoke._inputs(conv=True))[0].tofile("result")
    """)
    stack.env["STUB_RESULT"] = str(home / "result")
    return stack


def use(stack, home):
    """The same environment, with a working directory of its own."""
    environment = Environment(home, stack.python)
    environment.env = dict(stack.env)
    return environment


def _functions(provider):
    """What the provider links, and what it names to look up later."""
    from elftools.elf.elffile import ELFFile  # which the GPU tests can do without

    with open(provider, "rb") as file:
        elf = ELFFile(file)
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        linked = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
        late = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", elf.get_section_by_name(".rodata").data())
    return sorted(linked | WRITTEN_OUT | {name.decode() for name in late})


def _home_of(function):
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
