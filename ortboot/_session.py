"""`create_session` and the smaller public functions around it."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, Callable, Literal

from . import _driver, _errors, _gpu, _model, _options, _ort, _preload, _request, _runtime, _startup
from ._errors import FallbackWarning, OrtbootError, bad_option
from ._host import numbers
from ._option_table import CPU, CUDA, TENSORRT
from ._preload import Wish

if TYPE_CHECKING:
    import onnx
    import onnxruntime

    from ._preload import Paths

CALLERS_FAULT = ("bad-option", "bad-model")
_passed_in_child: set[tuple[int, bool]] = set()
_available: dict[tuple[int, str | None], bool] = {}


def create_session(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    device_id: int | None = None,
    *,
    provider_options: Any = None,
    providers: Any = None,
    sess_options: onnxruntime.SessionOptions | None = None,
    fallback: Literal["cpu"] | None = None,
    validate: bool | Literal["isolated"] = True,
    tensorrt: bool = False,
    search_paths: Paths = (),
) -> onnxruntime.InferenceSession:
    """Return a session that is on the GPU with the options given, or raise an OrtbootError.

    `fallback="cpu"` gives a CPU session and a FallbackWarning instead. `validate` runs a smoke
    model once per device: True in this process, "isolated" in a child first, False not at all.
    """
    if fallback not in (None, "cpu"):
        raise bad_option(f"fallback must be None or 'cpu', not {fallback!r}.")
    if validate not in (True, False, "isolated"):
        raise bad_option(f"validate must be True, False or 'isolated', not {validate!r}.")
    if sess_options is not None and not hasattr(sess_options, "graph_optimization_level"):
        raise bad_option(f"sess_options must be onnxruntime.SessionOptions, not {sess_options!r}.")
    source = _model.as_source(model)
    collected = _request.collect(providers, provider_options)
    request = _request.build(collected, device_id, tensorrt, installed_release())
    wish = Wish(_preload.as_folders(search_paths), request.cudnn, request.tensorrt)
    device = request.device_id

    try:
        if validate == "isolated":
            _validate_in_child(wish, device)
        ort = _gpu.prepare(wish, device)
        # Building comes before the smoke model because only it can overlap with the primer.
        try:
            session = build(
                source, device, lambda: _ort.construct(ort, source, sess_options, request.providers)
            )
        except OrtbootError:
            _gpu.finish(ort, wish, device, bool(validate), sess_options)  # its error is the cause
            raise
        _gpu.finish(ort, wish, device, bool(validate), sess_options)
        return session
    except OrtbootError as problem:
        if fallback is None or problem.code in CALLERS_FAULT:
            raise
        warning = FallbackWarning(f"Running on the CPU, because: {problem}")
        warning.cause = problem
    ort = import_anyway(wish)
    session = build(source, device, lambda: _ort.construct(ort, source, sess_options, {CPU: {}}))
    _errors.warn(warning)
    return session


def provider_options(device_id: int = 0, **options: object) -> dict[str, str]:
    """CUDA options, checked and in the installed ONNX Runtime's spelling. Needs no GPU."""
    release = installed_release()
    request = _request.build({CUDA: list(options.items())}, device_id, False, release)
    if not release:
        for problem in _preload.resolve().problems:
            if problem.code in ("ort-missing", "ort-conflict"):
                raise problem
    return request.providers[CUDA]


def providers(device_id: int = 0, **options: object) -> list[Any]:
    """Preload, and return a `providers` argument for a library that creates its own session."""
    cuda = provider_options(device_id, **options)
    bare = cuda == {"device_id": "0"}
    if not bare and () < installed_release() < (1, 7):
        raise bad_option("ONNX Runtime 1.6 takes no options in providers; see provider_options().")
    _preload.preload(cudnn=cuda.get("enable_cudnn") != "0")
    return [CUDA if bare else (CUDA, cuda), CPU]


def require_gpu(session: onnxruntime.InferenceSession, device_id: int | None = None) -> None:
    """Raise `cpu-fallback` unless a session is on the GPU, and on that one if given."""
    if not hasattr(session, "get_providers"):
        raise bad_option(f"require_gpu needs an InferenceSession, not {type(session).__name__}.")
    device = None if device_id is None else _options.device_number(device_id)
    _ort.require(session, TENSORRT if TENSORRT in session.get_providers() else CUDA, device)


def is_available(device_id: int = 0) -> bool:
    """Whether the smoke model runs on that GPU. Never raises, and is safe before `fork`."""
    try:
        device = _options.device_number(device_id)
        key = device, os.environ.get("CUDA_VISIBLE_DEVICES")
        if _driver.is_forked():
            return False
        if _gpu.was_smoked(device, True):
            return True
        if key not in _available:
            with _startup.loading():
                problems = _preload.recall(Wish()).plan.problems
            if problems:  # not remembered: a preload with search_paths may yet cure it
                raise problems[0]
            _available[key] = False
            if _driver.is_in_use() or not _validate_in_child(Wish(), device):
                _gpu.validate(Wish(), device)
            _available[key] = True
        return _available[key]
    except Exception as problem:
        _errors.log(f"GPU {device_id} is not available: {problem}")
        return False


def warm_up(device_id: int = 0) -> None:
    """Start the driver and load the libraries in the background; errors come with the session."""
    _gpu.begin(Wish(), _options.device_number(device_id))
    # Whoever creates a session from now on must find every library, not half of them.
    if "onnxruntime" in sys.modules:
        _preload.preload(strict=False)
    else:
        _startup.hold_imports()


def installed_release() -> tuple[int, ...]:
    return numbers(_runtime.version_of("onnxruntime"))[:2]


def build(model: str | bytes, device_id: int, construct: Callable[[], Any]) -> Any:
    """Create the user's session, and explain a failure."""
    try:
        return _startup.alongside_others(construct)
    except OrtbootError:
        raise
    except Exception as cause:
        raise _ort.recognise(cause, device_id) or _model.explain(model, str(cause)) from cause


def import_anyway(wish: Wish) -> Any:
    """Import ONNX Runtime though the GPU may be unusable. Raises if it cannot run at all."""
    with _startup.loading():
        found = _preload.load(_preload.recall(wish))  # 1.27 needs the CUDA runtime even to import
    for problem in found.plan.problems:
        if problem.code in ("ort-missing", "ort-incompatible"):
            raise problem
    try:
        return _ort.import_runtime(found.runtime)
    except OrtbootError as cause:
        if found.plan.problems and (found.runtime.problems or found.runtime.at_import):
            raise found.plan.problems[0] from cause
        raise


def _validate_in_child(wish: Wish, device_id: int) -> bool:
    """Run the smoke model in a child. False if none can be had, or the GPU is ours alone."""
    from . import _child

    key = device_id, wish.cudnn
    if key in _passed_in_child or _gpu.was_smoked(*key):
        return True
    with _startup.loading():
        found = _preload.recall(wish)
    if found.plan.problems:
        raise found.plan.problems[0]
    if not _child.validate(found, device_id):
        return False
    _passed_in_child.add(key)
    return True
