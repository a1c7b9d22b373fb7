"""What is installed in this environment, and by which installer."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Iterable, Mapping, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ._host import Host, list_folder, read_text

if sys.version_info >= (3, 10):
    from importlib.metadata import distributions
else:
    from importlib_metadata import distributions


class Package(NamedTuple):
    version: str
    requires: tuple[str, ...] = ()
    installer: str = ""


def installed(host: Host) -> dict[str, Package]:
    packages: dict[str, Package] = {}
    for found in distributions(path=list(host.python_path)):
        try:
            installer = (found.read_text("INSTALLER") or "").strip()
            package = Package(found.version, tuple(found.requires or ()), installer)
            packages.setdefault(canonicalize_name(found.metadata["Name"]), package)
        except Exception:
            continue  # half-removed metadata must not hide the error that we came to explain
    return packages


def requirements(package: Package, extras: Iterable[str] = ()) -> list[Requirement]:
    result = []
    for text in package.requires:
        try:
            wanted = Requirement(text)
        except InvalidRequirement:
            continue
        if not wanted.marker or any(wanted.marker.evaluate({"extra": e}) for e in ("", *extras)):
            wanted.name = canonicalize_name(wanted.name)
            result.append(wanted)
    return result


def required_by(packages: Mapping[str, Package], name: str) -> list[str]:
    return [
        other
        for other, package in sorted(packages.items())
        if any(name in text for text in package.requires)
        and any(wanted.name == name for wanted in requirements(package))
    ]


def torch_pins(packages: Mapping[str, Package]) -> dict[str, str]:
    """The NVIDIA wheels that torch requires, each with its version specifier."""
    direct = requirements(packages["torch"]) if "torch" in packages else []
    indirect = [
        wanted
        for meta in direct
        if meta.name == "cuda-toolkit" and meta.name in packages
        for wanted in requirements(packages[meta.name], meta.extras)
    ]
    return {r.name: str(r.specifier) for r in direct + indirect if r.name.startswith("nvidia-")}


def installer(host: Host, packages: Mapping[str, Package]) -> tuple[str, ...]:
    """The command that manages ONNX Runtime here, up to but without its verb."""
    prefix = host.prefixes[0]
    owners = {package.installer for name, package in packages.items() if is_runtime(name)}
    conda = list_folder(os.path.join(prefix, "conda-meta"))
    if conda and not owners & {"pip", "uv"}:
        if "pixi" in conda or "pixi_env_prefix" in conda:
            return ("pixi",)
        tools = ("conda", "mamba", "micromamba")
        return (next((t for t in tools if shutil.which(t, path=host.env.get("PATH"))), "conda"),)
    made_by_uv = "\nuv = " in "\n" + read_text(os.path.join(prefix, "pyvenv.cfg"))
    if "uv" in owners or (made_by_uv and "pip" not in packages):
        return ("uv", "pip")
    return (host.executable, "-m", "pip")


def conda_names(host: Host) -> tuple[str, ...]:
    records = list_folder(os.path.join(host.prefixes[0], "conda-meta"))
    return tuple(record.rsplit("-", 2)[0] for record in records if record.endswith(".json"))


def is_runtime(name: str) -> bool:
    """Whether a distribution writes to the `onnxruntime` folder."""
    builds = ("", "-gpu", "-directml", "-openvino", "-qnn", "-rocm", "-training", "-webgpu")
    return name in {f"onnxruntime{build}" for build in builds} | {"ort-nightly", "ort-nightly-gpu"}
