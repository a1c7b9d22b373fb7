"""ortboot reads from a lock what uv itself would install from it."""

import pytest
from support.installers import GROUPS, LINUX, WINDOWS, on

from ortboot._fix.files.lock import Platform, Section
from ortboot._fix.files.workspace import read_lock

MEMBER = """
[project]
name = "lib"
version = "1"
requires-python = ">=3.10"
dependencies = ["fastembed; os_name == 'posix'", "onnxruntime<1.21; python_version < '3.11'"]
[project.optional-dependencies]
cpu = ["numpy<2"]
gpu = ["onnxruntime-gpu[cudnn]", "numpy>2"]
all = ["lib[gpu]"]
[dependency-groups]
a = ["needs-protobuf3; os_name == 'nt'"]
b = [{include-group = "a"}, "lib[all]"]
[tool.uv]
conflicts = [
    [{extra = "cpu"}, {extra = "gpu"}],
    [{extra = "cpu"}, {extra = "all"}],
    [{extra = "cpu"}, {group = "b"}],
]
"""
ROOT = (
    '[tool.uv.workspace]\nmembers = ["lib"]\n' + GROUPS + 'dev = ["ortboot[onnx]", "onnxruntime"]\n'
)


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_workspace_with_conflicts_and_forks(project, end):
    project.write("lib/pyproject.toml", MEMBER)
    project.write("pyproject.toml", ROOT)
    project.sh("uv", "lock")
    path = project.home / "uv.lock"
    path.write_bytes(path.read_bytes().replace(b"\n", end))
    lock = read_lock(str(path))
    assert lock.members == {".": "", "lib": "lib"}

    ways = {("--no-dev",): {Section(".")}}
    for flags in (
        "",
        "extra=cpu",
        "extra=gpu",
        "extra=all",
        "group=b",
        "extra=cpu group=a",
        "extra=cpu extra=gpu",
    ):
        way = {Section("lib"), *(Section("lib", *each.split("=")) for each in flags.split())}
        words = ("--package=lib", "--no-dev", *(f"--{each}" for each in flags.split()))
        ways[words] = way
    for flags, way in ways.items():
        exported = project.exported(*flags) or []
        for machine in (LINUX, WINDOWS):
            for python in ("3.10", "3.13"):
                platform = Platform(
                    machine["sys_platform"], machine["platform_machine"], f"{python}.9"
                )
                assert lock.packages(frozenset(way), platform) == on(machine, exported, python), (
                    flags
                )
