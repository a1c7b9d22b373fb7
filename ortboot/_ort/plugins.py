"""CUDA as a plugin: a library that is registered with ONNX Runtime, and lists its own devices.

https://onnxruntime.ai/docs/execution-providers/plugin-ep-libraries/usage.html
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping

from ortboot._data.providers import CUDA, PLUGIN_OPTIONS
from ortboot._data.releases import FIRST_TO_TAKE_THE_PLUGIN_BY_NAME
from ortboot._errors import Failure, Problem, bad_option, warn
from ortboot._ort import failures
from ortboot._ort.session_options import config_entry
from ortboot._system.ort_install import release_of

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, SessionOptions

ADDED = "ortboot.cuda_plugin"  # an entry in SessionOptions: the options that it was added with


def is_bundled(ort: Ort) -> bool:
    """Whether this is a GPU build whose own CUDA provider is a plugin."""
    return hasattr(ort, "get_build_info") and "cuda-plugin-ep=" in ort.get_build_info()


def register(ort: Ort, path: str) -> None:
    """This starts the driver, as the plugin lists the GPUs."""
    if _devices(ort):
        return
    try:
        ort.register_execution_provider_library(CUDA, path)
    except Exception as cause:
        if "already registered" not in str(cause).lower():
            summary = "ONNX Runtime's CUDA plugin cannot be registered."
            raise Failure(Problem("cpu-fallback", summary, (failures.text_of(cause),))) from cause


def require_device(ort: Ort, device_id: int) -> None:
    offered = _devices(ort)
    if str(device_id) not in offered:
        summary = f"The driver has GPU {device_id}, but the CUDA plugin does not offer it."
        evidence = f"It offers {', '.join(f'GPU {number}' for number in offered) or 'none'}."
        raise Failure(Problem("cpu-fallback", summary, (evidence,)))


def is_in_use(ort: Ort) -> bool:
    """Whether a session that asks for CUDA is to get a plugin."""
    if _is_taken_by_name(ort) and _devices(ort):
        return True
    return is_bundled(ort) or needs_sess_options(ort)


def needs_sess_options(ort: Ort) -> bool:
    """Whether the name would give no CUDA at all. In a GPU build it gives that build's own."""
    if _is_taken_by_name(ort) or not _devices(ort):
        return False
    return not ort.get_device().startswith("GPU")


def add_to(sess_options: SessionOptions, ort: Ort, values: Mapping[str, str]) -> None:
    """SessionOptions can be neither copied nor rid of a provider, so this is for good."""
    record = ", ".join(f"{name}={value}" for name, value in sorted(values.items()))
    if not sess_options.has_providers():
        sess_options.add_provider_for_devices([_devices(ort)[values["device_id"]]], dict(values))
        sess_options.add_session_config_entry(ADDED, record)
    elif config_entry(sess_options, ADDED) != record:
        _, minor = FIRST_TO_TAKE_THE_PLUGIN_BY_NAME
        raise bad_option(
            "These SessionOptions already hold another provider, or one with other options.",
            f"Before 1.{minor}, ONNX Runtime takes the CUDA plugin only through them.",
            "Pass new ones for each device and each set of options.",
        )


def has_callers_providers(sess_options: SessionOptions | None) -> bool:
    if sess_options is None or not hasattr(sess_options, "has_providers"):
        return False
    return sess_options.has_providers() and config_entry(sess_options, ADDED) is None


def warn_of_unread_options(values: Mapping[str, str]) -> None:
    """In place of reading them back, since a plugin echoes whatever it is given."""
    unread = ", ".join(name for name in values if name not in PLUGIN_OPTIONS)
    if unread:
        message = f"The CUDA plugin is not known to read {unread}, and may ignore that."
        warn(RuntimeWarning(f"{message} onnxruntime-gpu's own provider confirms its options."))


def _is_taken_by_name(ort: Ort) -> bool:
    return release_of(ort.__version__) >= FIRST_TO_TAKE_THE_PLUGIN_BY_NAME


def _devices(ort: Ort) -> dict[str, object]:
    """By CUDA's number."""
    listed = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else ()
    return {each.ep_options.get("device_id", "0"): each for each in listed if each.ep_name == CUDA}
