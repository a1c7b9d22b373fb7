"""A description of this machine and process, and tolerant ways to read its files.

The rest of ortboot decides from a `Host` and not from global state, so it can also decide for a
machine that a test has made up.

The readers return nothing for a file that is absent or unreadable. They do raise OSError when the
process is out of descriptors or memory, because that says nothing about the file.
"""

from __future__ import annotations

import os
import sys
from typing import Mapping, NamedTuple

from ortboot._binary import RESOURCE_ERRNOS

# This is put in front of every fixed system path, so that tests can point it at a made-up tree.
ROOT = ""
ORTBOOT_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
MAX_FILE_BYTES = 4 * 2**20


class Host(NamedTuple):
    """The facts about a machine and a Python process that decide where libraries are found.

    Attributes:
        system: "linux" or "windows", or the value of sys.platform on a system without CUDA.
        processor: The architecture, such as "x86_64" or "aarch64".
        env: The environment variables.
        python_path: The entries of sys.path, as absolute paths.
        user_site: The folder of `pip install --user`, which need not be in `python_path`.
        prefixes: The environment's prefix, and then that of the Python it was made from.
        executable: The path of the interpreter.
        bundle: The folder in which a frozen app keeps its files, or "" in any other program.
        loaded: The paths of the shared libraries in the process.
        root: A prefix for fixed system paths such as /proc. It is empty outside tests.
        torch_is_imported: Whether the process has imported torch.
    """

    system: str
    processor: str
    env: Mapping[str, str]
    python_path: tuple[str, ...] = ()
    user_site: str = ""
    prefixes: tuple[str, ...] = ()
    executable: str = ""
    bundle: str = ""
    loaded: tuple[str, ...] = ()
    root: str = ""
    torch_is_imported: bool = False

    def in_a_fresh_process(self) -> Host:
        """Return this host as a new process would see it, with nothing loaded or imported."""
        return self._replace(loaded=(), torch_is_imported=False)

    def find_loaded(self, name: str) -> str:
        """Return the path of the loaded library that has this file name, or "" if there is none."""
        name = name.lower()
        for path in self.loaded:
            # A process may have hundreds of libraries, so the cheap test comes first.
            if name in path.lower():
                # A library that was loaded through a link is listed under the name of the link's
                # target, such as libcudnn.so.9.1.0 for libcudnn.so.9.
                loaded_name = os.path.basename(path).lower()
                if loaded_name == name or loaded_name.startswith(name + "."):
                    return path
        return ""

    @property
    def is_jetson(self) -> bool:
        return self.exists("/etc/nv_tegra_release")

    @property
    def is_wsl(self) -> bool:
        """Whether this is Linux running under Windows."""
        return "microsoft" in self.read("/proc/sys/kernel/osrelease").lower()

    @property
    def is_container(self) -> bool:
        """Whether there is any sign of Docker, Podman or Kubernetes."""
        variables = ("KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES", "container")
        files = ("/.dockerenv", "/run/.containerenv")
        return any(name in self.env for name in variables) or any(map(self.exists, files))

    @property
    def system32(self) -> str:
        return os.path.join(self.env.get("SYSTEMROOT", "C:\\Windows"), "System32")

    def exists(self, system_path: str) -> bool:
        """Return whether a fixed system path, such as /dev/dxg, exists."""
        return os.path.exists(self.root + system_path)

    def read(self, system_path: str) -> str:
        """Return the text of the file at a fixed system path, or "" if it cannot be read."""
        return read_text(self.root + system_path)

    def list(self, system_path: str, prefix: str = "") -> tuple[str, ...]:
        """Return the sorted names that start with a prefix in the folder at a fixed system path."""
        return list_folder(self.root + system_path, prefix)


def current_host(loaded: tuple[str, ...]) -> Host:
    """Describe this process, given the paths of the libraries that it has loaded."""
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
        user_site=getattr(sys.modules.get("site"), "USER_SITE", None) or "",
        prefixes=(sys.prefix, sys.base_prefix),
        executable=sys.executable or "",
        bundle=bundle_folder(),
        loaded=loaded,
        root=ROOT,
        torch_is_imported="torch" in sys.modules,
    )


def bundle_folder() -> str:
    """Return the folder in which a frozen app keeps its files, or "" in any other program."""
    # Nuitka does not set sys.frozen, but gives each module that it has compiled this record.
    is_nuitka_app = getattr(globals().get("__compiled__"), "standalone", False)
    if not is_nuitka_app and not getattr(sys, "frozen", False):
        return ""
    return getattr(sys, "_MEIPASS", os.path.dirname(sys.executable or ""))


def path_entries(env: Mapping[str, str], variable: str) -> list[str]:
    """Return the entries of a variable such as PATH, including any that are empty."""
    value = env.get(variable, "")
    if variable == "LD_LIBRARY_PATH":
        # glibc accepts a semicolon as well as a colon.
        value = value.replace(";", os.pathsep)
    return value.split(os.pathsep) if value else []


def absolute_path(path: str) -> str:
    """Return a path made absolute, or "" if it is relative and the working directory is gone."""
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        return ""


def is_same_path(one: str, other: str) -> bool:
    """Return whether two paths lead to one place, however they are spelt. Neither need exist."""
    return os.path.normcase(os.path.realpath(one)) == os.path.normcase(os.path.realpath(other))


def venv_settings(prefix: str) -> dict[str, str]:
    """Return the settings of a virtual environment. Any other environment has none."""
    lines = read_text(os.path.join(prefix, "pyvenv.cfg")).splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}


def lasting_prefix(host: Host) -> str:
    """Return the environment's prefix. `uv run --with` lays a temporary one over the real one."""
    return venv_settings(host.prefixes[0]).get("extends-environment") or host.prefixes[0]


def read_bytes(path: str) -> bytes:
    """Return the content of a file up to MAX_FILE_BYTES, or b"" if it cannot be read."""
    try:
        with open(path, "rb") as file:
            # read(size) allocates that much at once, and /proc/sys refuses so large a buffer.
            is_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            return file.read(MAX_FILE_BYTES) if is_large else file.read()
    except OSError as cause:
        if cause.errno in RESOURCE_ERRNOS:
            raise
        return b""


def read_text(path: str) -> str:
    """Return `read_bytes` as UTF-8 text, with undecodable bytes kept as they are in file names."""
    return read_bytes(path).decode("utf-8", "surrogateescape")


def list_folder(path: str, prefix: str | tuple[str, ...] = "") -> tuple[str, ...]:
    """Return the sorted names in a folder that start with a prefix, or () if it is unreadable."""
    try:
        return tuple(sorted(name for name in os.listdir(path) if name.startswith(prefix)))
    except (OSError, ValueError) as cause:
        if getattr(cause, "errno", None) in RESOURCE_ERRNOS:
            raise
        return ()


def version_numbers(text: str) -> tuple[int, ...]:
    """Return every number in a text, for comparing versions. "v12.4" gives (12, 4)."""
    digits_only = "".join(character if character in "0123456789" else " " for character in text)
    return tuple(int(word) for word in digits_only.split())


def dotted(version: tuple[int, ...]) -> str:
    """Return the text of a version. (12, 4) gives "12.4"."""
    return ".".join(map(str, version))
