"""A made-up Linux machine: a virtual environment, a system tree and stand-in libraries."""

import functools
import os
import py_compile
import shutil
import sys
import venv
from pathlib import Path

import pytest

from . import child_coverage, machine, native
from .machine import installed
from .process import Environment

BORROWED = ("numpy", "packaging", "tomlkit", "importlib_metadata", "zipp")

PRETEND_GPU = Path(__file__).with_name("pretend_gpu.py")
PRETEND_PIP = Path(__file__).with_name("pretend_pip.py")


@functools.lru_cache(maxsize=None)
def _ort_template(for_gpu):
    """Return a folder of links to ONNX Runtime's CPU wheel, with bytecode, for worlds to copy."""
    real = installed("onnxruntime")
    template = native.scratch() / ("gpu-ort" if for_gpu else "cpu-ort")
    capi = template / "capi"
    capi.mkdir(parents=True)
    for path in (*real.glob("*.py"), *real.glob("capi/*.*")):
        (template / path.relative_to(real)).symlink_to(path)
    if for_gpu:
        info = "package_name = 'onnxruntime-gpu'\n__version__ = ''\n"
        files = {"_pybind_state.py": PRETEND_GPU.read_text(), "build_and_package_info.py": info}
        for name, text in files.items():
            (capi / name).unlink(missing_ok=True)
            (capi / name).write_text(text)
    # Bytecode that is checked by its hash stays right when a test rewrites a file at once.
    for path in [*template.rglob("*.py")]:
        py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
    return template


