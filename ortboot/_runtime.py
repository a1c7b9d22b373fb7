"""The installed ONNX Runtime, as its files describe it. Nothing here imports it."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from . import _binary, _catalog
from ._binary import Binary, BinaryError, Span
from ._errors import OrtbootError, error
from ._host import Host, assigned, list_folder, numbers, read_text

# Distributions that write to the same `onnxruntime` folder as the GPU wheel, without CUDA.
RIVALS = ("onnxruntime", "onnxruntime_directml", "onnxruntime_openvino", "onnxruntime_qnn")
FIRST_FOR_NUMPY_2 = (1, 19)
PROVIDER_FILES = {
    "linux": "libonnxruntime_providers_{}.so",
    "windows": "onnxruntime_providers_{}.dll",
}


class Runtime(NamedTuple):
    folder: str = ""
    version: str = ""
    machine: str = ""
    cuda: int = 0  # the CUDA major it was built for; 0 if there is no CUDA provider to read
    provider: str = ""  # the file that holds the GPU code
    linked: tuple[str, ...] = ()  # NVIDIA libraries without which the provider cannot load
    tensorrt: tuple[str, ...] = ()  # the same for the TensorRT provider
    at_import: tuple[str, ...] = ()  # those that the extension module itself links
    by_name: tuple[str, ...] = ()  # those that ORT 1.11 to 1.15 open globally on import
    search_path: tuple[str, ...] = ()
    problems: tuple[OrtbootError, ...] = ()

    @property
    def release(self) -> tuple[int, ...]:
        return numbers(self.version)[:2]

    def __str__(self) -> str:
        build = f" (CUDA {self.cuda})" if self.cuda else ""
        return f"ONNX Runtime {self.version}".rstrip() + build


def locate(package: str) -> str:
    """The folder that `import package` would use, or ""."""
    if package in sys.modules:
        return str(next(iter(getattr(sys.modules[package], "__path__", ())), ""))
    # What importlib.util.find_spec does, without the cost of importing importlib.util.
    for finder in list(sys.meta_path):
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec:
            return next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    return ""


def version_of(package: str, file: str = "__init__.py", name: str = "__version__") -> str:
    known = getattr(sys.modules.get(package), "__version__", "")
    folder = "" if known else locate(package)
    return assigned(os.path.join(folder, file), name) if folder else str(known)


def inspect(host: Host, folder: str) -> Runtime:
    if not folder:
        summary = "ONNX Runtime is not installed."
        return _absent(host, error("ort-missing", summary, f"Python: {host.executable}"))
    folder = os.path.abspath(folder)
    capi = os.path.join(folder, "capi")
    files = list_folder(capi)
    version = assigned(os.path.join(folder, "__init__.py"), "__version__")
    # Freezers leave out the sources, but the C API's library carries the version in its name.
    version = version or "".join(name[18:] for name in files if name[:18] == "libonnxruntime.so.")
    runtime = Runtime(folder, version, host.machine)
    extension = _extension(capi, files)
    if not files:
        summary = f"{folder} is imported as onnxruntime, but it is not ONNX Runtime."
        return _absent(host, error("ort-missing", summary, "Rename or remove it."), folder)

    problems = []
    if not extension or not (host.bundle or "_pybind_state" in map(_stem, files)):
        problems.append(_gutted(folder, "Python files and extension module"))
    elif not host.bundle and "__init__" not in map(_stem, list_folder(folder)):
        problems.append(_gutted(folder, "__init__.py"))
    try:
        runtime = _with_providers(runtime, host, extension, files)
    except BinaryError as cause:
        problems.append(error("ort-conflict", "ONNX Runtime is damaged.", str(cause)))
    if not problems:
        found = (
            _build_problem(runtime, host, extension, files),
            _numpy_problem(runtime, extension),
        )
        problems = [problem for problem in found if problem]
    return runtime._replace(problems=tuple(problems))


def search_path(path: str, binary: Binary) -> list[str]:
    """A binary's RPATH and RUNPATH as folders."""
    origin = os.path.dirname(path)
    entries = (entry.replace("${ORIGIN}", "$ORIGIN") for entry in binary.search_path)
    return [entry.replace("$ORIGIN", origin) for entry in entries]


def _stem(name: str) -> str:
    return name.partition(".")[0]


def _extension(capi: str, files: tuple[str, ...]) -> str:
    names = [name for name in files if _stem(name) == "onnxruntime_pybind11_state"]
    names = [name for name in names if name.endswith((".so", ".pyd"))]
    # Where two wheels left one each, Python takes the name that carries its own tag.
    tag = f"-{sys.version_info[0]}{sys.version_info[1]}"
    return os.path.join(capi, max(names, key=lambda name: tag in name)) if names else ""


