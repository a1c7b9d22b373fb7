"""Finding what is wrong with the installed ONNX Runtime itself, by reading its files."""

from __future__ import annotations

import os
from typing import Sequence

from ortboot import _binary
from ortboot._data.releases import (
    CPU_WHEEL,
    FIRST_FOR_THE_CUDA_PLUGIN,
    GPU_WHEEL,
    PROVIDER_FILES,
    WHEELS_WITHOUT_CUDA,
)
from ortboot._errors import ORT_CODES, Problem, Run, restart_needed
from ortboot._system import limits
from ortboot._system.host import Host, dotted, list_folder, read_text, version_numbers
from ortboot._system.modules import assigned_string
from ortboot._system.ort_install import BUILD_INFO, OrtInstall, module_name

# Code that this or a later Visual C++ toolset has linked crashes in std::mutex on older runtimes.
MSVC_WITH_NEW_MUTEX = (14, 40)
INSTALL_MSVC_RUNTIME = Run(("winget", "install", "--exact", "--id", "Microsoft.VCRedist.2015+.x64"))


def installation_problems(ort: OrtInstall, host: Host) -> list[Problem]:
    """Return the problems of an ONNX Runtime that is absent, damaged or the wrong build."""
    if ort.unreadable_file:
        return [limits.permission_denied(ort.unreadable_file)]
    if not ort.files:
        return [_not_installed(ort, host)]
    # If there is damage, further checks of the files that are left would only mislead.
    damage = _check_damage(ort, host)
    unfit = [_with_place_on_path(each, ort, host) for each in damage or _check_build(ort, host)]
    return unfit if damage else unfit + _check_numpy(ort)


def installation_notes(ort: OrtInstall, problems: Sequence[Problem]) -> list[str]:
    """Return remarks on an ONNX Runtime that works. One that has problems gets none."""
    if not ort.provider or any(problem.code in ORT_CODES for problem in problems):
        return []
    if ort.uses_plugin:
        return [f"CUDA comes from the plugin {ort.provider}."]

    notes = []
    prefixes = tuple(map(_dist_info_prefix, WHEELS_WITHOUT_CUDA))
    for name in list_folder(ort.site, prefixes):
        record = read_text(os.path.join(ort.site, name, "RECORD"))
        if "pybind11_state" in record and "providers_cuda" not in record:
            wheel = name.partition("-")[0].replace("_", "-")
            notes.append(
                f"{wheel} is installed beneath {GPU_WHEEL}, and the next install may put it on "
                "top. `ortboot fix` takes it out."
            )
    return notes


def tensorrt_problems(ort: OrtInstall, host: Host) -> list[Problem]:
    """Return a problem if ONNX Runtime has no TensorRT provider that can be read."""
    if ort.tensorrt:
        return []
    name = PROVIDER_FILES[host.system].format("tensorrt")
    return [Problem("library-missing", f"{ort} has no usable {name}.")]


def msvc_problems(ort: OrtInstall, host: Host) -> list[Problem]:
    """Return a problem if Windows has no Visual C++ runtime that the provider can use.

    There is at most one, because a single installer brings all of the runtime's DLLs.
    """
    provider = _binary.read(ort.provider)
    needed = [name.lower() for name in provider.needed]
    for name in needed:
        if name.startswith(("msvcp140", "vcruntime140")) and not _find_msvc_dll(name, ort, host):
            summary = f"{ort} needs {name}, of the Visual C++ runtime; it was not found."
            return [_msvc_problem(summary)]
    if "msvcp140.dll" in needed and provider.linker >= MSVC_WITH_NEW_MUTEX:
        return _check_msvc_version(_find_msvc_dll("msvcp140.dll", ort, host), ort, host)
    return []


def _not_installed(ort: OrtInstall, host: Host) -> Problem:
    """Return the problem for an `onnxruntime` that cannot be found or has no `capi` folder."""
    sites = [ort.site] if ort.folder else host.python_path
    for site in sites:
        if _has_dist_info(site, GPU_WHEEL) or _has_dist_info(site, CPU_WHEEL):
            return _lost_files(os.path.join(site, "onnxruntime"), "files")
    if ort.folder:
        summary = f"{ort.folder} is imported as onnxruntime, but it is not ONNX Runtime."
        return Problem("ort-missing", summary, ("Rename or remove it.",))
    return Problem("ort-missing", "ONNX Runtime is not installed.", (f"Python: {host.executable}",))


