"""Every call into ONNX Runtime, and the distrust that its silent fallbacks have earned."""

from __future__ import annotations

import os
import threading
import time
from typing import Any, Callable, Mapping, TypeVar

from . import _driver, _options
from ._errors import OrtbootError, bad_option, error, log
from ._host import numbers
from ._option_table import CPU, CUDA, OPTIONS, TENSORRT
from ._runtime import Runtime

T = TypeVar("T")

# ONNX Runtime's words, and what they mean whichever model was being loaded or run.
FAILURES = (
    (("CUDA failure 3:",), "forked", "CUDA cannot start; was this process forked after using it?"),
    (
        (
            "out of memory",
            "Failed to allocate memory",
            "_ALLOC_FAILED",
            "is smaller than requested",
        ),
        "out-of-memory",
        "The GPU is out of memory. Free some, or see gpu_mem_limit and arena_extend_strategy.",
    ),
    (("CUDA failure 35:", "UnsupportedPtxVersion"), "driver-too-old", "The driver is too old."),
    (("CUDA failure 100:",), "no-device", "ONNX Runtime finds no GPU."),
    (
        ("NoKernelImageForDevice", "no kernel image", "InvalidPtx", "_ARCH_MISMATCH"),
        "gpu-unsupported",
        "ONNX Runtime or cuDNN has no code for this GPU.",
    ),
    (("_VERSION_MISMATCH",), "library-mismatch", "cuDNN has parts of different releases."),
    (("SUBLIBRARY_LOADING_FAILED",), "library-missing", "cuDNN cannot load one of its parts."),
    (
        ("provider option", "EP option", "The value for the key", "Graph feature", "graph capture"),
        "bad-option",
        "ONNX Runtime refused the provider options.",
    ),
    (("Conflicting session configuration",), "bad-option", "sess_options and providers conflict."),
    (
        ("assigned to the default CPU EP", "wasn't able to be loaded", "Failed to load library"),
        "cpu-fallback",
        "ONNX Runtime would not put the whole model on the GPU.",
    ),
    (
        ("CUDA failure", "CUDNN failure", "CUBLAS failure", "CUDNN_FE failure", "TensorRT EP"),
        "smoke-failed",
        "The GPU failed.",
    ),
)
# Another thread's first Conv captures a stream, and meanwhile these calls are refused.
PASSING = ("CUDA failure 900", "CUDA failure 901", "StreamCapture")
RETRY_DELAYS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)

inside = threading.local()  # .active tells a patched constructor that the call is our own


def import_runtime(runtime: Runtime) -> Any:
    try:
        import onnxruntime
    except Exception as cause:
        said = f"{type(cause).__name__}: {cause}".rstrip(": ")
        summary = f"{runtime} cannot be imported."
        numpy = any(words in said for words in ("_ARRAY_API", "numpy", "API version"))
        hint = "It needs a newer C library than this system has." if "GLIBC" in said else ""
        raise error("ort-incompatible", summary, hint, said, families=["numpy"] * numpy) from cause
    if not hasattr(onnxruntime, "InferenceSession"):
        raise error("ort-conflict", f"The onnxruntime in {runtime.folder} has no InferenceSession.")
    return onnxruntime


def require_cuda(ort: Any, runtime: Runtime) -> None:
    """The files said that there is a CUDA provider; see that the imported module agrees."""
    if CUDA in ort.get_available_providers():
        return
    if "cuda-plugin-ep=" not in getattr(ort, "get_build_info", str)():
        summary = f"{runtime} does not offer CUDA; a build without it has overwritten this one."
        raise error(
            "ort-conflict", summary, f"It offers {', '.join(ort.get_available_providers())}."
        )
    try:  # a plugin is registered on import, which may have come before the libraries
        ort.register_execution_provider_library(CUDA, runtime.provider)
    except Exception as cause:
        if "already registered" not in str(cause).lower():
            summary = "ONNX Runtime's CUDA plugin cannot be registered."
            raise error("cpu-fallback", summary, str(cause)) from cause


