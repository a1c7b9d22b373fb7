"""`fix` is right on layouts that real projects have."""

import shutil

import pytest
from support.installers import APP, HEAD, L4, POETRY, T4

# Together these take two minutes, for which CI has no room.
pytestmark = pytest.mark.large
EXTRAS = "[project.optional-dependencies]\n"
ONLY_ORTBOOT = HEAD + 'dependencies = ["ortboot"]\n'
GPU_APP = HEAD + 'dependencies = ["ortboot", "onnxruntime-gpu"]\n'


def real_orts(project):
    """Return the names of the installed wheels of ONNX Runtime, less any stand-in."""
    wheels = project.installed().items()
    return sorted(name for name, version in wheels if "onnxruntime" in name and "+" not in version)


def sync_afresh(project, *flags):
    shutil.rmtree(project.home / ".venv")
    project.venv().sh("uv", "sync", *flags)


def test_second_fix_leaves_the_gpu_build_in_its_extra(project):
    project.with_uv(HEAD + 'dependencies = ["ortboot", "onnxruntime"]\n').fix(*T4, "--extra", "gpu")
    assert "nothing to do" in project.fix().out


def test_installed_one_of_two_gpu_extras_is_chosen(project):
    pyproject = (
        ONLY_ORTBOOT
        + EXTRAS
        + 'cu11 = ["onnxruntime-gpu==1.18.1"]\ncu12 = ["onnxruntime-gpu>=1.20,<1.27"]\n'
        '[tool.uv]\nconflicts = [[{extra = "cu11"}, {extra = "cu12"}]]\n'
    )
    assert project.with_uv(pyproject, "--extra", "cu12").fix().returncode == 0
    assert project.installed()["onnxruntime-gpu"] == "1.26.0"


def test_group_that_includes_the_gpu_group_gets_one_ort(project):
    groups = '[dependency-groups]\ngpu = ["onnxruntime-gpu"]\ndev = [{include-group = "gpu"}]\n'
    assert project.with_uv(APP + groups).fix().returncode == 0
    sync_afresh(project)
    assert real_orts(project) == ["onnxruntime-gpu"]


def test_legacy_dev_dependencies_are_read(project):
    project.with_uv(ONLY_ORTBOOT + '[tool.uv]\ndev-dependencies = ["onnxruntime"]\n').fix()
    sync_afresh(project)
    assert real_orts(project) == ["onnxruntime-gpu"]


def test_cudnn_takes_the_place_of_torchs_and_is_never_just_dropped(project):
    project.with_uv(HEAD + 'dependencies = ["ortboot", "torch", "fastembed"]\n')
    assert project.fix().returncode == 0
    sync_afresh(project)
    assert project.ortboot("check").returncode == 0
    fixed, refused = project.read(), project.fix(*L4, "--upgrade")
    assert refused.returncode == 1 and "Delete the project's lines for both" in refused.out
    assert project.read() == fixed


def test_cpu_wheel_has_a_source_already(project):
    pyproject = (
        HEAD + 'dependencies = ["ortboot", "fastembed", "onnxruntime"]\n'
        '[tool.uv.sources]\nonnxruntime = {index = "own"}\n'
        f'[[tool.uv.index]]\nname = "own"\nurl = "{project.index.url}"\nexplicit = true\n'
    )
    assert project.with_uv(pyproject).fix().returncode == 0


def test_inline_table_is_refused_with_the_reason(project):
    refused = project.with_uv(APP + "[tool]\nuv = {package = false}\n").fix()
    assert refused.returncode == 1 and "cannot take the table [tool.uv.sources]" in refused.out
    assert "Traceback" not in refused.out


def test_indent_of_an_array_is_kept(project):
    project.with_uv(HEAD + 'dependencies = [\n  "ortboot",\n  "fastembed"\n]\n')
    assert project.fix().returncode == 0
    assert '\n  "ortboot",\n' in project.read()


def test_comment_stays_above_its_table(project):
    tables = "[tool.uv]\npackage = false\n\n# About pytest\n[tool.pytest]\n"
    assert project.with_uv(APP + tables).fix(*T4, "--extra", "gpu").returncode == 0
    assert "# About pytest\n[tool.pytest]\n" in project.read()