def _with_providers(
    runtime: Runtime, host: Host, extension: str, files: tuple[str, ...]
) -> Runtime:
    if host.system not in PROVIDER_FILES:
        return runtime
    capi = os.path.join(runtime.folder, "capi")
    folders: list[str] = []

    def libraries_of(path: str) -> tuple[str, ...]:
        if os.path.basename(path) not in files:
            return ()
        try:
            binary = _binary.read(path)
        except BinaryError as cause:
            raise BinaryError(f"{path} {cause}.") from cause
        folders.extend(search_path(path, binary))
        return tuple(filter(_catalog.family_of, binary.needed + binary.delayed))

    provider, tensorrt_provider = (
        os.path.join(capi, PROVIDER_FILES[host.system].format(kind))
        for kind in ("cuda", "tensorrt")
    )
    linked, at_import = libraries_of(provider), libraries_of(extension)
    if not os.path.exists(provider):
        provider = extension if at_import else ""  # 1.6 and 1.7 have CUDA in the extension module
    try:
        tensorrt = libraries_of(tensorrt_provider)
    except BinaryError:
        tensorrt = ()  # only a reason to refuse those who ask for TensorRT

    lines = read_text(os.path.join(capi, "_ld_preload.py")).replace("'", '"').splitlines()
    calls = [line.split('"')[1] for line in lines if 'CDLL("' in line.partition("#")[0]]
    by_name = tuple(dict.fromkeys(filter(_catalog.family_of, calls)))
    every = tuple(dict.fromkeys(linked + at_import + by_name))
    linked = tuple(name for name in every if _catalog.family_of(name) != "tensorrt")

    majors = [_catalog.major_of(n) for n in linked if _catalog.family_of(n) in ("cudart", "cublas")]
    declared = assigned(os.path.join(capi, "build_and_package_info.py"), "cuda_version")
    return runtime._replace(
        cuda=next(iter([*majors, *numbers(declared)]), 0) if provider else 0,
        provider=provider,
        linked=linked,
        tensorrt=tensorrt + tuple(name for name in every if name not in linked),
        at_import=at_import,
        by_name=by_name,
        search_path=tuple(folders),
    )


def _build_problem(
    runtime: Runtime, host: Host, extension: str, files: tuple[str, ...]
) -> OrtbootError | None:
    if not runtime.provider:
        if _installed(os.path.dirname(runtime.folder), "onnxruntime_gpu-"):
            return _gutted(runtime.folder, "CUDA provider")
        evidence = [f"It is in {runtime.folder}."]
        if host.system not in PROVIDER_FILES:
            evidence.append("There is no CUDA for this system; fallback='cpu' runs on the CPU.")
        if locate("onnxruntime_ep_cuda"):
            evidence.append("The separate plugin onnxruntime_ep_cuda is not supported.")
        return error("ort-cpu-only", f"{runtime} was built without CUDA.", *evidence)
    rival = _overwritten_by(runtime, extension)
    if rival:
        return error(
            "ort-conflict",
            f"{rival} {runtime.version}, which has no CUDA, was installed over onnxruntime-gpu.",
            f"Both write to {runtime.folder}.",
            predicted=True,
        )
    shared = PROVIDER_FILES[host.system].format("shared")
    if runtime.provider != extension and shared not in files:
        return _gutted(runtime.folder, shared)
    return None


def _overwritten_by(runtime: Runtime, extension: str) -> str:
    """The distribution without CUDA that owns the extension module, if one does."""
    site = os.path.dirname(runtime.folder)
    for rival in RIVALS:
        # The last wheel installed wrote the version, so its record is found without a listing.
        record = read_text(os.path.join(site, f"{rival}-{runtime.version}.dist-info", "RECORD"))
        ours = [row for row in record.splitlines() if os.path.basename(extension) + "," in row]
        without_cuda = "providers_cuda" not in record and runtime.provider != extension
        if ours and without_cuda and ours[0].endswith(f",{os.path.getsize(extension)}"):
            return rival.replace("_", "-")
    # Without records, the build's own word; an older GPU wheel leaves a stale file behind.
    info = os.path.join(runtime.folder, "capi", "build_and_package_info.py")
    name = assigned(info, "package_name")
    current = assigned(info, "__version__") == runtime.version
    if current and name.replace("-", "_") in RIVALS and not assigned(info, "cuda_version"):
        return name if _installed(site, "onnxruntime_gpu-") else ""
    return ""


def _numpy_problem(runtime: Runtime, extension: str) -> OrtbootError | None:
    if not runtime.release or runtime.release >= FIRST_FOR_NUMPY_2:
        return None
    numpy = version_of("numpy", "version.py", "version")
    if numbers(numpy)[:1] < (2,):
        return None
    if _binary.find(extension, Span(0, os.path.getsize(extension)), b"numpy._core") is not None:
        return None  # rebuilt for NumPy 2, as conda-forge has done
    return error(
        "ort-incompatible",
        f"{runtime} was built for NumPy 1, but NumPy {numpy} is installed.",
        "It would fail to import, or crash in run().",
        families=["numpy"],
        predicted=True,
    )


def _installed(site: str, prefix: str) -> list[str]:
    names = list_folder(site)
    return [name for name in names if name.startswith(prefix) and name.endswith(".dist-info")]


def _absent(host: Host, problem: OrtbootError, folder: str = "") -> Runtime:
    for site in [os.path.dirname(folder)] if folder else host.python_path:
        if _installed(site, "onnxruntime_gpu-") or _installed(site, "onnxruntime-"):
            problem = _gutted(os.path.join(site, "onnxruntime"), "files")
            break
    return Runtime(folder, machine=host.machine, problems=(problem,))


def _gutted(folder: str, what: str) -> OrtbootError:
    return error(
        "ort-conflict",
        f"ONNX Runtime in {folder} has lost its {what}.",
        "onnxruntime and onnxruntime-gpu share that folder, so uninstalling one breaks the other.",
    )
