"""The project that owns this environment, and so would put back whatever is changed only here."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Literal, Mapping, NamedTuple

from packaging.utils import canonicalize_name

from ortboot._system.host import Host, absolute_path, list_folder, read_bytes, read_text
from ortboot._system.packages import Package

PYPROJECT = "pyproject.toml"
# Both uv and Poetry begin each entry so. Parsing a whole lock would take seconds.
LOCKED_PACKAGE = re.compile(r'^name = "(.+)"\r?\nversion = "(.+)"', re.MULTILINE)


class Manifest(NamedTuple):
    """A file in which people declare dependencies."""

    path: str
    content: bytes


class Project(NamedTuple):
    tool: Literal["uv", "poetry", "pixi", "pip"]
    manifests: tuple[Manifest, ...]  # in a workspace the root's, then that of the member in use
    lock: str = ""  # its path
    locked: frozenset[tuple[str, str]] = frozenset()  # names and versions
    environment: str = ""  # which of pixi's this is
    may_be_edited: bool = True  # False for files that are only likely to be this environment's


def find(host: Host, prefix: str, packages: Mapping[str, Package]) -> Project | None:
    pixi = _pixi(prefix)
    if pixi:
        return pixi
    for folder in _likely_folders(host, prefix):
        if not os.path.isfile(os.path.join(folder, PYPROJECT)):
            continue
        uv, poetry = _uv(folder, prefix, host), _poetry(folder, prefix, packages)
        if poetry and (not uv or _installed_by_poetry(packages)):
            return poetry
        if uv:
            return uv
    return None


def requirement_files(prefix: str) -> Project | None:
    """Nothing ties such a file to an environment but that they lie side by side."""
    is_virtual = os.path.isfile(os.path.join(prefix, "pyvenv.cfg"))
    beside = _requirement_files_in(os.path.dirname(prefix)) if is_virtual else ()
    manifests = beside or _requirement_files_in(absolute_path("."))
    return Project("pip", manifests, may_be_edited=bool(beside)) if manifests else None


def _likely_folders(host: Host, prefix: str) -> list[str]:
    """A service may run from anywhere, but has its own code on the path."""
    starts = [os.path.dirname(prefix), absolute_path("."), *host.python_path]
    folders = [str(each) for start in starts if start for each in (start, *Path(start).parents)]
    return list(dict.fromkeys(folders))


def _uv(folder: str, prefix: str, host: Host) -> Project | None:
    # https://docs.astral.sh/uv/concepts/projects/config/#project-environment-path
    environment = os.path.join(folder, host.env.get("UV_PROJECT_ENVIRONMENT") or ".venv")
    lock = os.path.join(folder, "uv.lock")
    if not (_is_same(environment, prefix) and os.path.isfile(lock)):
        return None
    text = _read_whole(lock)
    manifests = [_manifest(folder, PYPROJECT)]
    here = Path(absolute_path(".") or folder)
    for member in (here, *here.parents):
        if Path(folder) in member.parents:
            relative = member.relative_to(folder).as_posix()
            if f'editable = "{relative}"' in text or f'virtual = "{relative}"' in text:
                manifests.append(_manifest(str(member), PYPROJECT))
                break
    return Project("uv", tuple(manifests), lock, _locked(text))


def _poetry(folder: str, prefix: str, packages: Mapping[str, Package]) -> Project | None:
    lock = os.path.join(folder, "poetry.lock")
    if not os.path.isfile(lock):
        return None
    locked, installed = _locked(_read_whole(lock)), _installed_by_poetry(packages)
    is_inside = _is_same(os.path.join(folder, ".venv"), prefix)
    is_named_for_it = f"-{_poetrys_hash(folder)}-py" in os.path.basename(prefix)
    # Poetry also fills whichever environment is active, as in a container.
    was_filled_from_it = bool(installed) and installed <= locked and not _is_anothers(prefix)
    if not (is_inside or is_named_for_it or was_filled_from_it):
        return None
    return Project("poetry", (_manifest(folder, PYPROJECT),), lock, locked)


def _poetrys_hash(folder: str) -> str:
    digest = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(folder)))).digest()
    return base64.urlsafe_b64encode(digest).decode()[:8]


def _is_anothers(prefix: str) -> bool:
    return bool(re.search(r"-[\w-]{8}-py3\.\d+$", prefix)) or os.path.basename(prefix) == ".venv"


def _installed_by_poetry(packages: Mapping[str, Package]) -> set[tuple[str, str]]:
    """Less the project itself, whose installer Poetry writes in lower case."""
    return {
        (name, package.version)
        for name, package in packages.items()
        if package.installer.startswith("Poetry ")
    }


def _pixi(prefix: str) -> Project | None:
    try:
        record = json.loads(read_text(os.path.join(prefix, "conda-meta", "pixi")))
        folder, name = os.path.split(record["manifest_path"])
        environment = record["environment_name"]
    except (ValueError, LookupError, TypeError):
        return None
    # The record is stale once the workspace has been moved or copied.
    if Path(prefix).parent.parts[-2:] == (".pixi", "envs"):
        folder = str(Path(prefix).parents[2])
    if name not in ("pixi.toml", PYPROJECT) or not os.path.isfile(os.path.join(folder, name)):
        return None
    lock = os.path.join(folder, "pixi.lock")
    return Project("pixi", (_manifest(folder, name),), lock, environment=environment)


def _requirement_files_in(folder: str) -> tuple[Manifest, ...]:
    subfolder = os.path.join(folder, "requirements")
    found = [(folder, name) for name in list_folder(folder) if "requirements" in name]
    found += [(subfolder, name) for name in list_folder(subfolder)]
    return tuple(_manifest(*place) for place in found if place[1].endswith(".txt"))


def _manifest(folder: str, name: str) -> Manifest:
    path = os.path.join(folder, name)
    return Manifest(path, read_bytes(path))


def _read_whole(lock: str) -> str:
    try:
        return Path(lock).read_text("utf-8", "replace")
    except PermissionError:
        return ""


def _locked(text: str) -> frozenset[tuple[str, str]]:
    entries = LOCKED_PACKAGE.findall(text)
    return frozenset((canonicalize_name(name), version) for name, version in entries)


def _is_same(one: str, other: str) -> bool:
    return os.path.normcase(os.path.realpath(one)) == os.path.normcase(os.path.realpath(other))
