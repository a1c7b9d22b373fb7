"""Reading Python packages without importing them, which for ORT and torch would load CUDA."""

from __future__ import annotations

import os
import sys

from ortboot._machine.host import Host, numbers, read_text


def locate(package: str) -> str:
    """The folder or file that `import package` would use, or ""."""
    if package in sys.modules:
        return str(next(iter(getattr(sys.modules[package], "__path__", ())), ""))
    # What importlib.util.find_spec does, without the cost of importing importlib.util.
    for finder in list(sys.meta_path):
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec:
            return next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    return ""


def version_of(package: str, file: str = "__init__.py", name: str = "__version__") -> str:
    imported = getattr(sys.modules.get(package), "__version__", "")
    if imported:
        return str(imported)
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


def torch_site(host: Host) -> str:
    """The folder that holds the torch which this Python would import, or ""."""
    for site in host.python_path:
        if os.path.isdir(os.path.join(site, "torch", "lib")):
            return site
    return ""


def torch_cuda(site: str) -> int:
    """The CUDA major of the torch in `site`, or 0 for a CPU build."""
    version = numbers(assigned_string(os.path.join(site, "torch", "version.py"), "cuda"))
    return version[0] if version else 0
