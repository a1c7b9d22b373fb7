"""A Windows CPython under Wine, from conda-forge. Wine is not Windows; the manual says so."""

import ctypes
import functools
import os
import shutil
import subprocess
from pathlib import Path

import ortboot

from . import machine
from .process import Environment

VERSION = "3.11"
HOME = machine.CACHE / "wine"
TOOLS = ("wine", "micromamba", "x86_64-w64-mingw32-gcc")
MICROSOFTS = (
    "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait"
)
ENV = {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEARCH": "win64",
    "WINEDEBUG": "-all",
    # No downloads, menus or crash dialogs. Microsoft's runtimes first: NumPy 2 aborts on Wine's.
    "WINEDLLOVERRIDES": f"mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;{MICROSOFTS}=n,b",
}


def missing_tools():
    return [tool for tool in TOOLS if not shutil.which(tool)]


def spelt(path):
    """Return a Linux path as Windows programs under Wine spell it."""
    return "Z:" + str(path).replace("/", "\\")


def _quietly(*command):
    """Run a command with no pipes, which Wine's services would hold open after its end."""
    nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.run(command, env={**os.environ, **ENV}, **nowhere).returncode


@functools.lru_cache(maxsize=None)
def python():
    """Return the path of python.exe, after installing it and setting Wine up if need be."""
    with machine.lock("wine"):
        HOME.mkdir(exist_ok=True)
        if not (HOME / "ready").exists():
            shutil.rmtree(HOME / "python", ignore_errors=True)
            machine.conda(HOME / "python", "--platform", "win-64", f"python={VERSION}")
            # Packages in Linux's layout would be confused with "Lib", and this is to be no conda.
            for name in ("lib", "bin", "conda-meta"):
                shutil.rmtree(HOME / "python" / name, ignore_errors=True)
            assert _quietly("wine", "wineboot", "--init") == 0
            assert _quietly("wine", "winecfg", "-v", "win10") == 0
            _quietly("wineserver", "--wait")
            (HOME / "ready").touch()
    return HOME / "python" / "python.exe"


class Windows(Environment):
    """A Windows CPython with a folder of packages of its own."""

    wrapper = ("wine",)

    def __init__(self, home):
        super().__init__(home, python())
        self.site = self.home / "site"
        self.site.mkdir()
        self.env.update(ENV, PYTHONPATH=f"{spelt(self.site)};{spelt(machine.REPO)}")
        self.env["ORTBOOT_TIMEOUT"] = "120"

    def command(self, *words, **env):
        if _quietly("wineserver", "--persistent=20") == 0:
            _quietly("wine", "cmd", "/c", "exit")
        return super().command(*words, **env)

    def install(self, *requirements):
        """Install Windows wheels."""
        platform = ["--python-platform", "windows", "--python-version", VERSION]
        machine.install(*platform, "--target", self.site, "packaging", *requirements)
        return self

    def preload(self, arguments=None, before=None, **env):
        """Do as Environment.preload does, and return the paths as Linux spells them."""

        def program():
            if before:
                before()
            libraries = ortboot.preload(**(arguments or {})).libraries
            assert all(ctypes.windll.kernel32.GetModuleHandleW(each.path) for each in libraries)
            return libraries

        return {
            name: (Path(path[2:].replace("\\", "/")), source)
            for name, path, source in self.run(program, **env)
        }
