"""`resolve` and `preload`: from the installed ONNX Runtime to libraries in this process."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import TYPE_CHECKING, Iterable, NamedTuple

from . import _catalog, _errors, _host, _loader, _needs, _runtime, _search, _startup
from ._candidates import File
from ._errors import OrtbootError, bad_option, error
from ._resolver import Plan, Resolver

if TYPE_CHECKING:
    from typing import Union

    Path = Union[str, os.PathLike[str]]
    Paths = Union[Path, Iterable[Path]]


class Wish(NamedTuple):
    search_paths: tuple[str, ...] = ()
    cudnn: bool = True
    tensorrt: bool = False


class Survey(NamedTuple):
    wish: Wish
    host: _host.Host
    runtime: _runtime.Runtime
    plan: Plan
    files: tuple[File, ...]
    waivers: tuple[str, ...]


_loaded: dict[Wish, Survey] = {}


def resolve(*, search_paths: Paths = (), cudnn: bool = True, tensorrt: bool = False) -> Plan:
    """Work out which libraries `preload()` would load. Reads files and changes nothing."""
    return survey(Wish(as_folders(search_paths), bool(cudnn), bool(tensorrt))).plan


def preload(
    *, search_paths: Paths = (), cudnn: bool = True, tensorrt: bool = False, strict: bool = True
) -> Plan:
    """Load the NVIDIA libraries that the installed ONNX Runtime needs.

    Needs no GPU, imports neither ONNX Runtime nor torch, and is safe before `fork`. Raises the
    first problem; with `strict=False`, loads what it can and returns the problems in the plan.
    """
    with _startup.loading():
        found = recall(Wish(as_folders(search_paths), bool(cudnn), bool(tensorrt)))
        # A load cannot be undone, so a refusal leaves the way open for a second try.
        plan = found.plan if strict and found.plan.problems else load(found).plan
    if strict and plan.problems:
        raise plan.problems[0]
    return plan


def as_folders(search_paths: Paths | None) -> tuple[str, ...]:
    paths = [search_paths] if isinstance(search_paths, (str, bytes, os.PathLike)) else search_paths
    try:
        folders = [os.path.expanduser(os.fsdecode(path)) for path in paths or ()]
    except TypeError as cause:
        raise bad_option(f"search_paths must be folders, not {search_paths!r}.") from cause
    if any("\0" in folder for folder in folders):
        raise bad_option(f"search_paths has a NUL character in {folders!r}.")
    return tuple(os.path.abspath(folder) for folder in folders if folder)


def recall(wish: Wish) -> Survey:
    """The survey that has been loaded for this wish, or else a new one."""
    _startup.wait(_startup.LIBRARIES)
    return _loaded.get(wish) or survey(wish)


def is_loaded(found: Survey) -> bool:
    return found.wish in _loaded


def survey(wish: Wish) -> Survey:
    folder = _runtime.locate("onnxruntime")
    host = _host.current()
    runtime = _runtime.inspect(host, folder)
    plan, problems = Plan(), [*runtime.problems]
    files: tuple[File, ...] = ()
    if runtime.provider:
        resolver = Resolver(host, runtime, _search.folders(host, runtime, wish.search_paths))
        needs = _needs.of_runtime(host.system, runtime, wish.cudnn, wish.tensorrt)
        plan, files = resolver.resolve(needs)
        problems += plan.problems
        if wish.tensorrt and not runtime.tensorrt:
            name = _runtime.PROVIDER_FILES[host.system].format("tensorrt")
            problems.append(error("library-missing", f"{runtime} has no usable {name}."))
        if host.system == "windows":
            from . import _msvc

            problems += filter(None, [_msvc.check(runtime, host)])

    absent = (path for path in wish.search_paths if not os.path.isdir(path))
    waivers = tuple(map(_errors.waiver, filter(_errors.is_waived, problems)))
    plan = plan._replace(
        notes=(
            *(f"search_paths: {path} is not a folder." for path in absent),
            *plan.notes,
            *waivers,
        ),
        problems=_advised([p for p in problems if not _errors.is_waived(p)], host, runtime),
    )
    return Survey(wish, host, runtime, plan, files, waivers)


def load(found: Survey) -> Survey:
    """Load a survey's files and add what went wrong to its plan. Hold `_startup.loading()`."""
    _startup.wait(_startup.LIBRARIES)
    if is_loaded(found):
        return _loaded[found.wish]
    left_out, failure = _load_files(found)
    done = [file for file in found.files if file.name not in left_out]
    failure = failure or _mixed_cudnn(done)
    _satisfy_old_releases(found.runtime, {file.name for file in done})

    problems = [
        *found.plan.problems,
        *_advised([failure] if failure else [], found.host, found.runtime),
    ]
    plan = found.plan._replace(
        libraries=tuple(lib for lib in found.plan.libraries if lib.name not in left_out),
        notes=(*found.plan.notes, *filter(None, left_out.values())),
        problems=_errors.root_cause_first(problems),
    )
    found = found._replace(plan=plan)
    for library in plan.libraries:
        _errors.log(f"{library.name} is {library.path} ({library.source})")
    for line in (*(f"{path} {reason}." for path, reason in plan.rejected), *plan.notes):
        _errors.log(line)
    for waiver in found.waivers:
        _errors.warn(RuntimeWarning(waiver))
    if not plan.problems:
        _loaded[found.wish] = found
    return found