class World(Environment):
    """A machine for one test. ortboot reads /proc, /sys and /etc from under its `root`."""

    def __init__(self, home):
        super().__init__(home, Path(home, "venv", "bin", "python"))
        self.prefix, self.root = self.home / "venv", self.home / "root"
        self.site = self.prefix / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
        self.capi = self.site / "onnxruntime" / "capi"
        venv.create(self.prefix, symlinks=True)
        for folder in filter(None, map(installed, BORROWED)):
            (self.site / folder.name).symlink_to(folder)
        (self.site / "ortboot").symlink_to(machine.REPO / "ortboot")
        self.record("pip", "25.0")
        child_coverage.install_in(self.site)
        hook = f"import ortboot._system.host as host; host.ROOT = {str(self.root)!a}\n"
        (self.site / "root.pth").write_text(hook)
        self.env["FAKE_LOG"] = str(self.home / "driver.log")

    def without_ortboot(self):
        """Remove ortboot and its measurement, to make way for a copy that comes from elsewhere."""
        for name in ("ortboot", "root.pth", "coverage.pth"):
            (self.site / name).unlink(missing_ok=True)
        return self

    def borrow_all(self):
        """Put the packages of the tests' own environment behind this one's."""
        self.write(self.site / "tests.pth", str(installed("pytest").parent))

    def write(self, path, text=""):
        """Write a file; a path that is a string starts at the made-up system's root."""
        path = self.root / path.lstrip("/") if isinstance(path, str) else path
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            path.unlink()
        path.write_text(text)
        return path

    def run_ldconfig(self, *folders, form="new"):
        """Have the real ldconfig write the made-up system's cache."""
        self.write("/etc/ld.so.conf", "\n".join(folders))
        ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
        machine.call(ldconfig, "-X", "-r", self.root, "-c", form)

    def without_roots_rights(self):
        """Run later commands without root's right to read anything."""
        if os.geteuid() == 0:
            self.wrapper = ("setpriv", "--bounding-set=-dac_override,-dac_read_search")
        return self

    def with_mount(self, folder, options):
        """Let later commands see a folder mounted with other options, such as noexec."""
        script = f'mount --bind "$0" "$0" && mount -o remount,bind,{options} "$0" && exec "$@"'
        self.wrapper = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, folder)
        if self.command("true").returncode != 0:
            pytest.skip("needs unshare and a mount namespace")
        return self

    def wheel_file(self, name):
        """Return the path of a library in NVIDIA's wheels."""
        return next(self.site.glob(f"nvidia/*/lib/{name}"))

    def record(self, name, version, requires=(), installer="pip"):
        """Write the metadata of an installed distribution, and return its folder."""
        folder = self.site / f"{name.replace('-', '_')}-{version}.dist-info"
        rows = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
        self.write(folder / "METADATA", "\n".join(["Metadata-Version: 2.1", *rows, ""]))
        self.write(folder / "INSTALLER", installer)
        return folder

    def _copy_ort(self, for_gpu):
        template = _ort_template(for_gpu)
        # Copying onto an earlier copy's links would write into the real package.
        for link in filter(Path.is_symlink, [*self.capi.parent.rglob("*")]):
            link.unlink()
        shutil.copytree(template, self.capi.parent, symlinks=True, dirs_exist_ok=True)

    def add_cpu_ort(self):
        """Install ONNX Runtime's CPU wheel."""
        self._copy_ort(for_gpu=False)
        return self

    def add_ort(self, cuda=12, version=None, cudnn=True, targets=(75, 80), flags=()):
        """Install the CPU wheel, dressed up as the GPU wheel for a CUDA major.

        With `cudnn=False` the provider does not link cuDNN, but opens it late. A `version` changes
        only the release that the wheel claims to be.
        """
        self._copy_ort(for_gpu=True)
        if version:
            init = self.capi.parent / "__init__.py"
            rows = init.read_text().splitlines()
            rows = [f'__version__ = "{version}"' if r[:11] == "__version__" else r for r in rows]
            self.write(init, "\n".join(rows))
        files = native.names(cuda)
        needs = [files[stem] for stem in ("cublasLt", "cublas", "curand", "cudart")]
        if cudnn:
            needs.append(f"libcudnn.so.{native.cudnn_major(cuda)}")
        name = "libonnxruntime_providers_cuda.so"
        native.library(self.capi, name, needs, native.gpu_code(*targets), flags)
        return self

    def add_tensorrt_provider(self, major=10):
        needs = [f"libnvinfer.so.{major}", f"libnvonnxparser.so.{major}"]
        native.library(self.capi, "libonnxruntime_providers_tensorrt.so", needs)

    def add_tensorrt(self, folder=None, major=10):
        """Write TensorRT's libraries, by default where its wheel has them."""
        folder, core = folder or self.site / "tensorrt_libs", f"libnvinfer.so.{major}"
        native.library(folder, core)
        for stem in ("nvinfer_plugin", "nvonnxparser"):
            native.library(folder, f"lib{stem}.so.{major}", [core])

    def add_wheels(self, cuda=12):
        native.wheels(self.site, cuda)
        return self

    def add_torch(self, cuda="12.4"):
        """Install an empty torch, and return its folder for libraries."""
        self.write(self.site / "torch" / "__init__.py")
        self.write(self.site / "torch" / "version.py", f"cuda: Optional[str] = {cuda!r}\n")
        (self.site / "torch" / "lib").mkdir()
        return self.site / "torch" / "lib"

    def add_pip(self):
        """Install a pip that needs no index, so that `ortboot fix` can make a plan."""
        self.write(self.site / "pip" / "__main__.py", PRETEND_PIP.read_text())
        return self

    def add_driver(self):
        """Install the stand-in driver, which the FAKE_* variables of driver.c steer."""
        self.env["LD_LIBRARY_PATH"] = str(native.driver(self.home / "driver").parent)
        return self

    def driver_calls(self):
        """Return (process id, call, argument) for each call that a stand-in has logged."""
        log = self.home / "driver.log"
        rows = [row.split() for row in log.read_text().splitlines()] if log.exists() else []
        return [(int(pid), call, int(argument)) for pid, call, argument in rows]

    def contexts(self):
        """Return the device of each context that was made."""
        return [device for _, call, device in self.driver_calls() if call == "context"]
