"""Finding the project that owns an environment, and would undo a change to that alone."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Mapping, NamedTuple

from packaging.utils import canonicalize_name

from ortboot._system.host import Host, absolute_path, is_same_path, read_text
from ortboot._system.packages import Package

LOCKED = re.compile(r'^name = "(.*)"\s+version = "(.*)"', re.MULTILINE)


class Project(NamedTuple):
    tool: str  # This is "uv", "poetry" or "pixi".
    manifest: str
    environment: str = ""  # This is the name that pixi has for the environment.

    @property
    def folder(self) -> str:
        return os.path.dirname(self.manifest)

    @property
    def lock(self) -> str:
        return os.path.join(self.folder, f"{self.tool}.lock")


def find(host: Host, prefix: str, packages: Mapping[str, Package]) -> Project | None:
    """Return the project that owns the environment at a prefix, if there is one."""
    pixi = _pixi_project(prefix)
    if pixi:
        return pixi
    # Poetry writes its name in lower case only for the project's own package.
    by_poetry = {
        (name, package.version)
        for name, package in packages.items()
        if package.installer.startswith("Poetry ")
    }
    # A service may run from anywhere, but has its own code on the path.
    for folder in folders_around(prefix, *host.python_path):
        manifest = os.path.join(folder, "pyproject.toml")
        if not os.path.isfile(manifest):
            continue
        uv, poetry = Project("uv", manifest), Project("poetry", manifest)
        environment = os.path.join(folder, host.env.get("UV_PROJECT_ENVIRONMENT") or ".venv")
        is_uvs = os.path.isfile(uv.lock) and is_same_path(environment, prefix)
        if (by_poetry or not is_uvs) and _poetry_owns(poetry, prefix, by_poetry):
            return poetry
        if is_uvs:
            return uv
    return None


def folders_around(prefix: str, *more: str) -> list[str]:
    """Return the folders above an environment, then the working directory and those above it."""
    starts = filter(None, (os.path.dirname(prefix), absolute_path("."), *more))
    folders = (str(folder) for start in starts for folder in (start, *Path(start).parents))
    return list(dict.fromkeys(folders))


def is_inside(path: str, folder: str) -> bool:
    return any(is_same_path(str(each), folder) for each in (path, *Path(path).parents))


def _poetry_owns(project: Project, prefix: str, by_poetry: set[tuple[str, str]]) -> bool:
    """Return whether Poetry would install a project into the environment at a prefix."""
    if not os.access(project.lock, os.R_OK):
        return False
    digest = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(project.folder))))
    own_name = f"-{base64.urlsafe_b64encode(digest.digest()).decode()[:8]}-py"
    name = os.path.basename(prefix)
    if own_name in name or is_same_path(os.path.join(project.folder, ".venv"), prefix):
        return True
    # Poetry also fills whichever environment is active, as in a container.
    if not by_poetry or name == ".venv" or re.search(r"-[\w-]{8}-py3\.\d+$", name):
        return False
    locked = LOCKED.findall(Path(project.lock).read_text("utf-8", "replace"))
    return by_poetry <= {(canonicalize_name(name), version) for name, version in locked}


def _pixi_project(prefix: str) -> Project | None:
    try:
        record = json.loads(read_text(os.path.join(prefix, "conda-meta", "pixi")))
        folder, name = os.path.split(record["manifest_path"])
        environment = record["environment_name"]
    except (ValueError, LookupError, TypeError):
        return None
    # The record is stale once the workspace has been moved or copied.
    if Path(prefix).parent.parts[-2:] == (".pixi", "envs"):
        folder = str(Path(prefix).parents[2])
    manifest = os.path.join(folder, name)
    return Project("pixi", manifest, environment) if os.path.isfile(manifest) else None
