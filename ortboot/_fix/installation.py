"""All that a fix has to take into account, apart from the target: above all, who installs here."""

from __future__ import annotations

import os
import shutil
import sysconfig
from typing import Iterable, Literal, Mapping, NamedTuple

from packaging.requirements import Requirement

from ortboot._data import releases
from ortboot._fix import projects
from ortboot._fix.projects import Project
from ortboot._system import modules
from ortboot._system.host import Host, list_folder, read_text
from ortboot._system.ort_install import OrtInstall
from ortboot._system.packages import Package, dependents_of

CONDA_PROGRAMS = ("conda", "mamba", "micromamba")
# Where each program tells its children how to find it, for when it is not on the path.
PROGRAM_VARIABLES = {
    "uv": "UV",
    "pixi": "PIXI_EXE",
    "conda": "CONDA_EXE",
    "micromamba": "MAMBA_EXE",
}
NEED_A_SHELL = (".bat", ".cmd")

Kind = Literal["pip", "uv pip", "conda", "uv", "poetry", "pixi"]
Hindrance = Literal["", "externally managed", "no pip", "not found", "read-only", "no project"]


class Installer(NamedTuple):
    kind: Kind
    command: tuple[str, ...]  # up to but without its verb
    hindrance: Hindrance = ""  # why it cannot be used as things are


class Installation(NamedTuple):
    ort: OrtInstall
    packages: Mapping[str, Package]
    installer: Installer
    prefix: str
    executable: str
    torch_cuda: int = 0  # the CUDA major of an installed torch
    conda_packages: Mapping[str, str] = {}  # their versions
    project: Project | None = None
    is_virtual: bool = True

    @property
    def uses_conda(self) -> bool:
        return self.installer.kind in ("conda", "pixi")

    def version_of(self, name: str) -> str:
        return self.packages[name].version if name in self.packages else ""

    def dependents_of(
        self, name: str, declared: Iterable[Requirement] = ()
    ) -> dict[str, Requirement]:
        return dependents_of(name, self.packages, declared)


def read_installation(host: Host, ort: OrtInstall, packages: Mapping[str, Package]) -> Installation:
    # `uv run --with` lays an environment that it will throw away over the real one.
    beneath = _settings(host.prefixes[0]).get("extends-environment")
    prefix, executable = beneath or host.prefixes[0], host.executable
    if beneath:
        executable = os.path.join(beneath, os.path.relpath(executable, host.prefixes[0]))

    project = projects.find(host, prefix, packages)
    if project is None or not _is_in_use(project.tool, host, packages):
        project = projects.requirement_files(prefix)
    torch_site = modules.torch_site(host)
    # Each record is NAME-VERSION-BUILD.json.
    records = [name.rsplit("-", 2) for name in _conda_meta(prefix) if name.endswith(".json")]
    return Installation(
        ort=ort,
        packages=packages,
        installer=_installer(host, prefix, executable, packages, project),
        prefix=prefix,
        executable=executable,
        torch_cuda=modules.torch_cuda_major(torch_site) if torch_site else 0,
        conda_packages={parts[0]: parts[1] for parts in records if len(parts) == 3},
        project=project,
        is_virtual=bool(_settings(prefix)),
    )


def _is_in_use(tool: str, host: Host, packages: Mapping[str, Package]) -> bool:
    """Someone may have cloned a project, and made its environment with pip."""
    has_installed = any(each.installer.lower().startswith(tool) for each in packages.values())
    return tool == "pixi" or has_installed or bool(_program(tool, host))


def _installer(
    host: Host,
    prefix: str,
    executable: str,
    packages: Mapping[str, Package],
    project: Project | None,
) -> Installer:
    kind = _kind(prefix, packages, project)
    if kind == "pip":
        found, command = "pip" in packages, [executable, "-m", "pip"]
    else:
        name, *verb = kind.split()
        names = CONDA_PROGRAMS if kind == "conda" else (name,)
        program = next(filter(None, (_program(each, host) for each in names)), "")
        found, command = bool(program), [program or name, *verb]

    hindrance: Hindrance = ""
    if kind in ("pip", "uv pip") and _is_externally_managed(host, prefix):
        hindrance = "externally managed"
    elif kind == "pixi" and not (project and project.tool == "pixi"):
        hindrance = "no project"
    elif not found:
        hindrance = "no pip" if kind == "pip" else "not found"
    elif not _may_write(host, prefix):
        hindrance = "read-only"
    return Installer(kind, tuple(command), hindrance)


def _kind(prefix: str, packages: Mapping[str, Package], project: Project | None) -> Kind:
    if project and project.tool != "pip":
        return project.tool
    owners = {package.installer for name, package in packages.items() if name in releases.WHEELS}
    conda_meta = _conda_meta(prefix)
    if conda_meta and not owners & {"pip", "uv"}:
        return "pixi" if "pixi" in conda_meta or "pixi_env_prefix" in conda_meta else "conda"
    if "uv" in owners or ("uv" in _settings(prefix) and "pip" not in packages):
        return "uv pip"
    return "pip"


def _program(name: str, host: Host) -> str:
    """How to call it with no shell, or ""."""
    on_the_path = shutil.which(name, path=host.env.get("PATH"))
    if on_the_path and not on_the_path.lower().endswith(NEED_A_SHELL):
        return name
    told = host.env.get(PROGRAM_VARIABLES.get(name, ""), "")
    return told if os.path.isfile(told) and not told.lower().endswith(NEED_A_SHELL) else ""


def _is_externally_managed(host: Host, prefix: str) -> bool:
    """https://packaging.python.org/en/latest/specifications/externally-managed-environments/"""
    if _settings(prefix) or host.env.get("PIP_BREAK_SYSTEM_PACKAGES") in ("1", "true", "yes"):
        return False
    stdlib = sysconfig.get_path("stdlib", vars={"installed_base": prefix})
    return os.path.isfile(os.path.join(stdlib, "EXTERNALLY-MANAGED"))


def _may_write(host: Host, prefix: str) -> bool:
    if not _settings(prefix) and not _conda_meta(prefix):
        return True  # pip turns to the user's own folder
    sites = [path for path in host.python_path if path.startswith(prefix + os.sep)]
    return all(os.access(path, os.W_OK) for path in sites if path.endswith("site-packages"))


def _settings(prefix: str) -> dict[str, str]:
    """Those of a virtual environment; none for any other."""
    lines = read_text(os.path.join(prefix, "pyvenv.cfg")).splitlines()
    pairs = (line.partition("=") for line in lines)
    return {key.strip(): value.strip() for key, _, value in pairs}


def _conda_meta(prefix: str) -> tuple[str, ...]:
    return list_folder(os.path.join(prefix, "conda-meta"))
