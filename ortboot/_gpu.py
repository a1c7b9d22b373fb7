"""Getting one GPU ready: the checks in order, and the background work that runs ahead of them."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from . import _arch, _catalog, _driver, _errors, _ort, _preload, _primer, _smoke, _startup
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
        usable = _driver_is_usable(found)
        # With ONNX Runtime imported or CUDA in use, others may be at work that priming could upset.
        first = usable and "onnxruntime" not in sys.modules and not _driver.is_in_use()
        if usable:
            _startup.start(_startup.driver(device_id), lambda: _driver.hurry(device_id))
        sound: list[bool] = []  # filled in once the libraries are loaded
        if _preload.is_loaded(found):
            sound.append(not found.waivers)
        else:
            _startup.start(_startup.LIBRARIES, lambda: sound.append(_preload.loads_whole(found)))
        for file in found.files if first else ():
            stem = _catalog.split(file.name).stem
            # cuDNN 8 can end the process over a library that it opens late, such as zlib.
            if stem in _primer.FIRST_USES and file.required and _catalog.major_of(file.name) > 8:
                _startup.start(stem, partial(_prime, sound, stem, file.path, device_id))
    return found


def prepare(wish: Wish, device_id: int) -> Any:
    """Every check but the smoke model. Returns the imported onnxruntime; `finish` must follow."""
    found = begin(wish, device_id)
    if not found.plan.problems:
        _import_numpy()  # half of ORT's import, and the half that needs no library loaded
        with _startup.loading():
            found = _preload.load(found)
    if found.plan.problems:
        _settle()
        raise found.plan.problems[0]

    gpu = None
    try:
        ort = _ort.import_runtime(found.runtime)
        if _driver.is_forked() or (device_id, wish) not in _checked:
            _startup.wait(_startup.driver(device_id))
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
    except OrtbootError as problem:
        _fail(problem, found, gpu)
        raise
    return ort


def finish(ort: Any, wish: Wish, device_id: int, smoke: bool, sess_options: Any = None) -> None:
    """End the background work, and run the smoke model unless this device has passed it."""

    def run() -> None:
        if not was_smoked(device_id, wish.cudnn):  # another thread may have got there first
            _smoke.run(ort, device_id, wish.cudnn, sess_options)
            _smoked.add((device_id, wish.cudnn))

    _settle()
    if smoke and not was_smoked(device_id, wish.cudnn):
        try:
            _startup.alone(run)
        except OrtbootError as problem:
            _fail(problem, _preload.recall(wish), _checked[device_id, wish])
            raise


def validate(wish: Wish, device_id: int, sess_options: Any = None) -> Any:
    """Every check. Returns the imported onnxruntime, or raises the root cause with its fix."""
    ort = prepare(wish, device_id)
    finish(ort, wish, device_id, True, sess_options)
    return ort


def was_smoked(device_id: int, conv: bool) -> bool:
    return (device_id, True) in _smoked or (device_id, conv) in _smoked


def _driver_is_usable(found: Survey) -> bool:
    # Asked here and not in the job: behind an import, each of its system calls would wait 5 ms.
    try:
        return not _driver.is_forked() and not _driver.too_old(found.runtime.cuda)
    except OrtbootError:
        return False


def _prime(sound: list[bool], stem: str, path: str, device_id: int) -> None:
    _startup.wait(_startup.LIBRARIES)
    _startup.wait(_startup.driver(device_id))
    if any(sound) and _driver.has_context(device_id):
        _primer.prime(stem, path, device_id)


def _settle() -> None:
    # Under the lock, so that no thread gets a session to run while another is still freeing.
    with _startup.loading():
        _startup.wait()
        if not _driver.is_forked():
            _primer.release()


def _fail(problem: OrtbootError, found: Survey, gpu: _driver.Gpu | None) -> None:
    from ._advice import advise

    _settle()
    advise([problem], found.host, found.runtime, gpu.arch if gpu else 0)


def _import_numpy() -> None:
    if "numpy" not in sys.modules:
        try:
            import numpy  # noqa: F401
        except Exception as cause:
            _errors.log(f"NumPy cannot be imported: {cause}")  # ORT's import will say so too
