"""What can be wrong with the installed ONNX Runtime itself."""

from __future__ import annotations

import os
from typing import Iterator, Sequence

from ortboot import _binary
from ortboot._data.releases import (
    CPU_WHEEL,
    FIRST_FOR_THE_CUDA_PLUGIN,
    GPU_WHEEL,
    PROVIDER_FILES,
    WHEELS_WITHOUT_CUDA,
)
from ortboot._errors import ORT_CODES, Problem, Run, restart_needed
from ortboot._libraries.candidates import loaded_copy
from ortboot._system import limits
from ortboot._system.host import Host, list_folder, read_text, version_numbers
from ortboot._system.modules import assigned_string
from ortboot._system.ort_install import BUILD_INFO, OrtInstall, module_name


def problems(ort: OrtInstall, host: Host) -> Iterator[Problem]:
    if ort.unreadable_file:
        yield limits.permission_denied(ort.unreadable_file)
        return
    if not ort.files:
        closed = limits.closed_folder(ort.capi) if ort.folder else ""
        yield limits.permission_denied(closed) if closed else _absent(ort, host)
        return
    damage = list(_damage(ort, host))
    if damage:  # the files that are left would only mislead
        yield from damage
        return
    yield from _wrong_build(ort, host)
    yield from _wrong_numpy(ort)


def notes(ort: OrtInstall, problems: Sequence[Problem]) -> Iterator[str]:
    if not ort.provider or any(problem.code in ORT_CODES for problem in problems):
        return
    if ort.uses_plugin:
        yield f"CUDA comes from the plugin {ort.provider}."
        return
    site = os.path.dirname(ort.folder)
    prefixes = tuple(map(_record_prefix, WHEELS_WITHOUT_CUDA))
    for name in list_folder(site):
        record = read_text(os.path.join(site, name, "RECORD")) if name.startswith(prefixes) else ""
        if "pybind11_state" in record and "providers_cuda" not in record:
            wheel = name.partition("-")[0].replace("_", "-")
            yield (
                f"{wheel} is installed beneath {GPU_WHEEL}, and the next install may put it on "
                "top. `ortboot fix` takes it out."
            )


def _absent(ort: OrtInstall, host: Host) -> Problem:
    sites = [os.path.dirname(ort.folder)] if ort.folder else host.python_path
    for site in sites:
        if _is_recorded(site, GPU_WHEEL) or _is_recorded(site, CPU_WHEEL):
            return _gutted(os.path.join(site, "onnxruntime"), "files")
    if ort.folder:
        summary = f"{ort.folder} is imported as onnxruntime, but it is not ONNX Runtime."
        return Problem("ort-missing", summary, ("Rename or remove it.",))
    return Problem("ort-missing", "ONNX Runtime is not installed.", (f"Python: {host.executable}",))


def _damage(ort: OrtInstall, host: Host) -> Iterator[Problem]:
    def lacks(module: str, files: tuple[str, ...]) -> bool:
        if host.bundle:  # a frozen app keeps its Python files in an archive
            return False
        return all(module_name(file) != module for file in files)

    if not ort.extension or lacks("_pybind_state", ort.files):
        yield _gutted(ort.folder, "Python files and extension module")
    elif lacks("__init__", list_folder(ort.folder)):
        yield _gutted(ort.folder, "__init__.py")
    if ort.damage:
        yield Problem("ort-conflict", "ONNX Runtime is damaged.", (ort.damage,))


def _wrong_build(ort: OrtInstall, host: Host) -> Iterator[Problem]:
    if not ort.provider:
        yield _without_cuda(ort, host)
        return
    rival = "" if ort.uses_plugin else _overwritten_by(ort)
    shared = PROVIDER_FILES[host.system].format("shared")
    if rival:
        summary = f"{rival} {ort.version}, which has no CUDA, was installed over {GPU_WHEEL}."
        yield Problem("ort-conflict", summary, (f"Both write to {ort.folder}.",), predicted=True)
    elif ort.provider != ort.extension and shared not in ort.files:
        yield _gutted(ort.folder, shared)


def _without_cuda(ort: OrtInstall, host: Host) -> Problem:
    if _is_recorded(os.path.dirname(ort.folder), GPU_WHEEL):
        return _gutted(ort.folder, "CUDA provider")
    evidence = [f"It is in {ort.folder}."]
    if host.system not in PROVIDER_FILES:
        evidence.append("There is no CUDA for this system; fallback='cpu' runs on the CPU.")
    if os.path.lexists(ort.cuda_plugin):
        release = ".".join(map(str, FIRST_FOR_THE_CUDA_PLUGIN))
        evidence.append(f"The CUDA plugin is installed, but needs ONNX Runtime {release} or later.")
    elif ort.cuda_plugin:
        evidence.append(f"The CUDA plugin is installed, but has lost {ort.cuda_plugin}.")
    if ort.rtx_cudart:
        evidence.append("To use the TensorRT RTX plugin, add it to sess_options.")
    return Problem("ort-cpu-only", f"{ort} was built without CUDA.", tuple(evidence))