def _load_files(found: Survey) -> tuple[dict[str, str], OrtbootError | None]:
    """Returns the names left out, each with a note, and the first required file's failure."""
    left_out: dict[str, str] = {}
    failure = None
    for file in found.files:
        needed = file.binary.needed if file.binary else ()
        if file.source == "loaded":
            continue
        if failure or any(name in left_out for name in needed):
            left_out[file.name] = ""  # or the loader would fill the gap with a copy of its own
            continue
        try:
            if _catalog.DRIVER_NAMES[found.host.system] in needed:  # one part of cuDNN 9.28 does
                from ._driver import open_library

                open_library()
            _loader.load(file.path)
        except OrtbootError as problem:
            if file.required and not problem.code.startswith("driver-"):
                problem._families = (_catalog.family_of(file.name),)
                failure, left_out[file.name] = problem, ""
            else:
                left_out[file.name] = f"{file.name} is left out: {problem.message.splitlines()[0]}"
    return left_out, failure


def loads_whole(found: Survey) -> bool:
    """Load a survey's files, and say whether they can safely be called."""
    left_out, failure = _load_files(found)
    return not (found.waivers or left_out or failure or _mixed_cudnn(list(found.files)))


def _mixed_cudnn(files: list[File]) -> OrtbootError | None:
    """Parts of neighbouring releases link together happily, then fail on some operators."""
    releases = {}
    for file in files:
        symbol = _catalog.CUDNN_RELEASE_SYMBOLS.get(_catalog.split(file.name).stem)
        try:
            data = (ctypes.c_ubyte * 3).in_dll(ctypes.CDLL(file.path), symbol) if symbol else None
        except (OSError, ValueError):
            continue
        if data and data[2] == _catalog.major_of(file.name):
            releases[".".join(map(str, reversed(data)))] = file.path
    if len(releases) < 2:
        return None
    evidence = (f"{path} is {release}." for release, path in releases.items())
    summary = "cuDNN has parts of different releases."
    return error("library-mismatch", summary, *evidence, families=["cudnn"])


def _satisfy_old_releases(runtime: _runtime.Runtime, done: set[str]) -> None:
    """Do what ORT 1.11 to 1.15 do on import, which may have come too early to succeed.

    Their provider does not link its libraries. Unless they are global and have been asked for
    by name, the dynamic loader ends the process.
    """
    if sys.platform == "win32" or not runtime.by_name:
        return
    for variable, names in (
        ("ORT_CUDA_UNAVAILABLE", runtime.linked),
        ("ORT_TENSORRT_UNAVAILABLE", runtime.tensorrt),
    ):
        if names and done.issuperset(names):
            for name in names:
                ctypes.CDLL(name, mode=ctypes.RTLD_GLOBAL)
            os.environ.pop(variable, None)


def _advised(
    problems: list[OrtbootError], host: _host.Host, runtime: _runtime.Runtime
) -> tuple[OrtbootError, ...]:
    if problems:
        from ._advice import advise  # slow to import, so kept off the path of success

        advise(problems, host, runtime)
    return _errors.root_cause_first(problems)