def construct(
    ort: Any, model: str | bytes, sess_options: Any, providers: Mapping[str, Mapping[str, str]]
) -> Any:
    session = ort.InferenceSession.__new__(ort.InferenceSession)

    def initialise(names: list[str], options: list[dict[str, str]], **keywords: object) -> None:
        ort.InferenceSession.__init__(session, model, sess_options, names, options, **keywords)

    return configure(ort, session, initialise, providers)


def configure(
    ort: Any, session: Any, call: Callable[..., None], providers: Mapping[str, Mapping[str, str]]
) -> Any:
    """Run a constructor or set_providers with no second try on the CPU, and check the result."""
    offered = {*ort.get_available_providers(), *OPTIONS}
    for name in set(providers) - offered:
        if name not in ort.get_all_providers():
            raise bad_option(f"There is no provider {name!r}.{_options.nearest(name, offered)}")
        log(f"{name} is left out: this build does not have it")
    # Parallel lists of strings are the one form that every release takes.
    names = [name for name in providers if name in offered]
    options = [dict(providers[name]) for name in names]
    keywords = {"enable_fallback": False} if numbers(ort.__version__) >= (1, 23) else {}

    def create(*arguments: object, **more: object) -> object:
        session.disable_fallback()  # before 1.23, the only way in ahead of the constructor's retry
        return type(session)._create_inference_session(session, *arguments, **more)

    session._create_inference_session = create
    inside.active = True
    try:
        with_retries(lambda: call(names, options, **keywords))
    finally:
        inside.active = False
        del session._create_inference_session
    session.disable_fallback()
    _verify(session, providers)
    return session


def with_retries(action: Callable[[], T]) -> T:
    for delay in RETRY_DELAYS:
        try:
            return action()
        except Exception as cause:
            if not any(words in str(cause) for words in PASSING):
                raise
            log(f"trying again after: {cause}")
            time.sleep(delay)
    return action()


def recognise(cause: Exception, device_id: int) -> OrtbootError | None:
    """The error for an exception of ONNX Runtime's, unless it is the model that is at fault."""
    if isinstance(cause, OrtbootError):
        return cause
    for phrases, code, summary in FAILURES:
        if any(phrase in str(cause) for phrase in phrases):
            sizes = _driver.memory(device_id) if code == "out-of-memory" else None
            free = (
                f"GPU {device_id}: {sizes[0] >> 20} of {sizes[1] >> 20} MiB free." if sizes else ""
            )
            hints = _why_dropped(CUDA) if code == "cpu-fallback" else []
            families = ["cudnn"] * code.startswith("library-")
            return error(code, summary, free, *hints, str(cause), families=families)
    return None


def require(session: Any, provider: str, device_id: int | None) -> None:
    active = list(session.get_providers())
    if provider not in active or CPU in active[: active.index(provider)]:
        summary = f"The session is not on {provider}; it has {', '.join(active)}."
        raise error(
            "cpu-fallback", summary, *(() if provider in active else _why_dropped(provider))
        )
    echoed = session.get_provider_options().get(provider, {}).get("device_id")
    if device_id is not None and echoed not in (None, str(device_id)):
        raise error("cpu-fallback", f"The session is on GPU {echoed}, not on GPU {device_id}.")


def _verify(session: Any, providers: Mapping[str, Mapping[str, str]]) -> None:
    for name in filter(providers.__contains__, (CUDA, TENSORRT)):
        require(session, name, int(providers[name]["device_id"]))
    echoed = session.get_provider_options().get(CUDA, {})
    for name, value in providers.get(CUDA, {}).items():
        known = name in OPTIONS[CUDA] and name in echoed
        if known and _options.convert(CUDA, name, echoed[name]) != value:
            summary = f"ONNX Runtime dropped {name}={value}; the session has {echoed[name]}."
            raise error("cpu-fallback", summary)


def _why_dropped(provider: str) -> list[str]:
    variable = "ORT_TENSORRT_UNAVAILABLE" if provider == TENSORRT else "ORT_CUDA_UNAVAILABLE"
    if os.environ.get(variable):
        return [f"{variable} is set in the environment, which turns the provider off."]
    return ["ONNX Runtime gives its reason only on stderr. `ortboot doctor` checks every cause."]
