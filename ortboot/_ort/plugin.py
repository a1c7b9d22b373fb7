"""CUDA as a plugin: a library that is registered with ONNX Runtime, and lists its own devices.

https://onnxruntime.ai/docs/execution-providers/plugin-ep-libraries/usage.html
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable

from ortboot._data.providers import CUDA, PLUGIN_OPTIONS, is_plugin_only_option
from ortboot._data.releases import FIRST_FOR_THE_CUDA_PLUGIN
from ortboot._errors import Failure, Problem, warn
from ortboot._ort import failures
from ortboot._system.ort_install import release_of
from ortboot._system.signals import defer_signals

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, SessionOptions


def is_bundled(ort: Ort) -> bool:
    """Return whether this is a GPU build whose own CUDA provider is a plugin."""
    return hasattr(ort, "get_build_info") and "cuda-plugin-ep=" in ort.get_build_info()


def is_in_use(ort: Ort) -> bool:
    """Return whether a session that asks for CUDA will get a plugin."""
    return is_bundled(ort) or (_takes_plugin_by_name(ort) and bool(_device_ids(ort)))


def register(ort: Ort, path: str) -> None:
    """Register the plugin, unless that has been done. It starts the driver to list the GPUs."""
    if _device_ids(ort):
        return
    with defer_signals():
        try:
            ort.register_execution_provider_library(CUDA, path)
        except Exception as error:
            if "already registered" not in str(error).lower():
                summary = "ONNX Runtime's CUDA plugin cannot be registered."
                problem = Problem("cpu-fallback", summary, (failures.message_of(error),))
                raise Failure(problem) from error


def require_device(ort: Ort, device_id: int) -> None:
    """Raise a Failure unless the registered plugin offers that GPU."""
    offered = _device_ids(ort)
    if str(device_id) not in offered:
        summary = f"The driver has GPU {device_id}, but the CUDA plugin does not offer it."
        evidence = f"It offers {', '.join(f'GPU {number}' for number in offered) or 'none'}."
        raise Failure(Problem("cpu-fallback", summary, (evidence,)))


def has_own_providers(sess_options: SessionOptions | None) -> bool:
    """Return whether the caller has added providers to its SessionOptions, as plugins ask it to."""
    has_providers = getattr(sess_options, "has_providers", None)
    return bool(has_providers and has_providers())


def warn_of_unread_options(names: Iterable[str]) -> None:
    """Warn of options that the plugin may ignore. It echoes them all, so none can be read back."""
    unread = [name for name in names if name not in PLUGIN_OPTIONS]
    listed = ", ".join(name for name in unread if not is_plugin_only_option(name))
    if listed:
        message = f"The CUDA plugin is not known to read {listed}, and may ignore that."
        warn(RuntimeWarning(f"{message} onnxruntime-gpu's own provider confirms its options."))


def _takes_plugin_by_name(ort: Ort) -> bool:
    """Return whether the name of CUDA means the plugin. An older GPU build gives its own."""
    return release_of(ort.__version__) >= FIRST_FOR_THE_CUDA_PLUGIN


def _device_ids(ort: Ort) -> list[str]:
    """Return CUDA's number for each GPU that a registered plugin offers."""
    listed = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else ()
    numbers = (each.ep_options.get("device_id", "0") for each in listed if each.ep_name == CUDA)
    return list(dict.fromkeys(numbers))
