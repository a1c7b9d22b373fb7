"""Run ONNX Runtime on the GPU, or get an exception with the cause and the fix."""

from typing import TYPE_CHECKING

from ortboot._errors import FallbackWarning, OrtbootError, SlowModelWarning
from ortboot._version import __version__ as __version__

__all__ = [
    "FallbackWarning",
    "OrtbootError",
    "Plan",
    "Report",
    "SlowModelWarning",
    "create_session",
    "diagnose",
    "is_available",
    "patch",
    "preload",
    "provider_options",
    "providers",
    "require_gpu",
    "resolve",
    "unpatch",
    "warm_up",
]

if TYPE_CHECKING:
    from ortboot._api.diagnose import diagnose
    from ortboot._api.patch import patch, unpatch
    from ortboot._api.preload import preload, resolve
    from ortboot._api.session import (
        create_session,
        is_available,
        provider_options,
        providers,
        require_gpu,
        warm_up,
    )
    from ortboot._doctor.report import Report
    from ortboot._plan.resolution import Plan
else:
    # A program that only calls preload() should not pay for importing the rest.
    _HOMES = {
        "Plan": "ortboot._plan.resolution",
        "Report": "ortboot._doctor.report",
        "create_session": "ortboot._api.session",
        "diagnose": "ortboot._api.diagnose",
        "is_available": "ortboot._api.session",
        "patch": "ortboot._api.patch",
        "preload": "ortboot._api.preload",
        "provider_options": "ortboot._api.session",
        "providers": "ortboot._api.session",
        "require_gpu": "ortboot._api.session",
        "resolve": "ortboot._api.preload",
        "unpatch": "ortboot._api.patch",
        "warm_up": "ortboot._api.session",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ortboot' has no attribute {name!r}")
        home = __import__(_HOMES[name], fromlist=[name])
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
