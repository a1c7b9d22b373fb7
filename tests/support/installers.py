"""A project on which the real pip, uv and Poetry run, with wheels from a loopback index."""

import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import venv
import zipfile
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from . import machine
from .wheel_house import PROGRAMS

# The first target needs CUDA 12, and the second can run CUDA 13.
T4 = ("--gpu", "T4", "--driver", "535")
L4 = ("--gpu", "L4", "--driver", "580")
# These are beginnings of pyproject.toml, to which a test adds its own lines.
HEAD = '[project]\nname = "app"\nversion = "0.1"\nrequires-python = ">=3.11"\n'
APP = HEAD + 'dependencies = ["fastembed", "ortboot"]\n'
POETRY = (
    "[tool.poetry]\npackage-mode = false\n"
    '[tool.poetry.dependencies]\npython = ">=3.11,<3.15"\nortboot = "*"\n'
)
# With this ending, a project builds a package.
BUILT = '\n[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
EXTRAS, GROUPS = "[project.optional-dependencies]\n", "[dependency-groups]\n"
CPU_AND_GPU = EXTRAS + 'cpu = ["onnxruntime"]\ngpu = ["onnxruntime-gpu"]\n'
LINUX = {
    "sys_platform": "linux",
    "platform_system": "Linux",
    "os_name": "posix",
    "platform_machine": "x86_64",
}
WINDOWS = {
    "sys_platform": "win32",
    "platform_system": "Windows",
    "os_name": "nt",
    "platform_machine": "AMD64",
}
MAC = {
    "sys_platform": "darwin",
    "platform_system": "Darwin",
    "os_name": "posix",
    "platform_machine": "arm64",
}
TIMEOUT_SECONDS = 180


class Finished(NamedTuple):
    """A command's exit status, and its stdout and stderr together."""

    returncode: int
    out: str