def _with_place_on_path(problem: Problem, ort: OrtInstall, host: Host) -> Problem:
    """Add to a problem of ONNX Runtime's files what their place on sys.path has to do with it."""
    if host.bundle or host.system not in PROVIDER_FILES:
        return problem
    from ortboot._libraries import shadowing  # A sound installation does not pay for this import.

    problem = shadowing.explain(problem, ort, host)
    # Python passes over a folder that has lost its __init__.py, and takes a later package instead.
    own_site = shadowing.install_folder(host)
    is_behind = problem.code == "ort-cpu-only" and "shadow" not in problem.culprits
    if is_behind and ort.site in host.python_path and _has_dist_info(own_site, GPU_WHEEL):
        lost = _lost_files(os.path.join(own_site, "onnxruntime"), "files")
        return lost.with_evidence(f"{ort.folder}, which has no CUDA, is imported instead.")
    return problem


def _check_damage(ort: OrtInstall, host: Host) -> list[Problem]:
    """Return the problems of files that have been deleted or cannot be parsed."""
    problems = []
    if not ort.extension or _lacks_module("_pybind_state", ort.files, host):
        problems.append(_lost_files(ort.folder, "Python files and extension module"))
    elif _lacks_module("__init__", list_folder(ort.folder), host):
        problems.append(_lost_files(ort.folder, "__init__.py"))
    if ort.damage:
        problems.append(Problem("ort-conflict", "ONNX Runtime is damaged.", (ort.damage,)))
    return problems


def _lacks_module(module: str, files: Sequence[str], host: Host) -> bool:
    """Return whether it is certain that none of these file names provides a module."""
    if host.bundle:
        return False  # A frozen app keeps its Python files in an archive.
    return all(module_name(file) != module for file in files)


def _check_build(ort: OrtInstall, host: Host) -> list[Problem]:
    """Return a problem unless the installed files all belong to a build with CUDA."""
    if not ort.provider:
        return [_no_cuda_provider(ort, host)]
    wheel = "" if ort.uses_plugin else _overwriting_wheel(ort)
    if wheel:
        summary = f"{wheel} {ort.version}, which has no CUDA, was installed over {GPU_WHEEL}."
        return [Problem("ort-conflict", summary, (f"Both write to {ort.folder}.",), predicted=True)]
    shared = PROVIDER_FILES[host.system].format("shared")
    if ort.provider != ort.extension and shared not in ort.files:
        return [_lost_files(ort.folder, shared)]
    return []


def _no_cuda_provider(ort: OrtInstall, host: Host) -> Problem:
    """Return the problem for an ONNX Runtime that has no CUDA provider, or has lost it."""
    if _has_dist_info(ort.site, GPU_WHEEL):
        return _lost_files(ort.folder, "CUDA provider")
    evidence = [f"It is in {ort.folder}."]
    if host.system not in PROVIDER_FILES:
        evidence.append("There is no CUDA for this system; fallback='cpu' runs on the CPU.")
    if os.path.lexists(ort.cuda_plugin):
        release = dotted(FIRST_FOR_THE_CUDA_PLUGIN)
        evidence.append(f"The CUDA plugin is installed, but needs ONNX Runtime {release} or later.")
    elif ort.cuda_plugin:
        evidence.append(f"The CUDA plugin is installed, but has lost {ort.cuda_plugin}.")
    if ort.rtx_cudart:
        evidence.append("To use the TensorRT RTX plugin, add it to sess_options.")
    return Problem("ort-cpu-only", f"{ort} was built without CUDA.", tuple(evidence))


def _overwriting_wheel(ort: OrtInstall) -> str:
    """Return the name of a wheel without CUDA that was installed over the GPU wheel, or ""."""
    for wheel in WHEELS_WITHOUT_CUDA:
        if _installed_the_extension(wheel, ort):
            return wheel

    # No RECORD file shows one, so ask the build's description of itself.
    build_info = os.path.join(ort.capi, BUILD_INFO)
    wheel = assigned_string(build_info, "package_name")
    if wheel.replace("_", "-") not in WHEELS_WITHOUT_CUDA:
        return ""
    if assigned_string(build_info, "cuda_version"):
        return ""
    # Older GPU wheels have no such file, so they leave that of an earlier install in place.
    is_current = assigned_string(build_info, "__version__") == ort.version
    return wheel if is_current and _has_dist_info(ort.site, GPU_WHEEL) else ""


