"""When `fix` says "Fixed.", that is still true after the project's usual next install."""

import shutil

import pytest
from support.installers import APP, CPU_AND_GPU, EXTRAS, HEAD, L4, POETRY, T4

REQUIREMENT_FILES = {
    "utf16": {"requirements.txt": "onnxruntime==1.22.0\r\n".encode("utf-16")},
    "include": {"requirements.txt": "-r deps/base.txt\n", "deps/base.txt": "onnxruntime==1.22.0\n"},
    "constraints": {
        "requirements.txt": "-c constraints.txt\nonnxruntime-gpu\n",
        "constraints.txt": "onnxruntime-gpu==1.32.0\n",
    },
}


@pytest.mark.parametrize("layout", REQUIREMENT_FILES)
def test_fix_survives_pip_install_of_the_requirements(project, layout):
    for name, content in REQUIREMENT_FILES[layout].items():
        project.write(name, content)
    is_fixed = project.with_pip("-r", "requirements.txt").fix().returncode == 0
    assert is_fixed == (layout != "constraints")  # That pin is in a file which is not edited.
    assert project.pip_install("-r", "requirements.txt").returncode == 0
    assert ("CUDA" if is_fixed else "ExecutionProvider") in project.providers()


def test_pyproject_without_a_lock_is_named_and_the_cure_lasts(project):
    """This is the layout of a project that pip, PDM or Hatch installs."""
    project.write("pyproject.toml", HEAD + 'dependencies = ["onnxruntime"]\n')
    done = project.with_pip("onnxruntime").fix()
    assert done.returncode == 0 and "pyproject.toml will not give a new environment" in done.out
    project.sh("uv", "pip", "install", "--python", project.python, "-r", "pyproject.toml")
    assert "CUDA" in project.providers()


def test_uv_pip_sync_of_the_old_list_leaves_an_ort(project):
    project.write(
        "lock.txt", "fastembed==0.7\nonnxruntime==1.32.0\nnumpy\nortboot\npackaging\ntomlkit\n"
    )
    sync = ("uv", "pip", "sync", "--python", project.python, "lock.txt")
    project.venv().sh(*sync)
    assert project.fix().returncode == 0
    project.sh(*sync)
    assert "ExecutionProvider" in project.providers()


def test_extra_for_a_feature_does_not_bring_the_cpu_wheel_back(project):
    pyproject = (
        HEAD + 'dependencies = ["ortboot"]\n'
        '[project.optional-dependencies]\nocr = ["onnxruntime", "needs-numpy2"]\n'
    )
    project.with_uv(pyproject, "--extra", "ocr").fix()
    project.sh("uv", "sync", "--extra", "ocr")
    assert "CUDA" in project.providers()
    assert project.ortboot("check", *T4).returncode == 0


def test_cpu_wheel_that_was_installed_by_name_stays_out(project):
    project.with_pip("onnxruntime").fix()
    assert project.pip_install("onnxruntime").returncode == 0
    assert "CUDA" in project.providers()


def test_stand_in_outlasts_an_upgrade_and_gives_way_to_a_sync(project):
    project.with_pip("fastembed", installer="uv").fix(*T4)
    project.sh("uv", "pip", "install", "--upgrade", "fastembed")
    assert project.pip_install("--upgrade", "onnxruntime").returncode == 0
    assert project.installed()["onnxruntime-gpu"] == "1.26.0" and "CUDA" in project.providers()
    project.write("list.txt", "onnxruntime==1.26.0\n")
    project.sh("uv", "pip", "sync", "list.txt")
    assert project.providers() == "CPUExecutionProvider"


def test_every_way_of_installing_has_the_same_wheel_and_only_the_gpus_have_libraries(project):
    project.with_uv(APP + CPU_AND_GPU + 'all = ["app[gpu]"]\n', "--extra", "cpu")
    done = project.fix()
    assert "Without the extra gpu, an install gets the GPU build alone" in done.out
    for flags in (["--extra=cpu"], ["--extra=gpu"], [], ["--extra=all"], ["--all-extras"]):
        project.sh("uv", "sync", "--locked", *flags)
        assert project.real_orts() == ["onnxruntime-gpu"] and "CPU" in project.providers()
        has_libraries = any(name.startswith("nvidia") for name in project.installed())
        assert has_libraries == (flags not in ([], ["--extra=cpu"])), flags


ON_TOP = (
    HEAD + 'dependencies = ["ortboot", "onnxruntime"]\n' + EXTRAS + 'gpu = ["onnxruntime-gpu"]\n'
)


@pytest.mark.parametrize(
    "before, synced, asked", [(ON_TOP, ["--extra=gpu"], []), (APP, [], ["--extra=gpu"])]
)
def test_one_bare_uv_run_does_not_destroy_ort(project, before, synced, asked):
    assert project.with_uv(before, *synced).fix(*T4, *asked).returncode == 0
    project.sh("uv", "run", "python", "-V")
    project.sh("uv", "run", "--extra", "gpu", "python", "-V")
    assert "CUDA" in project.providers()


def fix_and_pull(project, *target):
    """Fix a project, and then put back the environment that it had before."""
    colleagues = shutil.copytree(project.home / ".venv", project.home.with_name("venv"), True)
    assert project.fix(*target).returncode == 0
    shutil.rmtree(project.home / ".venv")
    colleagues.rename(project.home / ".venv")


@pytest.mark.parametrize("dependency", ["fastembed", "onnxruntime"])
@pytest.mark.parametrize("command", [["sync"], ["run", "python", "-V"]])
def test_colleague_who_had_the_cpu_wheel_can_install_with_uv(project, dependency, command):
    fix_and_pull(project.with_uv(APP.replace("fastembed", dependency)))
    project.sh("uv", *command)
    project.sh("uv", "sync")
    assert project.ortboot("check").returncode == 0 and "CUDA" in project.providers()


@pytest.mark.poetry
@pytest.mark.parametrize("dependency", ["fastembed", "onnxruntime"])
def test_colleague_who_had_the_cpu_wheel_can_install_with_poetry(project, dependency):
    # Before 2.3, Poetry had this setting by default.
    project.write("../user/.config/pypoetry/config.toml", "[installer]\nre-resolve = true\n")
    fix_and_pull(project.with_poetry(POETRY + f'{dependency} = "*"\n'))
    project.sh("poetry", "install")
    assert project.ortboot("check").returncode == 0 and "CUDA" in project.providers()


def test_fix_mends_a_colleagues_environment_that_had_both_wheels(project):
    fix_and_pull(project.with_uv(ON_TOP, "--extra", "gpu"), *L4)
    project.sh("uv", "sync", "--extra", "gpu")
    assert project.ortboot("check").returncode == 1
    assert project.ortboot("fix", "--yes").returncode == 0
    assert "CUDA" in project.providers()


@pytest.mark.poetry
def test_colleagues_own_fix_with_poetry_changes_no_file(project):
    fix_and_pull(project.with_poetry(APP))
    pulled = project.own_files()
    assert "Fixed." in project.fix("--yes").out and project.own_files() == pulled
