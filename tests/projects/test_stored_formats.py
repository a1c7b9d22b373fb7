"""What earlier releases wrote keeps working, and the next `fix` migrates it.

The README of each format says how its files were made. Each test follows one project through all
the steps, because setting it up again for each would take several times as long.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
import tomlkit
from support.installers import APP, CPU_AND_GPU, L4, POETRY, T4

STORED = Path(__file__).parent

pytestmark = pytest.mark.skipif(
    not hasattr(os, "uname") or os.uname().machine != "x86_64",
    reason="the stored files are for x86-64",
)


def restore_project(project, name, *flags):
    """Copy a stored project, and lock and install it with its own tool."""
    shutil.copytree(STORED / name, project.home, dirs_exist_ok=True)
    pyproject = project.read().replace("INDEX_URL", project.index.url)
    if "/uv" in name:
        project.with_uv(pyproject, *flags)
    else:
        project.write("pyproject.toml", pyproject)
        project.with_pip(installer="Poetry").add_poetry().sh(
            "poetry", "install", "--no-root", *flags
        )


def restore_environment(project, name):
    """Create a pip environment that has what the release installed."""
    side_folder = shutil.copytree(
        STORED / name / "ortboot-libs", project.home / ".venv/ortboot-libs"
    )
    for path in (STORED / name).glob("requirements.txt"):
        shutil.copy(path, project.home)
    project.with_pip("-r", STORED / name / "installed.list", *side_folder.glob("*.whl"))
    if name.endswith("torch"):
        flags = ("--no-deps", "--upgrade", "--target", side_folder)
        assert project.pip_install(*flags, "nvidia-cudnn-cu12==9.*").returncode == 0


def state_of(project):
    """Return the installed packages, and the content of the files at the top of the project."""
    files = {path.name: path.read_bytes() for path in project.home.iterdir() if path.is_file()}
    return project.installed(), files


def assert_has_only_the_gpu_build(project, version):
    assert project.real_orts() == ["onnxruntime-gpu"] and "CUDA" in project.providers()
    assert project.installed()["onnxruntime-gpu"] == version


def assert_works_and_is_fixed_once(project, version="1.26.0"):
    assert project.ortboot("check", *T4).returncode == 0

    assert project.fix(*T4).returncode == 0
    assert_has_only_the_gpu_build(project, version)

    before = state_of(project)
    second = project.fix(*T4)
    assert second.returncode == 0
    assert [line for line in second.out.splitlines() if line.startswith("> ")] == []
    assert state_of(project) == before


def assert_upgrades_to_cuda_13(project):
    assert project.fix(*L4, "--upgrade").returncode == 0
    assert_has_only_the_gpu_build(project, "1.32.0")
    assert project.ortboot("check", *L4).returncode == 0


def own_tables(text):
    """Return those tables of a manifest that a package would publish."""
    document = tomlkit.parse(text).unwrap()
    poetry = document.get("tool", {}).get("poetry", {})
    return document.get("project"), poetry.get("dependencies"), poetry.get("extras")


def with_poetry(*values):
    return pytest.param(*values, marks=pytest.mark.poetry, id=values[0])


@pytest.mark.parametrize(
    "name, original",
    [
        ("format_1/uv", APP),
        with_poetry("format_1/poetry_project", APP),
        with_poetry("format_1/poetry_tool", POETRY + 'fastembed = "*"\n'),
        ("format_2/uv", APP),
        ("format_2/uv_package", APP),
        with_poetry("format_2/poetry_package", APP),
        with_poetry("format_2/poetry_tool", POETRY + 'onnxruntime = "^1.20"\n'),
    ],
    ids=lambda value: value if value.startswith("format") else "",
)
def test_project_works_migrates_and_upgrades(project, name, original):
    restore_project(project, name)
    assert_works_and_is_fixed_once(project)

    assert own_tables(project.read()) == own_tables(original)
    settings = tomlkit.parse(project.read()).unwrap()["tool"]
    assert settings["ortboot"]["targets"] == [{"gpu": "T4", "driver": "535"}]
    assert "override-dependencies" not in project.read()

    assert_upgrades_to_cuda_13(project)
    assert len([*project.home.glob("ortboot-wheels/*")]) == 1
    [lock] = project.home.glob("*.lock")
    assert '\nname = "nvidia-cudnn-cu12"' not in lock.read_text()


@pytest.mark.parametrize(
    "name", ["format_1/uv_pinned", "format_1/uv_package", "format_2/uv_package_pinned"]
)
def test_pin_that_was_left_to_other_platforms_comes_back(project, name):
    restore_project(project, name)
    # Format 1 did not carry a pin over to the GPU wheel, and a release that works is kept.
    assert_works_and_is_fixed_once(project, "1.26.0" if "format_1" in name else "1.22.0")
    required = tomlkit.parse(project.read())["project"]["dependencies"]
    assert [line for line in required if re.search("onnx|nvidia", line)] == ["onnxruntime==1.22.0"]
    assert project.sync_afresh().ortboot("check").returncode == 0


@pytest.mark.parametrize("name, flags", [("uv_extras", []), ("uv_package_extras", ["--group=gpu"])])
def test_stack_in_an_extra_migrates_and_survives_a_bare_uv_run(project, name, flags):
    restore_project(project, f"format_2/{name}", "--extra=gpu")
    assert_works_and_is_fixed_once(project)
    assert "conflicts" not in project.read()
    assert (own_tables(project.read()) == own_tables(APP + CPU_AND_GPU)) == bool(flags)
    project.sh("uv", "run", "python", "-V")
    project.sh("uv", "sync", "--extra=gpu", *flags)
    assert project.ortboot("check").returncode == 0


@pytest.mark.poetry
def test_stack_in_an_extra_of_poetry_migrates(project):
    restore_project(project, "format_2/poetry_extras", "--extras=gpu")
    assert_works_and_is_fixed_once(project)
    assert own_tables(project.read())[2] == {"gpu": ["onnxruntime-gpu"]}
    project.sh("poetry", "sync")
    assert project.real_orts() == [] and "nvidia-cudnn-cu12" not in project.installed()
    project.sh("poetry", "sync", "--extras=gpu")
    assert project.ortboot("check").returncode == 0


def test_cudnn_in_the_place_of_torchs_stays_until_an_upgrade_gives_that_back(project):
    restore_project(project, "format_2/uv_torch")
    stored = project.own_files()
    assert_works_and_is_fixed_once(project)
    assert project.own_files() == stored and "a package loses a library" in project.fix().out

    assert_upgrades_to_cuda_13(project)
    assert project.installed()["nvidia-cudnn-cu13"] == "9.13.0" and "nvidia" not in project.read()
    project.sh("uv", "sync")
    assert project.ortboot("check").returncode == 0


@pytest.mark.parametrize("name", ["format_1/pip", "format_1/pip_torch", "format_2/pip"])
def test_pip_environment_works_migrates_and_upgrades(project, name):
    restore_environment(project, name)
    assert_works_and_is_fixed_once(project)

    assert_upgrades_to_cuda_13(project)
    for path in project.home.glob("requirements.txt"):
        assert "cu12" not in path.read_text()
        assert "<1.27" not in path.read_text()
