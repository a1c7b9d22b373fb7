"""The checks that can crash. They report as they go, so that a death loses nothing."""

from __future__ import annotations

import ctypes
import json
import os
import sys
from typing import Any, Callable

from . import (
    _arch,
    _catalog,
    _driver,
    _errors,
    _gpu,
    _placement,
    _preload,
    _search,
    _session,
    _smoke,
    _startup,
)
from ._advice import advise
from ._child import MARK
from ._errors import OrtbootError
from ._host import numbers
from ._option_table import CPU, CUDA
from ._preload import Survey, Wish

Tell = Callable[..., None]
# The function that gives each library's version, and the form of its answer.
VERSION_CALLS = {
    "cudart": ("cudaRuntimeGetVersion", "packed"),
    "cublas": ("cublasGetProperty", "property"),
    "cudnn": ("cudnnGetProperty", "property"),
    "cufft": ("cufftGetProperty", "property"),
    "curand": ("curandGetProperty", "property"),
    "nvrtc": ("nvrtcVersion", "pair"),
    "nvJitLink": ("nvJitLinkVersion", "pair"),
}


def serve() -> None:
    """The child's main function."""
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever else is printed belongs in the log

    def tell(**facts: object) -> None:
        print(f"\n{MARK}{json.dumps(facts)}", file=channel, flush=True)

    task, arguments = json.loads(sys.argv[1])
    tasks: dict[str, Callable[..., None]] = {"smoke": smoke, "examine": examine}
    tasks[task](tell, **arguments)
    tell(doing="")
    sys.stderr.flush()
    os._exit(0)  # taking CUDA down in good order only costs time


def smoke(tell: Tell, device_id: int, wish: list[Any]) -> None:
    tell(doing=f"running the smoke model on GPU {device_id}", problems=[])
    try:
        _gpu.validate(Wish(tuple(wish[0]), *wish[1:]), device_id)
    except OrtbootError as problem:
        tell(problems=[as_dict(problem)], busy=problem._busy)


def examine(
    tell: Tell, device_id: int, search_paths: list[str], model: str | None, fallback: bool
) -> None:
    """Carry on past each problem wherever the next check still means something."""
    wish = Wish(tuple(search_paths))
    tell(doing="reading the installed files")
    found = _preload.survey(wish)
    problems = list(found.plan.problems)
    gpu = None

    def attempt(doing: str, check: Callable[[], Any]) -> Any:
        tell(doing=doing)
        result = None
        try:
            result = check()
        except OrtbootError as problem:
            if problem.message not in (known.message for known in problems):
                problems.append(problem)
            tell(busy=problem._busy)
        tell(problems=[as_dict(problem) for problem in problems])
        return result

    def load() -> None:
        with _startup.loading():
            plan = _preload.load(found).plan
        problems[:] = [*plan.problems, *(p for p in problems if p not in found.plan.problems)]
        if not any("cudnn" in problem._families for problem in problems):
            tell(versions={lib.name: _version(lib.name, lib.path) for lib in plan.libraries})
        tell(notes=plan.notes)

    def smoke_on_cpu() -> None:
        _smoke.run(ort, None)
        tell(smoke="cpu")

    tell(**_installation(found), problems=[as_dict(problem) for problem in problems])
    has_cuda = found.host.system in _catalog.DRIVER_NAMES
    if has_cuda and attempt("loading the driver", lambda: _describe_driver(tell)):
        attempt("checking the driver", lambda: _refuse(_driver.too_old(found.runtime.cuda)))
        gpu = attempt("starting the driver", lambda: _describe_gpus(tell, device_id))
    if gpu and found.runtime.provider:
        attempt("reading the GPU code", lambda: _refuse(_arch.check(found, gpu)))
    attempt("loading the libraries", load)
    ort = attempt("importing ONNX Runtime", lambda: _session.import_anyway(wish))
    if len(problems) > len(found.plan.problems) or gpu:  # now with what the driver has said
        advise(problems, found.host, found.runtime, gpu.arch if gpu else 0)
        tell(problems=[as_dict(problem) for problem in problems])

    provider = CPU
    if ort and not problems:
        tell(smoke="failed")
        if attempt("running the smoke model", lambda: _gpu.validate(wish, device_id)):
            tell(smoke="gpu")
            provider = CUDA
    if ort and provider == CPU and fallback:
        attempt("running the smoke model on the CPU", smoke_on_cpu)
    if ort and model is not None:
        providers = {provider: {"device_id": str(device_id)} if provider == CUDA else {}}
        nodes = attempt(
            "loading the model", lambda: _placement.measure(ort, model, providers, device_id)
        )
        tell(placement=nodes if provider == CUDA else None)


def as_dict(problem: OrtbootError) -> dict[str, object]:
    return {"code": problem.code, "message": problem.message, "fix": list(problem.fix)}


def _refuse(problem: OrtbootError | None) -> None:
    if problem:
        _errors.refuse(problem)


def _installation(found: Survey) -> dict[str, object]:
    runtime, plan = found.runtime, found.plan
    folders = (
        _search.folders(found.host, runtime, found.wish.search_paths) if runtime.provider else ()
    )
    sources: dict[str, str] = {}
    for folder in folders:
        sources.setdefault(folder.path, folder.source)
    build = {"version": runtime.version, "cuda": runtime.cuda or None, "path": runtime.folder}
    return {
        "onnxruntime": build if runtime.folder else None,
        "libraries": [library._asdict() for library in plan.libraries],
        "rejected": [rejection._asdict() for rejection in plan.rejected],
        "searched": [{"path": path, "source": source} for path, source in sources.items()],
        "notes": plan.notes,
    }


def _describe_driver(tell: Tell) -> bool:
    path = _driver.open_library()
    release = _catalog.split(os.path.basename(os.path.realpath(path))).version
    cuda = ".".join(map(str, _driver.cuda_version()))
    version = release if len(numbers(release)) > 1 else None
    tell(driver={"version": version, "cuda": cuda or None, "path": path})
    return True


def _describe_gpus(tell: Tell, device_id: int) -> _driver.Gpu:
    gpus = _driver.start()
    try:
        chosen = _driver.choose(gpus, device_id)
        _driver.context(device_id)
        return chosen
    finally:
        rows = []
        for gpu in gpus:
            free, total = _driver.memory(gpu.id) or (None, None)
            identity = {"id": gpu.id, "name": gpu.name, "compute_capability": gpu.capability}
            rows.append({**identity, "free_memory": free, "total_memory": total})
        tell(gpus=rows)


def _version(name: str, path: str) -> str | None:
    symbol, form = VERSION_CALLS.get(_catalog.split(name).stem, ("", ""))
    function = getattr(ctypes.CDLL(path), symbol, None) if symbol else None
    if function is None:
        return None
    parts = [ctypes.c_int() for _ in range(3 if form == "property" else 2)]
    if form == "property":
        failed = any(function(index, ctypes.byref(part)) for index, part in enumerate(parts))
    else:
        failed = function(*map(ctypes.byref, parts))
    values = [part.value for part in parts]
    if form == "packed":
        values = [values[0] // 1000, values[0] % 1000 // 10]
    return None if failed else ".".join(map(str, values))
