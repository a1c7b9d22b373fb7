"""Reading Python packages without importing them, which for ORT and torch would load CUDA."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any, Mapping

from ortboot._system.host import Host, list_folder, read_text, version_numbers


def attributes(package: str) -> Mapping[str, Any]:
    """What a module holds so far. To ask a lazy one for any attribute would import it."""
    try:
        held: Mapping[str, Any] = object.__getattribute__(sys.modules.get(package), "__dict__")
    except AttributeError:
        return {}
    return held


def locate(package: str) -> str:
    """The folder or file that `import package` would use, or ""."""
    if "__path__" in attributes(package):
        return str(next(iter(attributes(package)["__path__"]), ""))
    if package in sys.modules and type(sys.modules[package]) in (ModuleType, type(None)):
        return ""  # not a package, nor a proxy that will import one
    # What importlib.util.find_spec does, without the cost of importing importlib.util.
    for finder in list(sys.meta_path):
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec:
            folder, file = os.path.split(spec.origin or "")
            if file == "__init__.py":  # Nuitka's finder names no folder
                return str(folder)
            return next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    return ""


def current_version(package: str) -> str:
    """That of the imported module if there is one, or else that of the files."""
    return imported_version(package) or version_on_disk(package)


def imported_version(package: str) -> str:
    return str(attributes(package).get("__version__", ""))


def version_on_disk(package: str) -> str:
    file, name = ("version.py", "version") if package == "numpy" else ("__init__.py", "__version__")
    folder = locate(package)
    return assigned_string(os.path.join(folder, file), name) if folder else ""


def assigned_string(path: str, name: str) -> str:
    """The string that a Python file assigns to `name` at its top level, or ""."""
    for line in read_text(path).splitlines():
        if line.startswith(name) and line[len(name) :].lstrip().startswith(("=", ":")):
            return first_string(line)
    return ""


def first_string(line: str) -> str:
    """The first string literal in a line of Python, or ""."""
    _, _, rest = line.replace("'", '"').partition('"')
    return rest.partition('"')[0]


def metadata_folders(host: Host) -> tuple[str, ...]:
    """The names of the installed packages' records: a quick way to see that they have changed."""
    return tuple(
        os.path.join(site, name)
        for site in host.python_path
        for name in list_folder(site)
        if name.endswith((".dist-info", ".egg-info"))
    )


def torch_site(host: Host) -> str:
    """The folder that holds the torch which this Python would import, or ""."""
    for site in host.python_path:
        if os.path.isdir(os.path.join(site, "torch", "lib")):
            return site
    return ""


def torch_cuda_major(site: str) -> int:
    """The CUDA major of the torch in `site`, or 0 for a CPU build."""
    version = version_numbers(assigned_string(os.path.join(site, "torch", "version.py"), "cuda"))
    return version[0] if version else 0
