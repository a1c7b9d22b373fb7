"""Tiny wheels under real names, on which the real installers run in a fraction of a second."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import marshal
import sys
import tempfile
import zipfile
from pathlib import Path

import tomlkit
from packaging.requirements import Requirement

import ortboot
from ortboot._data import libraries

from . import child_coverage, machine, native

PROGRAMS = machine.REPO / "tests" / "projects" / "programs"
ORT_SOURCE = PROGRAMS / "ort_stand_in.py"
WHEEL_FILE = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
# The flags at the start of a .pyc file tell Python to use it without reading the source (PEP 552).
PYC_START = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little")
CERTIFICATE_END = b"-----END CERTIFICATE-----\n"

# Each release of ONNX Runtime in the house, with the CUDA major of its GPU build.
ORT_RELEASES = {"1.18.1": 11, "1.20.1": 12, "1.22.0": 12, "1.26.0": 12, "1.32.0": 13}
GPU_ARCHITECTURES = {11: (60, 70, 75, 80), 12: (60, 70, 75, 80), 13: (75, 80, 86, "120a")}
CUDNN_RELEASES = {11: (8, 9, 7), 12: (9, 1, 0), 13: (9, 13, 0)}
# The name, the version and the requirements of each package whose content does not matter.
EMPTY_PACKAGES = (
    ("fastembed", "0.7", ["onnxruntime>=1.17"]),
    ("fastembed-gpu", "0.7", ["onnxruntime-gpu>=1.17"]),
    ("needs-numpy2", "1.0", ["numpy>=2"]),
    ("needs-protobuf3", "1.0", ["protobuf<4"]),
    ("onnx", "1.17.0", []),
    ("paddlepaddle-gpu", "2.6", ["nvidia-cudnn-cu11==8.9.7"]),
    ("protobuf", "3.20.3", []),
    ("protobuf", "6.33.0", []),
)


def write_wheel(folder, name, version, files=(), requires=(), extras=(), scripts=()):
    """Write a wheel for any platform, and return its path.

    `files` maps paths to text or bytes, and `scripts` maps commands to entry points.
    """
    stem = f"{name.replace('-', '_')}-{version}"
    info = f"{stem}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Provides-Extra: {extra}" for extra in extras]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    files = dict(files)
    files[f"{info}/METADATA"] = "\n".join(metadata) + "\n"
    files[f"{info}/WHEEL"] = WHEEL_FILE
    if scripts:
        rows = [f"{command} = {entry_point}\n" for command, entry_point in scripts.items()]
        files[f"{info}/entry_points.txt"] = "".join(["[console_scripts]\n", *rows])

    path = Path(folder, f"{stem}-py3-none-any.whl")
    record = []
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            record.append(f"{member},sha256={digest},{len(data)}\n")
            archive.writestr(member, data)
        archive.writestr(f"{info}/RECORD", "".join([*record, f"{info}/RECORD,,\n"]))
    return path


def third_party_wheels():
    """Return the cached folder that has every wheel but ortboot's own."""
    dependencies = [Requirement(line) for line in _project_table()["dependencies"]]
    applying = [each.name for each in dependencies if not each.marker or each.marker.evaluate()]
    real_packages = {
        name: importlib.metadata.version(name) for name in ("pip", *applying) if name != "numpy"
    }
    sources = [Path(path).read_bytes() for path in (__file__, native.__file__, libraries.__file__)]

    def build(folder):
        for name, version in real_packages.items():
            _write_real_package(folder, name, version)
        for name, version, requires in EMPTY_PACKAGES:
            write_wheel(folder, name, version, {f"{name.replace('-', '_')}.py": ""}, requires)
        for version in ("1.26.4", "2.4.6"):
            _write_numpy(folder, version)
        for version, cuda in ORT_RELEASES.items():
            _write_ort(folder, version, cuda)
        for cuda in CUDNN_RELEASES:
            _write_nvidia_wheels(folder, cuda)
        _write_torch(folder)

    inputs = (sys.version, real_packages, sources, ORT_SOURCE.read_bytes())
    return machine.cached_folder("wheel-house", inputs, build)


def write_ortboot(folder):
    """Write a wheel of the checkout, and return its path.

    Importing this copy also runs programs/prepare_ortboot.py. A .pth file could do that, but it
    would slow down pip as well.
    """
    files = _read_tree(machine.REPO / "ortboot", "ortboot/")
    files["ortboot.pth"] = files["ortboot/_run/ortboot.pth"]
    files["ortboot/__init__.py"] += b"import ortboot._prepare\n"
    files["ortboot/_prepare.py"] = (PROGRAMS / "prepare_ortboot.py").read_bytes()
    files["ortboot/_coverage_recorder.py"] = child_coverage.RECORDER.encode()

    project = _project_table()
    extras = project["optional-dependencies"]
    requires = list(project["dependencies"])
    for extra, lines in extras.items():
        requires += [f"{line}; extra == '{extra}'" for line in lines]
    files = _with_bytecode(files)
    version = ortboot.__version__
    return write_wheel(folder, "ortboot", version, files, requires, extras, project["scripts"])


def _project_table():
    return tomlkit.parse((machine.REPO / "pyproject.toml").read_text()).unwrap()["project"]


