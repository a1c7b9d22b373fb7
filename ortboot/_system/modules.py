"""Reading Python packages without importing them, which for ORT and torch would load CUDA."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any, Mapping

from ortboot._system.host import Host, list_folder, read_text, version_numbers


def attributes(package: str) -> Mapping[str, Any]:
    """Return the namespace of an imported module, or an empty one if it is not imported.

    This bypasses the module's own attribute look-up, which would make a lazy module import itself.
    """
    try:
        namespace: Mapping[str, Any] = object.__getattribute__(sys.modules.get(package), "__dict__")
    except AttributeError:
        return {}
    return namespace


def locate(package: str) -> str:
    """Return the folder or file that `import package` would use, or "" if there is none."""
    if "__path__" in attributes(package):
        return str(next(iter(attributes(package)["__path__"]), ""))
    if package in sys.modules and type(sys.modules[package]) in (ModuleType, type(None)):
        return ""  # It is neither a package nor a proxy that will import one.
    # This does what importlib.util.find_spec does, without the cost of importing importlib.util.
    for finder in list(sys.meta_path):
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec:
            folder, file = os.path.split(spec.origin or "")
            if file == "__init__.py":  # Nuitka's finder gives no search locations.
                return str(folder)
            return next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    return ""


def current_version(package: str) -> str:
    """Return the version of a package as it is imported, or else as it is on disk, or ""."""
    return imported_version(package) or version_on_disk(package)


def imported_version(package: str) -> str:
    """Return the `__version__` of a package that is already imported, or ""."""
    return str(attributes(package).get("__version__", ""))


def version_on_disk(package: str) -> str:
    """Return the version that a package's source files state, or ""."""
    folder = locate(package)
    if not folder:
        return ""
    if package == "numpy":
        return assigned_string(os.path.join(folder, "version.py"), "version")
    return assigned_string(os.path.join(folder, "__init__.py"), "__version__")


def assigned_string(path: str, name: str) -> str:
    """Return the string that a Python file assigns to `name` at its top level, or ""."""
    for line in read_text(path).splitlines():
        if line.startswith(name) and line[len(name) :].lstrip().startswith(("=", ":")):
            return first_string(line)
    return ""


def first_string(line: str) -> str:
    """Return the content of the first string literal in a line of Python, or ""."""
    _, _, rest = line.replace("'", '"').partition('"')
    return rest.partition('"')[0]


def metadata_folders(host: Host) -> tuple[str, ...]:
    """Return the path of each installed package's metadata, which has the version in its name.

    Comparing two results is a quick way to notice that packages have been changed.
    """
    return tuple(
        os.path.join(site, name)
        for site in host.python_path
        for name in list_folder(site)
        if name.endswith((".dist-info", ".egg-info"))
    )


def torch_site(host: Host) -> str:
    """Return the sys.path entry that holds the torch which this Python would import, or ""."""
    for site in host.python_path:
        if os.path.isdir(os.path.join(site, "torch", "lib")):
            return site
    return ""


def torch_cuda_major(site: str) -> int:
    """Return the CUDA major of the torch in `site`, or 0 for a CPU build."""
    version = version_numbers(assigned_string(os.path.join(site, "torch", "version.py"), "cuda"))
    return version[0] if version else 0