@pytest.mark.parametrize("key", ["constraint-dependencies", "override-dependencies"])
def test_pin_in_the_settings_of_uv_carries_over(project, key):
    project.with_uv(APP + f'[tool.uv]\n{key} = ["onnxruntime==1.22.0"]\n').fix()
    assert project.installed()["onnxruntime-gpu"] == "1.22.0"


def test_gpu_build_goes_to_the_extra_that_needs_ort_indirectly(project):
    project.index.add("wrapper", "1.0", requires=["fastembed"])
    project.with_uv(ONLY_ORTBOOT + EXTRAS + 'embed = ["wrapper"]\n', "--extra", "embed")
    assert project.fix().returncode == 0
    sync_afresh(project)
    assert real_orts(project) == []


def test_requirements_for_the_cpu_are_kept_beside_those_for_the_gpu(project):
    project.write("requirements.txt", "onnxruntime\n")
    project.write("requirements-gpu.txt", "onnxruntime-gpu\n")
    assert project.with_pip("-r", "requirements-gpu.txt").fix().returncode == 0
    assert project.read("requirements.txt") == "onnxruntime\n"
    assert "nothing to do" in project.fix().out and "CUDA" in project.providers()


def test_cpu_wheel_that_is_added_to_a_fixed_file_is_left_to_other_platforms(project):
    project.write("requirements.txt", "onnxruntime\n")
    assert project.with_pip("-r", "requirements.txt").fix().returncode == 0
    project.write("requirements.txt", project.read("requirements.txt") + "onnxruntime>=1.20\n")
    assert project.fix().returncode == 0
    assert "onnxruntime>=1.20; sys_platform != 'linux'" in project.read("requirements.txt")


def test_requirements_of_uv_pip_never_gain_a_second_ort(project):
    project.write("requirements.txt", "ortboot\nfastembed\nonnxruntime\n")
    install = ("uv", "pip", "install", "-r", "requirements.txt")
    project.venv().sh(*install)
    assert project.fix().returncode == 0
    shutil.rmtree(project.home / ".venv")
    project.venv().sh(*install)
    assert len(real_orts(project)) == 1


def test_refusal_names_the_package_whose_pin_is_in_the_way(project):
    project.index.add("pinning", "1.0", requires=["onnxruntime==1.32.0"])
    assert "pinning" in project.with_pip("pinning").fix().out.split("\n\n")[-2]


def test_requirements_that_bring_the_gpu_wheel_indirectly_get_the_stack(project):
    project.index.add("fastembed-gpu", "0.7", requires=["onnxruntime-gpu"])
    project.write("requirements.txt", "fastembed-gpu\n")
    project.with_pip("-r", "requirements.txt").fix()
    assert "nvidia-cudnn-cu12" in project.read("requirements.txt")


def test_pin_for_an_intel_mac_does_not_carry_over(project):
    pyproject = (
        HEAD + 'dependencies = ["ortboot", "onnxruntime; sys_platform == \'linux\'",\n'
        "\"onnxruntime==1.18.1; sys_platform == 'darwin' and platform_machine != 'arm64'\"]\n"
    )
    project.with_uv(pyproject).fix()
    assert project.installed()["onnxruntime-gpu"] == "1.26.0"


def test_line_for_another_python_does_not_meet_the_gpu_wheel(project):
    pyproject = (
        HEAD + 'dependencies = ["ortboot", "onnxruntime==1.20.1; python_version < \'3.12\'",\n'
        "\"onnxruntime==1.26.0; python_version >= '3.12'\"]\n"
    )
    assert project.with_uv(pyproject).fix().returncode == 0
    out = project.sh("uv", "pip", "compile", "--python-version=3.12", "pyproject.toml").out
    assert sum(line.startswith("onnxruntime") for line in out.splitlines()) == 1


def test_constraint_of_uv_that_holds_the_gpu_wheel_back_is_left_to_other_platforms(project):
    project.with_uv(GPU_APP + '[tool.uv]\nconstraint-dependencies = ["onnxruntime-gpu>=1.27"]\n')
    assert project.fix().returncode == 0
    assert project.installed()["onnxruntime-gpu"] == "1.26.0"
    assert "onnxruntime-gpu>=1.27; sys_platform != 'linux'" in project.read()


