"""This machine and process as one value, so that decisions can be made for a made-up one too."""

from __future__ import annotations

import os
import sys
from typing import Mapping, NamedTuple

# Stands in front of every fixed system path. Tests point it at a made-up tree.
ROOT = ""
LONGEST_TEXT = 4 * 2**20


class Host(NamedTuple):
    system: str  # "linux", "windows", or sys.platform on a system without CUDA
    processor: str
    env: Mapping[str, str]
    python_path: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()  # the environment's, then that of the Python it was made from
    executable: str = ""
    bundle: str = ""  # where a frozen app keeps its files
    loaded: tuple[str, ...] = ()  # paths of the libraries in this process
    root: str = ""

    @property
    def is_jetson(self) -> bool:
        return self.exists("/etc/nv_tegra_release")

    @property
    def system32(self) -> str:
        return os.path.join(self.env.get("SYSTEMROOT", "C:\\Windows"), "System32")

    def exists(self, system_path: str) -> bool:
        return os.path.exists(self.root + system_path)

    def read(self, system_path: str) -> str:
        return read_text(self.root + system_path)

    def list(self, system_path: str) -> tuple[str, ...]:
        return list_folder(self.root + system_path)


def current_host(loaded: tuple[str, ...]) -> Host:
    if sys.platform == "win32":
        system = "windows"
        processor = "aarch64" if "ARM64" in sys.version else "x86_64"
    else:
        system = sys.platform
        processor = os.uname().machine
    executable = sys.executable or ""
    frozen = getattr(sys, "frozen", False)
    return Host(
        system=system,
        processor=processor,
        env=os.environ,
        python_path=tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)),
        prefixes=(sys.prefix, sys.base_prefix),
        executable=executable,
        bundle=getattr(sys, "_MEIPASS", os.path.dirname(executable)) if frozen else "",
        loaded=loaded,
        root=ROOT,
    )


def path_entries(env: Mapping[str, str], variable: str) -> list[str]:
    value = env.get(variable, "")
    return value.split(os.pathsep) if value else []


def read_text(path: str) -> str:
    """The start of a file, with undecodable bytes kept as in file names; "" if unreadable."""
    try:
        with open(path, "rb") as file:
            return file.read(LONGEST_TEXT).decode("utf-8", "surrogateescape")
    except OSError:
        return ""


def list_folder(path: str) -> tuple[str, ...]:
    try:
        return tuple(sorted(os.listdir(path)))
    except (OSError, ValueError):
        return ()


def numbers(text: str) -> tuple[int, ...]:
    """Every number in a text, for comparing versions: "v12.4" gives (12, 4)."""
    digits_only = "".join(character if character in "0123456789" else " " for character in text)
    return tuple(int(word) for word in digits_only.split())
