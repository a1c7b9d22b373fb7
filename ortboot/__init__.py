"""Run ONNX Runtime on the GPU, or get an exception with the cause and the fix.

    session = ortboot.create_session("model.onnx")

`preload` only loads NVIDIA's libraries, `patch` serves sessions that other libraries create, and
`diagnose` reports all that is wrong. Importing this package loads and starts nothing.
"""

from typing import TYPE_CHECKING

from ortboot._errors import ErrorCode, FallbackWarning, OrtbootError, SlowModelWarning
from ortboot._version import __version__ as __version__

__all__ = [
    "Device",
    "ErrorCode",
    "FallbackWarning",
    "OrtbootError",
    "Plan",
    "ProviderOptions",
    "Report",
    "SlowModelWarning",
    "create_session",
    "diagnose",
    "is_available",
    "patch",
    "preload",
    "provider_options",
    "providers",
    "release_memory",
    "require_gpu",
    "resolve",
    "unpatch",
    "warm_up",
]

if TYPE_CHECKING:
    from ortboot._api import (
        create_session,
        diagnose,
        is_available,
        preload,
        provider_options,
        providers,
        release_memory,
        require_gpu,
        resolve,
        warm_up,
    )
    from ortboot._doctor.report import Report
    from ortboot._libraries.plan import Plan
    from ortboot._patch.wrappers import patch, unpatch
    from ortboot._types import Device, ProviderOptions
else:
    # A program should not pay for importing what it does not use. Each import is a statement,
    # because Nuitka and PyInstaller bundle only what they see imported.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'ortboot' has no attribute {name!r}")
        if name in ("patch", "unpatch"):
            import ortboot._patch.wrappers as module
        elif name in ("Device", "ProviderOptions"):
            import ortboot._types as module
        elif name == "Report":
            import ortboot._doctor.report as module
        else:
            import ortboot._api as module
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]

    def _for_nuitka() -> None:
        """Make Nuitka bundle the libraries of NVIDIA's wheels. This is never called."""
        import nvidia  # noqa: F401