def _read_tree(folder, prefix):
    """Return the content of each file below a folder, by its relative path after a prefix."""
    paths = sorted(path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {
        prefix + path.relative_to(folder).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file()
    }


def _with_bytecode(files):
    """Return the files and their bytecode, which each new environment would compile otherwise."""
    compiled = {}
    for path, source in files.items():
        if path.endswith(".py"):
            folder, _, stem = path[: -len(".py")].rpartition("/")
            cached = f"{folder}/__pycache__/{stem}.{sys.implementation.cache_tag}.pyc"
            code = marshal.dumps(compile(source, path, "exec", dont_inherit=True))
            compiled[cached] = PYC_START + importlib.util.source_hash(source) + code
    return {**files, **compiled}


def _write_real_package(folder, name, version):
    """Pack up a pure Python package from the environment that runs the tests."""
    files = _read_tree(machine.installed(name), f"{name}/")
    scripts = {}
    if name == "pip":
        scripts["pip"] = "pip._internal.cli.main:main"
        # Parsing every certificate takes a sixth of pip's time, and the index needs none.
        certificates = "pip/_vendor/certifi/cacert.pem"
        files[certificates] = b"".join(files[certificates].partition(CERTIFICATE_END)[:2])
    write_wheel(folder, name, version, _with_bytecode(files), scripts=scripts)


def _write_numpy(folder, version):
    files = {
        "numpy/__init__.py": f"__version__ = '{version}'\n",
        "numpy/version.py": f"version = '{version}'\n",
    }
    write_wheel(folder, "numpy", version, files)


def _write_ort(folder, version, cuda):
    """Write the CPU wheel and the GPU wheel of a release, which share paths as the real ones do."""

    def library(name, needs=(), source=""):
        with tempfile.TemporaryDirectory() as scratch:
            content = native.library(scratch, name, needs, source).read_bytes()
        return {f"onnxruntime/capi/{name}": content}

    def package(*providers):
        constants = f'__version__ = "{version}"\nPROVIDERS = {list(providers)}\n'
        return {
            "onnxruntime/__init__.py": ORT_SOURCE.read_text() + constants,
            "onnxruntime/capi/__init__.py": "",
            "onnxruntime/capi/_pybind_state.py": "",
            **library("onnxruntime_pybind11_state.so"),
        }

    write_wheel(folder, "onnxruntime", version, package("CPUExecutionProvider"), ["numpy"])

    names = native.names(cuda)
    needs = [names[stem] for stem in ("cublasLt", "cublas", "curand", "cudart")]
    needs.append(f"libcudnn.so.{native.cudnn_major(cuda)}")
    gpu_code = native.gpu_code(*GPU_ARCHITECTURES[cuda])
    build_info = f"package_name = 'onnxruntime-gpu'\n__version__ = '{version}'\n"
    files = {
        **package("CUDAExecutionProvider", "CPUExecutionProvider"),
        **library("libonnxruntime_providers_cuda.so", needs, gpu_code),
        **library("libonnxruntime_providers_shared.so"),
        "onnxruntime/capi/build_and_package_info.py": build_info,
    }
    protobuf = "protobuf>=4.25.8" if cuda == 13 else "protobuf"
    requires, extras = ["numpy", protobuf], ("cuda", "cudnn") if version >= "1.21" else ()
    if extras:  # With the real ones, cuBLAS comes through cuDNN.
        suffix = "" if cuda == 13 else f"-cu{cuda}"
        parts = ("cuda-nvrtc", "cuda-runtime", "cufft", "curand")
        requires += [f"nvidia-{part}{suffix}; extra == 'cuda'" for part in parts]
        requires += [
            f"nvidia-{each}; extra == 'cudnn'" for each in (f"cudnn-cu{cuda}", f"cublas{suffix}")
        ]
    write_wheel(folder, "onnxruntime-gpu", version, files, requires, extras)


def _write_nvidia_wheels(folder, cuda):
    """Write the wheels of one CUDA major. From 13, all but cuDNN share a folder and lose "-cu"."""
    with tempfile.TemporaryDirectory() as scratch:
        components = Path(scratch)
        native.cuda(lambda component: components / component, cuda)
        if cuda >= 12:
            native.library(components / "nvjitlink", f"libnvJitLink.so.{cuda}")
        for component in components.iterdir():
            name = "nvidia-" + component.name.replace("_", "-")
            name, lib = (name, "cu13") if cuda == 13 else (f"{name}-cu{cuda}", component.name)
            major = {"cufft": cuda - 1, "curand": 10}.get(component.name, cuda)
            files = _read_tree(component, f"nvidia/{lib}/lib/")
            write_wheel(folder, name, f"{major}.4.{cuda}", files)

        native.cudnn(components / "cudnn", cuda, CUDNN_RELEASES[cuda])
        files = _read_tree(components / "cudnn", "nvidia/cudnn/lib/")
        write_wheel(folder, f"nvidia-cudnn-cu{cuda}", _cudnn_version(cuda), files)


def _write_torch(folder):
    """Write a torch for CUDA 13, whose pin keeps any other cuDNN out of `nvidia/cudnn`."""
    files = {
        "torch/__init__.py": "",
        "torch/version.py": "__version__ = '2.9.0+cu130'\ncuda = '13.0'\n",
        "torch/lib/.keep": "",
    }
    write_wheel(folder, "torch", "2.9.0", files, [f"nvidia-cudnn-cu13=={_cudnn_version(13)}"])


def _cudnn_version(cuda):
    return ".".join(map(str, CUDNN_RELEASES[cuda]))
