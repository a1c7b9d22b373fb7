"""When `fix` says "Fixed.", that is still true after the project's usual next install."""

import pytest
from support.installers import APP, HEAD, T4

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


def test_each_way_of_installing_gives_one_runtime(project):
    extras = '[project.optional-dependencies]\ncpu = ["onnxruntime"]\ngpu = ["onnxruntime-gpu"]\n'
    project.with_uv(APP + extras + 'all = ["app[gpu]"]\n', "--extra", "cpu")
    assert project.fix().returncode == 0
    for flags, expected in [
        (["--extra=cpu"], "onnxruntime"),
        (["--extra=gpu"], "onnxruntime-gpu"),
        ([], "onnxruntime"),
        (["--extra=all"], "onnxruntime-gpu"),
        (["--all-extras"], "onnxruntime-gpu"),
    ]:
        project.sh("uv", "sync", "--locked", *flags)
        real = [name for name, version in project.installed().items() if "+" not in version]
        assert [name for name in real if name.startswith("onnxruntime")] == [expected], flags
        is_for_gpu = expected == "onnxruntime-gpu"
        assert ("CUDA" in project.providers()) == ("nvidia-cudnn-cu12" in real) == is_for_gpu


def test_fix_mends_a_folder_that_two_syncs_have_gutted(project):
    project.with_uv(APP).fix(*T4, "--extra", "gpu")
    project.sh("uv", "sync", "--inexact")
    project.sh("uv", "sync", "--extra", "gpu")
    assert "ExecutionProvider" not in project.providers()
    assert project.ortboot("fix", "--yes").returncode == 0
    assert "CUDA" in project.providers()


def test_stand_in_outlasts_an_upgrade_and_gives_way_to_a_sync(project):
    project.with_pip("fastembed", installer="uv").fix(*T4)
    project.sh("uv", "pip", "install", "--upgrade", "fastembed")
    assert project.pip_install("--upgrade", "onnxruntime").returncode == 0
    assert project.installed()["onnxruntime-gpu"] == "1.26.0" and "CUDA" in project.providers()
    project.write("list.txt", "onnxruntime==1.26.0\n")
    project.sh("uv", "pip", "sync", "list.txt")
    assert project.providers() == "CPUExecutionProvider"
