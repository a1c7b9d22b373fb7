"""Imported at start-up by every Python that `ortboot run` starts, directly or not."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_ABOVE_THE_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


class _SaySoOnImport:
    """Finds no module. Most Pythons that cannot be patched never use ONNX Runtime."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "onnxruntime" and self._reason:
            print(f"ortboot: {sys.executable!r} is not patched: {self._reason}", file=sys.stderr)
            self._reason = ""


def _import_ortboot() -> None:
    """Our own environment gets this very copy, though it be only a checkout or a zipapp."""
    if os.environ.get("ORTBOOT_RUN_PREFIX") == sys.prefix:
        sys.path.insert(0, _ABOVE_THE_PACKAGE)
        try:
            __import__("ortboot")
        finally:
            del sys.path[0]


def _activate() -> None:
    try:
        _import_ortboot()
        from ortboot._run.hook import activate
    except ImportError as cause:
        sys.meta_path.insert(0, _SaySoOnImport(f"{cause}. Install ortboot for that Python."))
    else:
        activate()


if __name__ == "sitecustomize":
    # Step aside for the environment's own sitecustomize, which this file hides.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _self = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as _cause:
        if _cause.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _self)
        if "ORTBOOT_RUN" in os.environ:
            _activate()
