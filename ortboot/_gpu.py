"""Getting one GPU ready: every check that comes before the user's model, in order."""

from __future__ import annotations

import sys
from typing import Any

from . import _arch, _driver, _errors, _ort, _preload, _smoke, _startup
from ._errors import OrtbootError
from ._preload import Survey, Wish

_checked: dict[tuple[int, Wish], _driver.Gpu] = {}
_smoked: set[tuple[int, bool]] = set()  # device, and whether Conv was part of it


def begin(wish: Wish, device_id: int) -> Survey:
    """Choose the libraries, then start loading them and the driver in the background."""
    with _startup.loading():
        found = _preload.recall(wish)
        if found.plan.problems or (device_id, wish) in _checked:
            return found
        _startup.start(f"GPU {device_id}", lambda: _start_driver(found, device_id))
        if not _preload.is_loaded(found):
            _startup.start(_startup.LIBRARIES, lambda: _preload.load_files(found))
    return found


def prepare(wish: Wish, device_id: int, smoke: bool, sess_options: Any = None) -> Any:
    """Returns the imported onnxruntime, or raises the root cause with its fix."""
    found = begin(wish, device_id)
    if not found.plan.problems:
        _import_numpy()  # half of ORT's import, and the half that needs no library loaded
        with _startup.loading():
            found = _preload.load(found)
    if found.plan.problems:
        _startup.wait()
        raise found.plan.problems[0]

    gpu = None
    try:
        ort = _ort.import_runtime(found.runtime)
        if _driver.is_forked() or (device_id, wish) not in _checked:
            _startup.wait()
            old = _driver.too_old(found.runtime.cuda)
            if old and not _errors.is_waived(old):
                raise old
            gpu = _driver.choose(_driver.start(), device_id)
            for problem in filter(None, [old, _arch.check(found, gpu)]):
                _errors.refuse(problem)
            _driver.context(device_id)
            _ort.require_cuda(ort, found.runtime)
            _errors.log(f"using {gpu}")
            _checked[device_id, wish] = gpu
        if smoke and not was_smoked(device_id, wish.cudnn):
            _startup.alone(lambda: _smoke_once(ort, device_id, wish.cudnn, sess_options))
    except OrtbootError as problem:
        from ._advice import advise

        _startup.wait()
        advise([problem], found.host, found.runtime, gpu.arch if gpu else 0)
        raise
    return ort


def was_smoked(device_id: int, conv: bool) -> bool:
    return (device_id, True) in _smoked or (device_id, conv) in _smoked


def _smoke_once(ort: Any, device_id: int, conv: bool, sess_options: Any) -> None:
    if not was_smoked(device_id, conv):  # another thread may have got there first
        _smoke.run(ort, device_id, conv, sess_options)
        _smoked.add((device_id, conv))


def _start_driver(found: Survey, device_id: int) -> None:
    if not _driver.too_old(found.runtime.cuda):
        _driver.choose(_driver.start(), device_id)
        _driver.context(device_id)


def _import_numpy() -> None:
    if "numpy" not in sys.modules:
        try:
            import numpy  # noqa: F401
        except Exception as cause:
            _errors.log(f"NumPy cannot be imported: {cause}")  # ORT's import will say so too
