"""`fix` is right on layouts that real projects have."""

import shutil

import pytest
from support.installers import APP, BUILT, EXTRAS, GROUPS, HEAD, L4, POETRY, T4

ONLY_ORTBOOT = HEAD + 'dependencies = ["ortboot"]\n'
GPU_APP = HEAD + 'dependencies = ["ortboot", "onnxruntime-gpu"]\n'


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
    project.sync_afresh()
    assert project.real_orts() == ["onnxruntime-gpu"]


def test_legacy_dev_dependencies_are_read(project):
    project.with_uv(ONLY_ORTBOOT + '[tool.uv]\ndev-dependencies = ["onnxruntime"]\n').fix()
    project.sync_afresh()
    assert project.real_orts() == ["onnxruntime-gpu"]


def test_cpu_wheel_has_a_source_already(project):
    pyproject = (
        HEAD + 'dependencies = ["ortboot", "fastembed", "onnxruntime"]\n'
        '[tool.uv.sources]\nonnxruntime = {index = "own"}\n'
        f'[[tool.uv.index]]\nname = "own"\nurl = "{project.index.url}"\nexplicit = true\n'
    )
    assert project.with_uv(pyproject).fix().returncode == 0


def test_inline_table_is_refused_with_the_reason(project):
    refused = project.with_uv(APP + "[tool]\nuv = {package = false}\n").fix()
    assert refused.returncode == 1 and "write tool.uv as a table with a heading" in refused.out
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
    project.sync_afresh()
    assert project.real_orts() == []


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
    assert len(project.real_orts()) == 1


def test_refusal_names_the_package_whose_pin_is_in_the_way(project):
    project.index.add("pinning", "1.0", requires=["onnxruntime==1.32.0"])
    assert "pinning" in project.with_pip("pinning").fix().out.split("\n\n")[-2]


def test_requirements_that_bring_the_gpu_wheel_indirectly_get_the_stack(project):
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
    assert [line for line in out.splitlines() if line.startswith("onnxr")] == [
        "onnxruntime==1.26.0"
    ]


def test_constraint_of_uv_that_holds_the_gpu_wheel_back_is_left_to_other_platforms(project):
    project.with_uv(GPU_APP + '[tool.uv]\nconstraint-dependencies = ["onnxruntime-gpu>=1.27"]\n')
    assert project.fix().returncode == 0
    assert project.installed()["onnxruntime-gpu"] == "1.26.0"
    assert "onnxruntime-gpu>=1.27; sys_platform != 'linux'" in project.read()


def test_override_of_uv_that_holds_the_gpu_wheel_back_is_declined(project):
    project.with_uv(GPU_APP + '[tool.uv]\noverride-dependencies = ["onnxruntime-gpu>=1.27"]\n')
    before, refused = project.read(), project.fix()
    assert refused.returncode == 1 and "would lose its ONNX Runtime" in refused.out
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
    project.sync_afresh("--extra", "tensorrt")
    assert project.real_orts() == ["onnxruntime-gpu"]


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


def test_gpu_build_moves_from_every_install_to_an_extra(project):
    project.with_uv(APP).fix()
    assert project.fix(*T4, "--extra", "gpu", "--upgrade").returncode == 0
    assert "nvidia-cudnn-cu12" not in project.sync_afresh().installed()
    assert project.sync_afresh("--extra=gpu").ortboot("check").returncode == 0
    assert len([*project.home.glob("ortboot-wheels/*")]) == 1


def test_dynamic_dependencies_are_fixed_and_stay_dynamic(project):
    before = HEAD + 'dynamic = ["dependencies"]\n' + BUILT
    assert project.with_uv(before).fix().returncode == 0
    assert project.read().startswith(before) and "CUDA" in project.sync_afresh().providers()


def test_section_that_only_includes_others_is_not_installed_by_a_fix(project):
    sections = EXTRAS + 'big = ["onnx"]\nall = ["app[big]"]\n'
    sections += GROUPS + 'docs = ["needs-numpy2"]\nevery = [{include-group = "docs"}]\n'
    assert project.with_uv(APP + sections).fix().returncode == 0
    assert not {"onnx", "needs-numpy2"} & {*project.installed()}


def test_extra_is_found_however_its_name_is_spelt(project):
    project.with_uv(APP + EXTRAS + 'My_GPU = ["onnx"]\n')
    assert project.fix(*T4, "--extra", "my-gpu").returncode == 0
    assert (
        "my-gpu" not in project.read() and 'My_GPU = [\n    "onnx",\n    "onnxr' in project.read()
    )


def test_our_own_extra_for_another_cuda_is_named_as_the_obstacle(project):
    before = project.with_uv(HEAD + 'dependencies = ["ortboot[cu13]"]\n').own_files()
    done = project.fix()
    assert done.returncode == 1 and "ortboot[cu13]" in done.out and project.own_files() == before


def test_what_was_installed_by_hand_is_declared(project):
    project.with_uv(ONLY_ORTBOOT).sh("uv", "pip", "install", "onnxruntime-gpu[cuda,cudnn]==1.22.0")
    assert "A later install could undo this." in project.ortboot("check", *T4).out
    assert project.fix().returncode == 0
    assert project.sync_afresh().ortboot("check").returncode == 0


