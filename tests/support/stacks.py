"""Virtual environments of real wheels. uv links them out of its cache, so each costs a second."""

import contextlib
import functools
import re
import subprocess
from pathlib import Path

from ortboot._data import nvidia_packages

from . import machine, native
from .inside import mapped
from .process import Environment, codes

HIDE = Path(__file__).with_name("no-system-cuda")
# The releases that torch 2.6 pins.
TORCH_2_6 = (
    "nvidia-cublas-cu12==12.4.5.8",
    "nvidia-cuda-nvrtc-cu12==12.4.127",
    "nvidia-cuda-runtime-cu12==12.4.127",
    "nvidia-cudnn-cu12==9.1.0.70",
    "nvidia-cufft-cu12==11.2.1.3",
    "nvidia-curand-cu12==10.3.5.147",
    "nvidia-nvjitlink-cu12==12.4.127",
)
# The provider of 1.18 to 1.22 looks these up in the driver while it loads.
LOOKED_UP = {
    *("cuGetErrorString", "cuFuncSetAttribute", "cuLaunchKernel", "cuLaunchCooperativeKernel"),
    *("cuLinkCreate_v2", "cuLinkAddFile_v2", "cuLinkAddData_v2", "cuLinkComplete", "cuLinkDestroy"),
    *("cuModuleLoadData", "cuModuleGetFunction", "cuModuleUnload", "cuFuncSetCacheConfig"),
}


def provider_loads(kind="cuda"):
    """In a child, return whether ONNX Runtime loads a provider. With no GPU, no session follows."""
    import onnxruntime

    name = {"cuda": "CUDA", "tensorrt": "Tensorrt"}[kind] + "ExecutionProvider"
    with contextlib.suppress(Exception):
        onnxruntime.InferenceSession("model.onnx", providers=[name])
    return any(path.endswith(f"providers_{kind}.so") for path in mapped())


def can_hide_system_cuda():
    return subprocess.run([HIDE, "true"], capture_output=True).returncode == 0


@functools.lru_cache(maxsize=None)
def wheel():
    """Build the wheel of ortboot, once for each test process, and return its path."""
    folder = native.scratch() / "dist"
    machine.call(machine.uv(), "build", "--wheel", "-o", folder, machine.REPO)
    return next(folder.glob("*.whl"))


def git_url(home):
    """Commit the working tree to a new repository, as uv cannot fetch from a shallow checkout."""
    repository = home / "repository"
    machine.call("git", "init", repository)
    git = ["git", "--git-dir", repository / ".git", "--work-tree", machine.REPO]
    paths = [".gitignore", "README.md", "pyproject.toml", "ortboot", "examples"]
    machine.call(*git, "add", *paths, cwd=machine.REPO)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    machine.call(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test")
    return f"git+{repository.as_uri()}"


def nvidia_wheels(cuda):
    """Return the requirements for NVIDIA's wheels of a CUDA major."""
    return [str(nvidia_packages.wheel(family, cuda)) for family in nvidia_packages.STACK]


def with_tools(environment, *names):
    """Hide the system's CUDA, and put uv and those other installers on the path."""
    folders = [Path(machine.uv()).parent, *(machine.tool(name).parent for name in names)]
    environment.env["PATH"] = ":".join([*map(str, folders), environment.env["PATH"]])
    environment.wrapper = (HIDE,)
    # Bytecode that is kept outside the environment serves the next test at the same path too.
    environment.env["PYTHONPYCACHEPREFIX"] = str(native.scratch() / "bytecode")
    environment.env["PIP_COMPILE"] = "0"  # pip would compile each module, and few are imported.
    return environment


class Stack(Environment):
    """An environment of real wheels, by default with ortboot's, that sees no system CUDA."""

    def __init__(self, home, *requirements, python="3.11", extra="", pip=False, with_ortboot=True):
        super().__init__(home, Path(home, "venv", "bin", "python"))
        with_tools(self)
        self.site = Path(home, "venv", "lib", f"python{python}", "site-packages")
        seed = ["--seed"] if pip else []
        machine.call(machine.uv(), "venv", *seed, "-p", machine.python(python), Path(home, "venv"))
        self._pip = pip
        if with_ortboot:
            requirements = (f"{wheel()}[{extra}]" if extra else wheel(), *requirements)
        self.install(*requirements)

    @classmethod
    def of(cls, home, release, *more, **options):
        """Return a stack of a release of onnxruntime-gpu with the NVIDIA wheels that suit it."""
        minor = int(release.split(".")[1])
        extra = "cu11" if minor < 19 else "cu12" if minor < 27 else "cu13"
        options.setdefault("python", "3.8" if minor < 16 else "3.11")
        return cls(home, f"onnxruntime-gpu=={release}", *more, extra=extra, **options)

    def install(self, *requirements):
        machine.install("--python", self.python, *requirements)
        # pip would take a minute to unpack the same files, so they are only signed over to it.
        for path in self.site.glob("*.dist-info/INSTALLER") if self._pip else ():
            path.unlink()
            path.write_text("pip\n")

    def uninstall(self, *names):
        machine.call(machine.uv(), "pip", "uninstall", "--python", self.python, *names)

    def provider_loads(self, *steps, kind="cuda"):
        """Call each function in one new process, and return whether the provider then loads."""

        def program():
            for step in steps:
                step()
            return provider_loads(kind)

        return self.run(program)

    def add_driver(self, *libraries):
        """Add the stand-in driver, without which some providers do not load and some crash."""
        own = self.site.glob("onnxruntime/capi/libonnxruntime_providers_cuda.so")
        wanted = {name for path in (*own, *libraries) for name in undefined_in(path, "cu")}
        native.driver(self.home / "driver", sorted(wanted | LOOKED_UP))
        self.env["LD_LIBRARY_PATH"] = str(self.home / "driver")
        return self


def undefined_in(library, prefix):
    """Return the functions of the driver ("cu") or of NVML ("nvml") that a library links."""
    from elftools.elf.elffile import ELFFile

    with open(library, "rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        names = [symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"]
    return [name for name in names if re.match(f"{prefix}[A-Z]", name)]


def paste_fixes(stack, code):
    """Run the indented lines under each "Fix:" of the doctor's screen, as they stand."""
    screen = stack.cli("doctor").stdout
    assert f"\n[{code}]" in screen, screen
    blocks = [block.partition("\n\n")[0] for block in screen.split("\nFix:\n")[1:]]
    commands = [line.strip() for block in blocks for line in block.splitlines()]
    for command in commands:
        done = stack.command("bash", "-c", command)
        assert done.returncode == 0, f"{command}\n{done.stderr}"
    assert codes(stack.doctor()) == ["driver-missing"], commands
    return commands