def test_override_of_uv_that_holds_the_gpu_wheel_back_is_named(project):
    project.with_uv(GPU_APP + '[tool.uv]\noverride-dependencies = ["onnxruntime-gpu>=1.27"]\n')
    before, refused = project.read(), project.fix()
    assert refused.returncode == 1 and "override-dependencies" in refused.out
    assert project.read() == before and project.installed()["onnxruntime-gpu"] == "1.32.0"


def test_project_that_has_only_groups(project):
    project.with_uv('[dependency-groups]\ndev = ["ortboot", "fastembed"]\n')
    assert project.fix().returncode == 0


def test_two_gpu_extras_that_both_seem_installed_need_a_flag(project):
    extras = 'gpu = ["onnxruntime-gpu"]\ntensorrt = ["onnxruntime-gpu", "needs-numpy2"]\n'
    refused = project.with_uv(APP + EXTRAS + extras, "--extra", "tensorrt").fix()
    assert refused.returncode == 1 and "--extra NAME" in refused.out
    assert project.fix(*T4, "--extra", "tensorrt").returncode == 0
    assert "nothing to do" in project.fix().out
    sync_afresh(project, "--extra", "tensorrt")
    assert real_orts(project) == ["onnxruntime-gpu"]


def test_gpu_build_is_not_copied_from_the_main_dependencies_to_an_extra(project):
    project.with_uv(APP).fix()
    fixed, refused = project.read(), project.fix(*T4, "--extra", "gpu")
    assert refused.returncode == 1 and "has the GPU build in its main" in refused.out
    assert project.read() == fixed


def test_upgrade_follows_a_pin_that_was_raised(project):
    project.with_uv(HEAD + 'dependencies = ["ortboot", "onnxruntime==1.20.1"]\n').fix()
    project.write("pyproject.toml", project.read().replace("runtime==1.20.1", "runtime==1.22.0"))
    project.fix("--upgrade")
    assert project.installed()["onnxruntime-gpu"] == "1.22.0"


@pytest.mark.poetry
def test_constraints_of_poetry_for_each_python(project):
    pyproject = POETRY + (
        'fastembed = "*"\nonnxruntime = [{version = "1.20.1", python = "<3.12"},'
        ' {version = "1.22.0", python = ">=3.12"}]\n'
    )
    assert project.with_poetry(pyproject).fix().returncode == 0
    assert project.installed()["onnxruntime-gpu"] == "1.20.1"


@pytest.mark.poetry
def test_default_group_of_poetry_that_needs_the_cpu_wheel(project):
    project.with_poetry(POETRY + '[tool.poetry.group.ml.dependencies]\nfastembed = "*"\n')
    assert project.fix().returncode == 0


@pytest.mark.poetry
def test_lock_of_poetry_keeps_the_way_to_a_folder(project):
    project.write("../lib/pyproject.toml", HEAD.replace("app", "lib"))
    group = "[tool.poetry.group.x]\noptional = true\n[tool.poetry.group.x.dependencies]\n"
    project.with_poetry(POETRY + 'onnxruntime = "*"\n' + group + 'lib = {path = "../lib"}\n')
    assert project.fix().returncode == 0
    assert 'url = "../lib"\n' in project.read("poetry.lock")


def test_pin_in_an_extra_of_a_project_with_no_lock_holds(project):
    project.write("pyproject.toml", HEAD + EXTRAS + 'ocr = ["onnxruntime==1.22.0"]\n')
    assert project.with_pip("onnxruntime==1.22.0", installer="uv").fix().returncode == 0
    project.sh("uv", "pip", "install", "-r", "pyproject.toml", "--extra", "ocr")
    assert project.installed()["onnxruntime-gpu"] == "1.22.0" and "CUDA" in project.providers()


@pytest.mark.poetry
def test_bound_and_source_in_a_table_of_poetry_go_on_holding(project, start_index):
    project.index.fault = lambda path: 404 if "onnxruntime" in path else None
    project.with_poetry(
        POETRY + 'onnxruntime-gpu = {version = "<1.25", source = "ort"}\n'
        f'[[tool.poetry.source]]\nname = "ort"\nurl = "{start_index().url}"\n'
        'priority = "explicit"\n'
    )
    assert project.fix().returncode == 0
    project.sh("poetry", "lock", "--regenerate")
    assert 'name = "onnxruntime-gpu"\nversion = "1.22.0"' in project.read("poetry.lock")