def _overwritten_by(ort: OrtInstall) -> str:
    """The distribution without CUDA that owns the extension module, or ""."""
    for wheel in WHEELS_WITHOUT_CUDA:
        if _wrote_the_extension(wheel, ort):
            return wheel
    # Without records, the build's own word; an older GPU wheel leaves a stale file behind.
    info = os.path.join(ort.capi, BUILD_INFO)
    wheel = assigned_string(info, "package_name")
    if wheel.replace("_", "-") not in WHEELS_WITHOUT_CUDA or assigned_string(info, "cuda_version"):
        return ""
    is_current = assigned_string(info, "__version__") == ort.version
    return wheel if is_current and _is_recorded(os.path.dirname(ort.folder), GPU_WHEEL) else ""


def _wrote_the_extension(wheel: str, ort: OrtInstall) -> bool:
    # The last wheel installed wrote the version, so its record is found without a listing.
    dist_info = f"{_record_prefix(wheel)}{ort.version}.dist-info"
    record = read_text(os.path.join(os.path.dirname(ort.folder), dist_info, "RECORD"))
    if "providers_cuda" in record or ort.provider == ort.extension:
        return False  # it has CUDA after all, as conda-forge's build of this name does
    # https://packaging.python.org/en/latest/specifications/recording-installed-packages/
    for row in record.splitlines():  # path,hash,size
        if os.path.basename(ort.extension) + "," in row:
            return row.endswith(f",{os.path.getsize(ort.extension)}")
    return False


def _wrong_numpy(ort: OrtInstall) -> Iterator[Problem]:
    if not ort.predates_numpy_2 or version_numbers(ort.numpy) < (2,):
        return
    whole_file = _binary.Span(0, os.path.getsize(ort.extension))
    if _binary.find(ort.extension, whole_file, b"numpy._core") is not None:
        return  # rebuilt for NumPy 2, as conda-forge has done
    if ort.numpy_on_disk and version_numbers(ort.numpy_on_disk) < (2,):
        change = f"NumPy {ort.numpy} is imported, but {ort.numpy_on_disk} is installed now."
        yield restart_needed(change)._replace(culprits=("numpy",))
        return
    yield Problem(
        "ort-incompatible",
        f"{ort} was built for NumPy 1, but NumPy {ort.numpy} is installed.",
        ("It would fail to import, or crash in run().",),
        culprits=("numpy",),
        predicted=True,
    )


def _is_recorded(site: str, wheel: str) -> bool:
    prefix = _record_prefix(wheel)
    return any(n.startswith(prefix) and n.endswith(".dist-info") for n in list_folder(site))


def _record_prefix(wheel: str) -> str:
    return wheel.replace("-", "_") + "-"


def _gutted(folder: str, what: str) -> Problem:
    why = "onnxruntime and onnxruntime-gpu share that folder, so uninstalling one breaks the other."
    return Problem("ort-conflict", f"ONNX Runtime in {folder} has lost its {what}.", (why,))


# Code linked by this toolset or a later one crashes in std::mutex on any earlier runtime.
BREAKING_TOOLSET = (14, 40)
INSTALL_MSVC_RUNTIME = Run(("winget", "install", "--exact", "--id", "Microsoft.VCRedist.2015+.x64"))


def msvc_problems(ort: OrtInstall, host: Host) -> Iterator[Problem]:
    """At most one, as a single installer brings all of the runtime's DLLs."""
    provider = _binary.read(ort.provider)
    needed = [name.lower() for name in provider.needed]
    for name in needed:
        if name.startswith(("msvcp140", "vcruntime140")) and not _find(name, ort, host):
            yield _problem(f"{ort} needs {name}, of the Visual C++ runtime; it was not found.")
            return
    if "msvcp140.dll" in needed and provider.linker >= BREAKING_TOOLSET:
        yield from _too_old(_find("msvcp140.dll", ort, host), ort, host)


def _too_old(path: str, ort: OrtInstall, host: Host) -> Iterator[Problem]:
    from ortboot._binary import pe

    try:
        version = pe.file_version(path)
    except _binary.BinaryError as cause:
        yield _problem(f"{path} {cause}.")
        return
    if not version or version >= BREAKING_TOOLSET:
        return
    problem = _problem(
        f"{ort} needs the Visual C++ runtime {_dotted(BREAKING_TOOLSET)} or later, "
        f"but {path} is {_dotted(version[:3])}."
    )
    if path in host.loaded:
        hint = "If a package such as PyQt5 loaded it, import onnxruntime before that package."
        problem = problem.with_evidence(hint)
    yield problem


def _find(name: str, ort: OrtInstall, host: Host) -> str:
    folders = [
        os.path.dirname(ort.provider),
        os.path.dirname(host.executable),
        *host.prefixes,
        *(os.path.join(prefix, "Library", "bin") for prefix in host.prefixes),
        host.bundle,
        host.system32,
    ]
    paths = (os.path.join(folder, name) for folder in folders if folder)
    return loaded_copy(name, host) or next(filter(os.path.exists, paths), "")


def _problem(summary: str) -> Problem:
    return Problem("ort-incompatible", summary, steps=(INSTALL_MSVC_RUNTIME,), predicted=True)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
