"""Who installs into an environment, and which project owns it, on made-up hosts."""

import base64
import hashlib
import json
import sys
from types import SimpleNamespace

import pytest

from ortboot._advice.installation import EXTERNALLY_MANAGED, read_installation
from ortboot._system import packages
from ortboot._system.host import Host
from ortboot._system.ort_install import OrtInstall
from ortboot._system.packages import Package

LOCK = '[[package]]\r\nname = "onnxruntime"\r\nversion = "1"\r\n'
UV = {"app/pyproject.toml": "", "app/uv.lock": LOCK + 'source = { editable = "libs/member" }\n'}
POETRY = {"app/pyproject.toml": "", "app/poetry.lock": LOCK}
MANAGED = "usr/lib/python{}.{}/EXTERNALLY-MANAGED".format(*sys.version_info)


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(files, prefix, owner="pip", cwd="", path=(), site="", **env):
        for name, text in {f"{prefix}/x": "", f"{cwd}/x".lstrip("/"): "", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.chdir(tmp_path / cwd)
        host = Host(
            "linux",
            "x86_64",
            {"PATH": "", **env},
            python_path=tuple(str(tmp_path / entry) for entry in path),
            prefixes=(str(tmp_path / prefix),),
            executable=str(tmp_path / prefix / "bin/python"),
        )
        wheel = Package("1", (), owner, str(tmp_path / (site or prefix)), holds_ort=True)
        installed = {"onnxruntime": wheel, "pip": Package("25")}
        return read_installation(host, OrtInstall(), installed)

    return read


@pytest.mark.parametrize(
    "files, prefix, facts, kind",
    [
        ({}, "env", {}, "pip"),
        ({}, "env", {"owner": "uv"}, "uv pip"),
        ({"env/conda-meta/history": ""}, "env", {"owner": "conda"}, "conda"),
        ({"env/conda-meta/history": ""}, "env", {}, "pip"),
        (UV, "app/.venv", {"owner": "uv"}, "uv"),
        (UV, "app/.venv", {"UV": sys.executable}, "uv"),
        (UV, "app/.venv", {}, "pip"),  # someone who has no uv
        (
            UV,
            "opt/env",
            {"cwd": "app/src", "owner": "uv", "UV_PROJECT_ENVIRONMENT": "../opt/env"},
            "uv",
        ),
        (UV, "other/.venv", {"cwd": "app", "owner": "uv"}, "uv pip"),
        (UV, "app/another-env", {"cwd": "app", "owner": "uv"}, "uv pip"),
        ({"app/pyproject.toml": ""}, "app/.venv", {"owner": "uv"}, "uv pip"),
        (POETRY, "app/.venv", {"owner": "poetry"}, "poetry"),
        ({**UV, **POETRY}, "app/.venv", {"owner": "uv"}, "uv"),
        ({**UV, **POETRY}, "app/.venv", {"owner": "Poetry 2.5"}, "poetry"),
        (POETRY, "usr", {"path": ["app/src"], "owner": "Poetry 2.5"}, "poetry"),
        (POETRY, "usr", {"cwd": "app"}, "pip"),
        (POETRY, "cache/other-AbCd_1-3-py3.11", {"cwd": "app", "owner": "Poetry 2.5"}, "pip"),
        ({**POETRY, "app/poetry.lock": ""}, "usr", {"cwd": "app", "owner": "Poetry 2.5"}, "pip"),
    ],
)
def test_who_owns_the_environment(read, files, prefix, facts, kind):
    assert read(files, prefix, **facts).installer.kind == kind


def test_poetry_names_an_environment_after_its_project(read, tmp_path):
    digest = hashlib.sha256(bytes(tmp_path.resolve() / "app")).digest()
    name = f"cache/app-{base64.urlsafe_b64encode(digest).decode()[:8]}-py3.11"
    assert read(POETRY, name, "poetry", cwd="app").project.lock == str(tmp_path / "app/poetry.lock")


def test_member_of_a_uv_workspace_belongs_to_its_root(read, tmp_path):
    files = {**UV, "app/libs/member/pyproject.toml": ""}
    found = read(files, "app/.venv", "uv", cwd="app/libs/member/src").project
    assert found.manifest == str(tmp_path / "app/pyproject.toml")


def test_environment_beneath_that_of_uv_run_with(read, tmp_path):
    settings = {"cache/pyvenv.cfg": f"extends-environment = {tmp_path / 'app/.venv'}\n"}
    found = read({**UV, **settings}, "cache", "uv")
    assert (found.installer.kind, found.executable) == (
        "uv",
        str(tmp_path / "app/.venv/bin/python"),
    )


def test_copied_pixi_workspace_is_its_own_project(read, tmp_path):
    record = json.dumps({"manifest_path": "/original/pixi.toml", "environment_name": "gpu"})
    files = {"app/pixi.toml": "", "app/.pixi/envs/gpu/conda-meta/pixi": record}
    found = read(files, "app/.pixi/envs/gpu", owner="uv-pixi").project
    assert (found.manifest, found.environment) == (str(tmp_path / "app/pixi.toml"), "gpu")
    orphan = read({"env/conda-meta/pixi": ""}, "env", "conda")
    assert "its workspace was not found" in orphan.installer.hindrance


@pytest.mark.parametrize("prefix, folder", [("app/env", "app"), ("other/env", "work")])
def test_requirements_file_beside_the_environment_comes_first(read, tmp_path, prefix, folder):
    names = ["app/requirements.txt", "work/requirements.txt", "work/requirements-dev.txt"]
    files = {**dict.fromkeys(names, ""), f"{prefix}/pyvenv.cfg": "home = /"}
    found = read(files, prefix, cwd="work").declaring_files()
    assert found == [str(tmp_path / folder / "requirements.txt")]


@pytest.mark.parametrize("site, wheels", [("env/lib", ["onnxruntime"]), ("usr/lib", [])])
def test_wheel_behind_system_site_packages_is_not_the_environments(read, site, wheels):
    assert read({"env/pyvenv.cfg": "home = /"}, "env", site=site).ort_wheels == wheels


@pytest.mark.parametrize(
    "name, words",
    [
        ("app/pdm.lock", "PDM"),
        ("app/Pipfile.lock", "Pipenv"),
        ("app/env/uv-receipt.toml", "uv tool"),
    ],
)
def test_tool_that_ortboot_does_not_drive_is_recognised(read, name, words):
    assert words in read({name: ""}, "app/env").other_tool


@pytest.mark.parametrize(
    "files, env, hindrance",
    [
        ({}, {}, EXTERNALLY_MANAGED),
        ({}, {"PIP_BREAK_SYSTEM_PACKAGES": "1"}, ""),
        ({"usr/pyvenv.cfg": "home = /"}, {}, ""),
    ],
)
def test_externally_managed_python(read, files, env, hindrance):
    assert read({MANAGED: "", **files}, "usr", **env).installer.hindrance == hindrance


def test_program_that_is_only_a_shell_function(read, tmp_path):
    files, program = {"env/conda-meta/history": ""}, str(tmp_path / "mm")
    (tmp_path / "mm").touch(0o755)
    assert read(files, "env", "conda", MAMBA_EXE=program).installer == ("conda", (program,), "")
    absent = read(files, "env", "conda").installer
    assert absent.command == ("conda",) and "conda, which is not on PATH" in absent.hindrance


def test_torch_pins_wheels_directly_and_through_the_toolkit():
    toolkit = ("nvidia-cublas==13.1; extra == 'cublas'", "nvidia-npp==13.0; extra == 'npp'")
    installed = {
        "torch": Package("2.11", ("nvidia_cudnn_cu13==9.19", "cuda-toolkit[cublas]", "not valid!")),
        "cuda-toolkit": Package("13.0", toolkit),
    }
    assert packages.library_pins(installed) == {
        "nvidia-cudnn-cu13": ("torch", "==9.19"),
        "nvidia-cublas": ("cuda-toolkit", "==13.1"),
    }


@pytest.mark.parametrize(
    "origin, is_editable",
    [
        ('{"dir_info": {"editable": true}}', True),
        ('{"dir_info":{}}', False),
        ('{"url": "fi', False),
    ],
)
def test_package_is_read_whatever_the_record_of_its_origin(tmp_path, origin, is_editable):
    folder = tmp_path / "app-1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: app\nVersion: 1\n")
    (folder / "direct_url.json").write_text(origin)
    found = packages.read_packages(SimpleNamespace(python_path=[str(tmp_path)]))
    assert found["app"].is_editable == is_editable
