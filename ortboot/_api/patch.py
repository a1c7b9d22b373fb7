"""`patch` and `unpatch`: the same checks for sessions that other libraries create."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, Literal

from ortboot._api import patched
from ortboot._api.explain import ExplainFailures, errors_for
from ortboot._api.fallback import is_allowed
from ortboot._errors import FallbackWarning, warn
from ortboot._libraries.plan import LibraryRequest
from ortboot._ort import redirection
from ortboot._ort.sessions import own_class
from ortboot._process import patching, sessions, state
from ortboot._process.interrupts import undisturbed
from ortboot._process.patching import Hook, PatchSettings

if TYPE_CHECKING:
    from ortboot._gpu.devices import DeviceId
    from ortboot._libraries.plan import Paths, Resolution
    from ortboot._ort.protocols import Ort


def patch(
    device_id: DeviceId | None = None,
    *,
    override_cpu: bool | Callable[[str | None], object] = False,
    provider_options: Any = None,
    fallback: Literal["cpu"] | None = None,
    search_paths: Paths = (),
) -> None:
    """Give every InferenceSession in this process the checks of `create_session`.

    For applications only. `device_id` and `provider_options` override a library's own.
    `override_cpu` also moves sessions that asked for the CPU: all, or those for whose model's
    path it returns true. Workers that are spawned are not patched; `ortboot run` reaches them.
    """
    process = state.current()
    with ExplainFailures():
        may_fall_back = is_allowed(fallback)
        overrides = redirection.overrides_from(
            device_id, provider_options, sessions.release(process)
        )
        wanted = LibraryRequest.from_arguments(search_paths, overrides.cudnn, tensorrt=False)
    with ExplainFailures(wanted):
        ort, loaded = undisturbed(process, lambda: sessions.import_for_any_session(process, wanted))
        _warn_of_problems(loaded, may_fall_back)
        which = override_cpu if callable(override_cpu) else bool(override_cpu)
        settings = PatchSettings(overrides, which, may_fall_back, wanted.search_paths)
        patching.apply(process, settings, _hooks(ort, loaded))


def unpatch() -> None:
    """Undo `patch`. Sessions that exist stay as they are."""
    patching.undo(state.current())


def _warn_of_problems(loaded: Resolution, may_fall_back: bool) -> None:
    """Seeing no CUDA on offer, many libraries would ask for the CPU and never meet the error."""
    if loaded.problems:
        error = errors_for(loaded.problems, loaded.request)[0]
        message = f"Sessions cannot use the GPU: {error}"
        warn(FallbackWarning(message, cause=error) if may_fall_back else RuntimeWarning(message))


def _hooks(ort: Ort, loaded: Resolution) -> list[Hook]:
    """The class is changed, not its name rebound, so as to reach subclasses and earlier imports.

    These two methods lie beneath the constructor and set_providers in every release. They get the
    final arguments, whoever else has wrapped those and with whatever signature.
    """
    kind = own_class(ort)
    hooks = [
        Hook(kind, "_create_inference_session", functools.partial(patched.creating, ort)),
        Hook(kind, "_reset_session", functools.partial(patched.resetting, ort)),
    ]
    if loaded.ort.uses_plugin:
        hooks.append(Hook(ort, "get_available_providers", patched.offering_cuda))
    return hooks
