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
    from ortboot._api.providers import provider_options, providers
    from ortboot._api.session import create_session, is_available, require_gpu, warm_up
    from ortboot._doctor.report import Report
    from ortboot._libraries.plan import Plan
else:
    # A program that only calls preload() should not pay for importing the rest. Each import is a
    # statement, because Nuitka and PyInstaller bundle only what they see imported.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'ortboot' has no attribute {name!r}")
        if name in ("preload", "resolve", "Plan"):
            import ortboot._api.preload as home
        elif name in ("providers", "provider_options"):
            import ortboot._api.providers as home
        elif name in ("patch", "unpatch"):
            import ortboot._api.patch as home
        elif name in ("diagnose", "Report"):
            import ortboot._api.diagnose as home
        else:
            import ortboot._api.session as home
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]

    def _for_nuitka() -> None:
        """Never called. Nuitka adds the libraries of NVIDIA's wheels only if it sees this."""
        import nvidia  # noqa: F401
