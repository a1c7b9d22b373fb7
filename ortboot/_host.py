"""This machine and process as one value, so that decisions can be tested on made-up ones."""

from __future__ import annotations

import os
import sys
from typing import Mapping, NamedTuple

from . import _loader

# Stands in front of every fixed system path. Tests point it at a made-up tree.
ROOT = ""


class Host(NamedTuple):
    system: str  # "linux", "windows", or sys.platform on a system without CUDA
    machine: str
    env: Mapping[str, str]
    python_path: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()  # the environment's, then that of the Python it was made from
    executable: str = ""
    bundle: str = ""  # where a frozen app keeps its files
    loaded: tuple[str, ...] = ()  # paths of the libraries in this process
    root: str = ""

    def exists(self, system_path: str) -> bool:
        return os.path.exists(self.root + system_path)

    def read(self, system_path: str) -> str:
        return read_text(self.root + system_path)

    def list(self, system_path: str) -> tuple[str, ...]:
        return list_folder(self.root + system_path)


def current() -> Host:
    if sys.platform == "win32":
        system, machine = "windows", "aarch64" if "ARM64" in sys.version else "x86_64"
    else:
        system, machine = sys.platform, os.uname().machine
    executable = sys.executable or ""
    frozen = getattr(sys, "frozen", False)
    return Host(
        system=system,
        machine=machine,
        env=os.environ,
        python_path=tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)),
        prefixes=(sys.prefix, sys.base_prefix),
        executable=executable,
        bundle=getattr(sys, "_MEIPASS", os.path.dirname(executable)) if frozen else "",
        loaded=_loader.loaded(),
        root=ROOT,
    )


def read_text(path: str) -> str:
    """The start of a file, with undecodable bytes kept as in file names; "" if unreadable."""
    try:
        with open(path, "rb") as file:
            return file.read(1 << 22).decode("utf-8", "surrogateescape")
    except OSError:
        return ""


def list_folder(path: str) -> tuple[str, ...]:
    try:
        return tuple(sorted(os.listdir(path)))
    except (OSError, ValueError):
        return ()


def assigned(path: str, name: str) -> str:
    """The string that a Python file assigns to `name`, without running the file; else ""."""
    for line in read_text(path).splitlines():
        if line.startswith(name) and line[len(name) :].lstrip()[:1] in ("=", ":"):
            return "".join(line.replace("'", '"').split('"')[1:2])
    return ""


def numbers(text: str) -> tuple[int, ...]:
    """Every number in a text, for comparing versions: "v12.4" gives (12, 4)."""
    return tuple(map(int, "".join(c if c in "0123456789" else " " for c in text).split()))