def _installed_the_extension(wheel: str, ort: OrtInstall) -> bool:
    """Return whether a wheel has no CUDA, and its RECORD matches the extension module's size.

    https://packaging.python.org/en/latest/specifications/recording-installed-packages/
    """
    # The wheel that was installed last wrote the version, so there is no need to list the folder.
    dist_info = f"{_dist_info_prefix(wheel)}{ort.version}.dist-info"
    record = read_text(os.path.join(ort.site, dist_info, "RECORD"))
    if "providers_cuda" in record or ort.provider == ort.extension:
        return False  # It has CUDA despite its name, as conda-forge's `onnxruntime` does.
    for row in record.splitlines():
        # Each row has the form path,hash,size.
        if os.path.basename(ort.extension) + "," in row:
            return row.endswith(f",{os.path.getsize(ort.extension)}")
    return False


def _check_numpy(ort: OrtInstall) -> list[Problem]:
    """Return a problem if an ONNX Runtime that was built for NumPy 1 would get NumPy 2."""
    if not ort.predates_numpy_2 or version_numbers(ort.numpy) < (2,):
        return []
    whole_file = _binary.Span(0, os.path.getsize(ort.extension))
    if _binary.read_after(ort.extension, whole_file, b"numpy._core") is not None:
        return []  # It has been rebuilt for NumPy 2, as conda-forge's packages have.
    if ort.numpy_on_disk and version_numbers(ort.numpy_on_disk) < (2,):
        change = f"NumPy {ort.numpy} is imported, but {ort.numpy_on_disk} is installed now."
        return [restart_needed(change)._replace(culprits=("numpy",))]
    summary = f"{ort} was built for NumPy 1, but NumPy {ort.numpy} is installed."
    evidence = ("It would fail to import, or crash in run().",)
    return [Problem("ort-incompatible", summary, evidence, culprits=("numpy",), predicted=True)]


def _has_dist_info(site: str, wheel: str) -> bool:
    """Return whether a site-packages folder has metadata for any version of a wheel."""
    return any(name.endswith(".dist-info") for name in list_folder(site, _dist_info_prefix(wheel)))


def _dist_info_prefix(wheel: str) -> str:
    return wheel.replace("-", "_") + "-"


def _lost_files(folder: str, what: str) -> Problem:
    """Return the problem for an installation from which some files have been deleted."""
    why = "onnxruntime and onnxruntime-gpu share that folder, so uninstalling one breaks the other."
    return Problem("ort-conflict", f"ONNX Runtime in {folder} has lost its {what}.", (why,))


def _find_msvc_dll(name: str, ort: OrtInstall, host: Host) -> str:
    """Return the path of the Visual C++ DLL that the provider would get, or "" if there is none."""
    folders = [
        os.path.dirname(ort.provider),
        os.path.dirname(host.executable),
        *host.prefixes,
        *(os.path.join(prefix, "Library", "bin") for prefix in host.prefixes),
        host.bundle,
        host.system32,
    ]
    paths = (os.path.join(folder, name) for folder in folders if folder)
    return host.find_loaded(name) or next(filter(os.path.exists, paths), "")


def _check_msvc_version(path: str, ort: OrtInstall, host: Host) -> list[Problem]:
    """Return a problem if the msvcp140.dll at this path is damaged or too old."""
    from ortboot._binary import pe

    try:
        version = pe.file_version(path)
    except _binary.BinaryError as cause:
        return [_msvc_problem(f"{path} {cause}.")]
    if not version or version >= MSVC_WITH_NEW_MUTEX:
        return []
    problem = _msvc_problem(
        f"{ort} needs the Visual C++ runtime {dotted(MSVC_WITH_NEW_MUTEX)} or later, "
        f"but {path} is {dotted(version[:3])}."
    )
    if path in host.loaded:
        hint = "If a package such as PyQt5 loaded it, import onnxruntime before that package."
        problem = problem.with_evidence(hint)
    return [problem]


def _msvc_problem(summary: str) -> Problem:
    return Problem("ort-incompatible", summary, steps=(INSTALL_MSVC_RUNTIME,), predicted=True)
