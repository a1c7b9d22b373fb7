"""This machine and process as one value, so that decisions can be made for a made-up one too."""

from __future__ import annotations

import os
import sys
from typing import Mapping, NamedTuple

from ortboot._binary import SHORTAGES

# Stands in front of every fixed system path. Tests point it at a made-up tree.
ROOT = ""
MAX_FILE_BYTES = 4 * 2**20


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
    torch_is_imported: bool = False

    def in_a_fresh_process(self) -> Host:
        return self._replace(loaded=(), torch_is_imported=False)

    @property
    def is_jetson(self) -> bool:
        return self.exists("/etc/nv_tegra_release")

    @property
    def is_wsl(self) -> bool:
        return "microsoft" in self.read("/proc/sys/kernel/osrelease").lower()

    @property
    def is_container(self) -> bool:
        variables = ("KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES", "container")
        files = ("/.dockerenv", "/run/.containerenv")
        return any(name in self.env for name in variables) or any(map(self.exists, files))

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
    python_path = [absolute_path(entry) for entry in sys.path if isinstance(entry, str)]
    return Host(
        system=system,
        processor=processor,
        env=os.environ,
        python_path=tuple(filter(None, python_path)),
        prefixes=(sys.prefix, sys.base_prefix),
        executable=sys.executable or "",
        bundle=bundle_folder(),
        loaded=loaded,
        root=ROOT,
        torch_is_imported="torch" in sys.modules,
    )


def bundle_folder() -> str:
    """Where a frozen app keeps its files, or "" in any other program."""
    # Nuitka does not set sys.frozen, but gives each module that it has compiled this record.
    is_nuitkas = getattr(globals().get("__compiled__"), "standalone", False)
    if not is_nuitkas and not getattr(sys, "frozen", False):
        return ""
    return getattr(sys, "_MEIPASS", os.path.dirname(sys.executable or ""))


def path_entries(env: Mapping[str, str], variable: str) -> list[str]:
    value = env.get(variable, "")
    if variable == "LD_LIBRARY_PATH":  # glibc takes either separator
        value = value.replace(";", os.pathsep)
    return value.split(os.pathsep) if value else []


def absolute_path(path: str) -> str:
    """Or "" for a relative path, when the working directory has been deleted."""
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        return ""


def read_bytes(path: str) -> bytes:
    """A file, or the start of a large one; nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            # Given a size, read takes that much memory, and /proc/sys refuses so large a buffer.
            is_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            return file.read(MAX_FILE_BYTES) if is_large else file.read()
    except OSError as cause:
        if cause.errno in SHORTAGES:
            raise
        return b""


def read_text(path: str) -> str:
    """The same, with undecodable bytes kept as in file names."""
    return read_bytes(path).decode("utf-8", "surrogateescape")


def list_folder(path: str) -> tuple[str, ...]:
    try:
        return tuple(sorted(os.listdir(path)))
    except (OSError, ValueError) as cause:
        if getattr(cause, "errno", None) in SHORTAGES:
            raise
        return ()


def version_numbers(text: str) -> tuple[int, ...]:
    """Every number in a text, for comparing versions: "v12.4" gives (12, 4)."""
    digits_only = "".join(character if character in "0123456789" else " " for character in text)
    return tuple(int(word) for word in digits_only.split())
