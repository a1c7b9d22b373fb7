"""Run ONNX Runtime on the GPU, or get an exception with the cause and the fix."""

from typing import TYPE_CHECKING

from ._errors import FallbackWarning, OrtbootError

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning",
    "OrtbootError",
    "Plan",
    "Report",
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
    from ._doctor import diagnose
    from ._patch import patch, unpatch
    from ._preload import preload, resolve
    from ._report import Report
    from ._resolver import Plan
    from ._session import (
        create_session,
        is_available,
        provider_options,
        providers,
        require_gpu,
        warm_up,
    )
else:
    # A program that only calls preload() should not pay for importing the rest.
    _HOMES = {
        "Plan": "_resolver",
        "Report": "_report",
        "diagnose": "_doctor",
        "patch": "_patch",
        "preload": "_preload",
        "resolve": "_preload",
        "unpatch": "_patch",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'ortboot' has no attribute {name!r}")
        home = __import__(f"ortboot.{_HOMES.get(name, '_session')}", fromlist=[name])
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
