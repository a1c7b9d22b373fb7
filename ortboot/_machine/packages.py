"""What is installed in this environment, and by which installer. Slow, so only for fixes."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Iterable, Literal, Mapping, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ortboot._facts import releases
from ortboot._machine import modules, ort_install
from ortboot._machine.host import Host, list_folder, read_text
from ortboot._machine.ort_install import OrtInstall

if sys.version_info >= (3, 10):
    from importlib.metadata import distributions
else:
    from importlib_metadata import distributions

CONDA_PROGRAMS = ("conda", "mamba", "micromamba")


class Package(NamedTuple):
    version: str
    requires: tuple[str, ...] = ()
    installer: str = ""

    def requirements(self, extras: Iterable[str] = ()) -> list[Requirement]:
        """Those that apply to this Python, under their canonical names."""
        result = []
        for text in self.requires:
            try:
                wanted = Requirement(text)
            except InvalidRequirement:
                continue
            marker = wanted.marker
            if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                wanted.name = canonicalize_name(wanted.name)
                result.append(wanted)
        return result


class Installer(NamedTuple):
    kind: Literal["pip", "uv", "conda", "pixi"]
    command: tuple[str, ...]  # up to but without its verb


class Installation(NamedTuple):
    """All that a fix has to take into account, apart from the target."""

    ort: OrtInstall
    packages: Mapping[str, Package]
    installer: Installer  # the one that manages ONNX Runtime
    prefix: str
    executable: str
    torch_cuda: int = 0  # the CUDA major of an installed torch
    conda_packages: tuple[str, ...] = ()

    def required_by(self, name: str) -> list[str]:
        users = []
        for user, package in sorted(self.packages.items()):
            mentions = any(name in text for text in package.requires)  # parsing is the slow part
            if mentions and any(wanted.name == name for wanted in package.requirements()):
                users.append(user)
        return users

    def torch_pins(self) -> dict[str, str]:
        """The NVIDIA wheels that torch requires, each with its version specifier."""
        if "torch" not in self.packages:
            return {}
        direct = self.packages["torch"].requirements()
        indirect = []
        for wanted in direct:
            if wanted.name == "cuda-toolkit" and wanted.name in self.packages:
                indirect += self.packages[wanted.name].requirements(wanted.extras)
        return {
            wanted.name: str(wanted.specifier)
            for wanted in direct + indirect
            if wanted.name.startswith("nvidia-")
        }


def read_installation(host: Host, packages: Mapping[str, Package]) -> Installation:
    torch_site = modules.torch_site(host)
    records = [name for name in _conda_meta(host) if name.endswith(".json")]
    return Installation(
        ort=ort_install.installed(host),
        packages=packages,
        installer=find_installer(host, packages),
        prefix=host.prefixes[0],
        executable=host.executable,
        torch_cuda=modules.torch_cuda(torch_site) if torch_site else 0,
        conda_packages=tuple(name.rsplit("-", 2)[0] for name in records),  # NAME-VERSION-BUILD
    )


def find_installer(host: Host, packages: Mapping[str, Package]) -> Installer:
    owners = {package.installer for name, package in packages.items() if name in releases.WHEELS}
    conda_meta = _conda_meta(host)
    if conda_meta and not owners & {"pip", "uv"}:
        if "pixi" in conda_meta or "pixi_env_prefix" in conda_meta:
            return Installer("pixi", ("pixi",))
        at_hand = (name for name in CONDA_PROGRAMS if shutil.which(name, path=host.env.get("PATH")))
        return Installer("conda", (next(at_hand, "conda"),))
    settings = read_text(os.path.join(host.prefixes[0], "pyvenv.cfg")).splitlines()
    made_by_uv = any(line.startswith("uv = ") for line in settings)
    if "uv" in owners or (made_by_uv and "pip" not in packages):
        return Installer("uv", ("uv", "pip"))
    return Installer("pip", (host.executable, "-m", "pip"))


def read_packages(host: Host) -> dict[str, Package]:
    """Takes about a millisecond for each."""
    packages: dict[str, Package] = {}
    for found in distributions(path=list(host.python_path)):
        try:
            installer = (found.read_text("INSTALLER") or "").strip()
            package = Package(found.version, tuple(found.requires or ()), installer)
            packages.setdefault(canonicalize_name(found.metadata["Name"]), package)
        except Exception:
            continue  # half-removed metadata must not hide the error that we came to explain
    return packages


def _conda_meta(host: Host) -> tuple[str, ...]:
    return list_folder(os.path.join(host.prefixes[0], "conda-meta"))