class Project:
    """A folder with its own environment, whose installers can reach only the loopback index.

    The folder's parent belongs to the project too. It has the user's home, with the installers'
    caches, and `bin`, which comes first on the path.

    Attributes:
        home: The project's folder.
        index: The index that pip and uv are set to use.
        python: The interpreter of the environment.
        env: All the variables that a command gets.
    """

    def __init__(self, home, index, wheel_folders, shared_cache):
        self.home, self.index = Path(home), index
        self.python = self.home / ".venv/bin/python"
        self._wheel_folders, self._shared_cache = wheel_folders, shared_cache
        self._processes = []
        self._bin, user, root = (self.home.with_name(name) for name in ("bin", "user", "root"))
        for folder in (self.home, self._bin, user, root):
            folder.mkdir(parents=True)
        (self._bin / "uv").symlink_to(machine.uv())
        # uv and Poetry look for this when they have to create an environment.
        (self._bin / "python3").symlink_to(sys._base_executable)
        proxy = f"http://{index.address}"
        self.env = {
            "PATH": f"{self._bin}:/usr/bin:/bin",
            "HOME": str(user),
            "LANG": "C.UTF-8",
            "ORT_DISABLE_TELEMETRY": "1",
            "PROJECT_SYSTEM_ROOT": str(root),  # See programs/prepare_ortboot.py.
            "http_proxy": proxy,
            "https_proxy": proxy,
            "no_proxy": "127.0.0.1",
            "UV_INDEX_URL": index.url,
            "UV_HTTP_RETRIES": "0",
            "UV_PYTHON_DOWNLOADS": "never",
            "PIP_INDEX_URL": index.url,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_RETRIES": "0",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_COMPILE": "0",
            "PIP_PROGRESS_BAR": "off",
            "PYTHONWARNINGS": "ignore:Skip installing",  # Poetry says so of each .pyc in a wheel.
            "POETRY_KEYRING_ENABLED": "false",
            "POETRY_VIRTUALENVS_IN_PROJECT": "true",
        }

    def write(self, name, content):
        """Write bytes as they are, or text without its indentation, and return the path."""
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if b'build-backend = "backend"' in content:
            shutil.copy(PROGRAMS / "backend.py", path.parent)
        return path

    def read(self, name="pyproject.toml"):
        return (self.home / name).read_text()

    def venv(self, name=".venv"):
        """Have uv create an empty environment."""
        command = ("uv", "venv", "-q", "--no-project", "--python", sys._base_executable, name)
        self.sh(*command, UV_CACHE_DIR=self._shared_cache)
        return self

    def with_pip(self, *requirements, venv_name=".venv", installer="pip"):
        """Create an environment that looks as if pip had installed itself, ortboot and more."""
        self.python = self.home / venv_name / "bin/python"
        venv.create(self.home / venv_name, symlinks=True)
        # uv does the work, in a tenth of the time. It copies, so that a test may damage a file.
        links = [f"--find-links={folder}" for folder in self._wheel_folders]
        install = ("uv", "pip", "install", "-q", "--link-mode=copy", "--python", self.python)
        self.sh(*install, *links, "pip", "ortboot", *requirements, UV_CACHE_DIR=self._shared_cache)
        for path in self.site.glob("*.dist-info/INSTALLER"):
            path.write_text(f"{installer}\n")
        return self

    def with_uv(self, pyproject, *flags):
        """Write pyproject.toml, and run `uv sync` with the flags."""
        self.write("pyproject.toml", pyproject)
        self.venv().sh("uv", "sync", "-q", *flags)
        return self

    def with_uv_workspace(self, *requirements):
        """Set up a workspace whose root depends only on the member `lib`, which has these needs."""
        needs = f"dependencies = {json.dumps(requirements)}\n[tool.uv]\npackage = false\n"
        self.write("lib/pyproject.toml", HEAD.replace("app", "lib") + needs)
        return self.with_uv(
            HEAD + 'dependencies = ["lib"]\n'
            '[tool.uv.sources]\nlib = {workspace = true}\n[tool.uv.workspace]\nmembers = ["lib"]\n'
        )

    def with_poetry(self, pyproject, *flags):
        """Write pyproject.toml with the index as its only source, and run `poetry install`."""
        source = f'\n[[tool.poetry.source]]\nname = "local"\nurl = "{self.index.url}"\n'
        self.write("pyproject.toml", textwrap.dedent(pyproject) + source)
        # Poetry's own environments have pip too. It would leave out the bytecode in the wheels.
        self.with_pip(installer="Poetry").add_poetry().sh("poetry", "install", "--no-root", *flags)
        return self

    def add_poetry(self):
        """Put Poetry on the path. The test needs the marker `poetry`."""
        (self._bin / "poetry").symlink_to(machine.tool("poetry"))
        return self

    def pretend_pixi(self, packages):
        """Put a program on the path that answers as pixi would, with these packages in its lock."""
        solver = machine.REPO / "tests/fix/programs/solver.py"
        wrapper = self._bin / "pixi"
        wrapper.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{solver}" "$@"\n')
        wrapper.chmod(0o755)
        self.env.update(SOLVER_LOG=os.devnull, SOLVER_OUTPUT=json.dumps(packages))

    def before_uv(self, hook):
        """Have a line of shell run before each later call of uv, with that call's arguments."""
        wrapper = self._bin / "uv"
        wrapper.unlink()
        wrapper.write_text(f'#!/bin/sh\n{hook}\nexec "{machine.uv()}" "$@"\n')
        wrapper.chmod(0o755)

    def start(self, *command, cwd=".", **env):
        """Start a command in a process group of its own, with more variables if they are given."""
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=self.home / cwd,
            env={name: str(value) for name, value in {**self.env, **env}.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def finish(self, process):
        """Wait for a process that `start` returned. pytest shows its output if the test fails."""
        out, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        print("$", *process.args, f"\n{out}[exit status {process.returncode}]")
        return Finished(process.returncode, out)

    def sh(self, *command, ok=True, **options):
        """Run a command, which has to succeed unless `ok` is false."""
        done = self.finish(self.start(*command, **options))
        assert not ok or done.returncode == 0, f"{command} failed:\n{done.out}"
        return done

    def ortboot(self, *arguments, **options):
        """Run the environment's ortboot, which may fail."""
        return self.sh(self.python, "-m", "ortboot", *arguments, ok=False, **options)

    def fix(self, *arguments, **options):
        """Run `ortboot fix --yes` with the arguments, or for a T4 if there are none."""
        return self.ortboot("fix", "--yes", *(arguments or T4), **options)

    def plan(self, *arguments):
        """Return the JSON report of a dry run for a T4."""
        out = self.ortboot("fix", "--dry-run", "--json", *T4, *arguments).out
        return json.JSONDecoder().raw_decode(out, out.index("{\n"))[0]

    def interrupt_at(self, words, *arguments, signal_number=signal.SIGINT):
        """Run `fix`, and press Ctrl-C when it announces a command that contains the words."""
        process = self.start(self.python, "-m", "ortboot", "fix", "--yes", *(arguments or T4))
        for line in process.stdout:
            print(line, end="")
            if line.startswith("> ") and words in line:
                os.killpg(process.pid, signal_number)  # A terminal signals the whole group.
                return self.finish(process)
        raise AssertionError(f"fix ran no command with {words!r} in it")

    def pip_install(self, *arguments):
        """Run the environment's `pip install`, which may fail."""
        return self.sh(self.python, "-m", "pip", "install", "-q", *arguments, ok=False)

    @property
    def site(self):
        """The environment's site-packages."""
        (site,) = self.python.parents[1].glob("lib/*/site-packages")
        return site

    def providers(self):
        """Return the names of ONNX Runtime's providers in one string, or why there are none."""
        return self.sh(self.python, PROGRAMS / "show_providers.py", ok=False).out.splitlines()[-1]

    def installed(self):
        """Return the version of each installed package, by name."""
        stems = (path.stem.rsplit("-", 1) for path in self.site.glob("*.dist-info"))
        return {name.replace("_", "-"): version for name, version in stems}

    def real_orts(self):
        """Return the names of the installed wheels of ONNX Runtime, less any stand-in."""
        return real_orts(self.installed())

    def sync_afresh(self, *flags):
        """Delete the environment, and have uv install it again from the lock as it is."""
        shutil.rmtree(self.home / ".venv")
        self.venv().sh("uv", "sync", "-q", "--locked", *flags)
        return self

    def exported(self, *flags):
        """Return uv's own list of what an install with some flags gets, or None if it refuses."""
        quiet = ("-q", "--no-hashes", "--no-header", "--no-emit-workspace")
        done = self.sh("uv", "export", "--frozen", *quiet, *flags, ok=False)
        lines = (line for line in done.out.splitlines() if line[:1].isalpha())  # Others are paths.
        return None if done.returncode else [*map(Requirement, lines)]

    def published(self, folder="."):
        """Build a package of the project, and return its METADATA."""
        built = self.home.with_name("built")
        shutil.rmtree(built, ignore_errors=True)
        self.sh("uv", "build", "-q", "--wheel", "--out-dir", built, folder)
        with zipfile.ZipFile(*built.glob("*.whl")) as wheel:
            return wheel.read(next(name for name in wheel.namelist() if "METADATA" in name))

    def own_files(self):
        """Return the content of each file that would be committed."""
        paths = (path.relative_to(self.home) for path in self.home.rglob("*") if path.is_file())
        paths = (path for path in paths if not {".venv", "__pycache__"} & {*path.parts})
        return {str(path): (self.home / path).read_bytes() for path in paths}

    def close(self):
        """End any command that a failed test has left running."""
        for process in self._processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            process.stdout.close()


def real_orts(versions):
    return sorted(name for name in versions if "onnxruntime" in name and "+" not in versions[name])


def on(machine, requirements, python="3.11"):
    """Return the version that each of some exported requirements gives a machine."""
    values = {**machine, "python_version": python, "python_full_version": f"{python}.9"}
    applying = (each for each in requirements if not each.marker or each.marker.evaluate(values))
    return {each.name: str(each.specifier).lstrip("=") for each in applying}


def written(report):
    """Return the content of all the files that a JSON plan would write."""
    return b"".join(base64.b64decode(step.get("base64") or "") for step in report["steps"])