@pytest.mark.parametrize(
    "setting",
    [
        'exclude-dependencies = ["onnxruntime"]',
        "override-dependencies = [\"onnxruntime; os_name == 'x'\"]",
    ],
)
def test_project_that_is_right_is_left_alone_and_only_repaired(project, setting):
    before = APP.replace('"ortboot"', '"ortboot[cu12]"') + f"[tool.uv]\n{setting}\n"
    before += '[tool.ortboot]\ntargets = [{ gpu = "T4", driver = "535" }]\n'
    assert "There is nothing to do." in project.with_uv(before).fix().out
    next(project.site.rglob("libcublas.so.12")).unlink()
    assert "Fixed." in project.fix().out and project.read() == before


@pytest.mark.parametrize(
    "target, limit", [(L4, ">= '3.11'"), (("--gpu", "T4", "--driver", "470"), "<= '3.11'")]
)
def test_gpu_build_is_only_for_the_pythons_that_it_suits(project, target, limit):
    done = project.with_uv(APP.replace("3.11", "3.10")).fix(*target)
    assert done.returncode == 0 and f"and python_version {limit}" in project.read()
    assert f"This leaves out Python {'3.10' if target == L4 else '3.12, 3.13, 3.14'}," in done.out


@pytest.mark.parametrize("tool", ["uv", pytest.param("poetry", marks=pytest.mark.poetry)])
def test_fix_for_another_platform_stays(project, tool):
    getattr(project, f"with_{tool}")(APP).fix(*L4)
    for_windows = project.read().replace("'linux'", "'win32'").replace("x86_64", "AMD64")
    project.write("pyproject.toml", for_windows)
    project.sh(tool, "lock")
    assert project.fix().returncode == 0
    assert len([*project.home.glob("ortboot-wheels/*")]) == 2
    project.sh(tool, "lock")
    locked = project.read(f"{tool}.lock")
    assert all(f'name = "nvidia-cudnn-cu{cuda}"' in locked for cuda in (12, 13))


def test_machine_without_a_gpu_gets_the_cpu_wheel_and_publishes_nothing(project):
    before = project.with_uv(ONLY_ORTBOOT + BUILT).published()
    assert project.ortboot("fix", "--yes").returncode == 0
    assert project.sync_afresh().real_orts() == ["onnxruntime"] and project.published() == before


@pytest.mark.poetry
@pytest.mark.parametrize(
    "start",
    [POETRY, ONLY_ORTBOOT + "[tool.poetry]\npackage-mode = false\n", ONLY_ORTBOOT],
    ids=["own tables", "unbuilt", "built"],
)
def test_new_extra_of_poetry(project, start):
    project.with_poetry(start.replace('"ortboot"]', '"ortboot", "fastembed"]'))
    assert project.fix(*T4, "--extra", "gpu").returncode == 0
    assert "There is nothing to do." in project.fix().out
    project.sh("poetry", "sync", "--no-root")
    assert "nvidia-cudnn-cu12" not in project.installed()
    project.sh("poetry", "sync", "--no-root", "--extras=gpu")
    assert project.ortboot("check").returncode == 0


@pytest.mark.parametrize("defaults", ['"all"', "[]", '["Docs"]'])
def test_default_groups_of_a_package_stay_and_gain_the_stack(project, defaults):
    project.with_uv(
        f'{GPU_APP}{GROUPS}docs = ["onnx"]\n[tool.uv]\ndefault-groups = {defaults}\n{BUILT}'
    )
    assert project.fix().returncode == 0 and project.sync_afresh().ortboot("check").returncode == 0
    assert ("onnx" in project.installed()) == (defaults != "[]")


def test_member_that_is_not_editable_and_has_the_gpu_wheel(project):
    project.write("lib/pyproject.toml", GPU_APP.replace("app", "lib") + BUILT)
    members = '[tool.uv.workspace]\nmembers = ["lib"]\n'
    source = "[tool.uv.sources]\nlib = {workspace = true, editable = false}\n"
    project.with_uv(HEAD + 'dependencies = ["lib"]\n' + members + source)
    assert project.fix().returncode == 0 and project.sync_afresh().ortboot("check").returncode == 0


def test_root_without_a_project_whose_member_publishes_the_gpu_wheel(project):
    member = project.write("lib/pyproject.toml", GPU_APP.replace("app", "lib") + BUILT)
    project.with_uv('[tool.uv.workspace]\nmembers = ["lib"]\n')
    assert project.fix().returncode == 0 and project.sync_afresh().ortboot("check").returncode == 0
    assert "# ortboot" not in member.read_text()


def test_lock_with_a_merge_conflict_is_named(project):
    project.with_uv(APP).write("uv.lock", "<<<<<<< HEAD\n" + project.read("uv.lock"))
    done = project.fix()
    assert done.returncode == 1 and "uv.lock cannot be parsed" in done.out


def test_package_that_needs_another_release_can_be_added_as_the_manual_says(project):
    project.index.add("old", "1", requires=["onnxruntime<1.23"])
    project.with_uv(APP).fix()
    project.write(
        "pyproject.toml", project.read().replace('"ortboot"]', '"ortboot", "onnxruntime<1.23"]')
    )
    project.sh("uv", "run", "--no-sync", "ortboot", "fix", "--yes", "--upgrade")
    project.sh("uv", "add", "old")
    assert project.installed()["onnxruntime-gpu"] == "1.22.0" and "CUDA" in project.providers()


@pytest.mark.poetry
def test_extra_of_poetry_on_a_machine_without_a_gpu(project):
    assert project.with_poetry(POETRY).ortboot("fix", "--yes", "--extra", "ml").returncode == 0
    assert project.real_orts() == ["onnxruntime"]
    project.sh("poetry", "sync")
    assert project.real_orts() == []
