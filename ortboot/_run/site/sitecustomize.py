"""The start-up hook of every Python that `ortboot run` starts, directly or not.

That Python may belong to another environment, with another release of ortboot or with none. So this
file has to work without ortboot, and then says that the Python is not patched.
"""

import json
import os
import sys

_THIS_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(_THIS_FOLDER)))
_UNREADABLE = "ORTBOOT_RUN cannot be read. Another release of ortboot may have set it."


def _report_not_patched(reason: str) -> None:
    print(f"ortboot: {sys.executable!r} is not patched: {reason}", file=sys.stderr)


class _ReportOnImport:
    """An import finder that finds nothing, but reports once if onnxruntime is imported.

    Most Pythons that have no ortboot never use ONNX Runtime, and their users need not be told.
    """

    def __init__(self, reason: str) -> None:
        self._reason = reason
        self._has_reported = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "onnxruntime" and not self._has_reported:
            self._has_reported = True
            _report_not_patched(self._reason)


def _import_hidden_sitecustomize() -> None:
    """Import the environment's own sitecustomize, which this file hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _THIS_FOLDER]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        # The import that is running this file fails unless it finds a module under that name.
        sys.modules.setdefault("sitecustomize", this_module)


def _import_this_ortboot() -> None:
    """Import the copy of ortboot that holds this file, which may be a checkout or a zipapp."""
    sys.path.insert(0, _PACKAGE_PARENT)
    try:
        __import__("ortboot")
    finally:
        del sys.path[0]


def _activate(variable: str) -> None:
    """Activate the hook with the value of ORTBOOT_RUN, or report why that cannot be done."""
    try:
        value = json.loads(variable)
        prefix, fields = value["prefix"], value["settings"]
    except (ValueError, TypeError, KeyError):
        _report_not_patched(_UNREADABLE)
        return

    try:
        if prefix == sys.prefix:  # The Python of any other environment uses its own ortboot.
            _import_this_ortboot()
        from ortboot._run.hook import Settings, activate
    except ImportError as error:
        sys.meta_path.insert(0, _ReportOnImport(f"{error}. Install ortboot for that Python."))
        return

    try:
        settings = Settings(**fields)
    except TypeError:
        _report_not_patched(_UNREADABLE)
        return
    activate(settings)


# A tool that walks the package imports this file under its full name, which must do nothing.
if __name__ == "sitecustomize":
    try:
        _import_hidden_sitecustomize()
    finally:
        if "ORTBOOT_RUN" in os.environ:
            _activate(os.environ["ORTBOOT_RUN"])
