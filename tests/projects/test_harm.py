"""`fix` harms no other way of installing, and nothing that a project publishes.

Each layout that is declined has a twin that is fixed.
"""

import json
import re

import pytest
import tomlkit
from packaging.requirements import Requirement
from support.installers import (
    APP,
    BUILT,
    CPU_AND_GPU,
    EXTRAS,
    GROUPS,
    HEAD,
    L4,
    LINUX,
    MAC,
    T4,
    WINDOWS,
    on,
    real_orts,
)

ONLY_ORTBOOT = HEAD + 'dependencies = ["ortboot"]\n'


def app_with(*dependencies):
    return HEAD + f"dependencies = {json.dumps([*dependencies, 'ortboot'])}\n"


def assert_declines(project, reason, *target):
    before = project.own_files(), project.installed()
    done = project.fix(*target)
    assert done.returncode == 1 and reason in done.out
    assert re.search(r"declare these:\n  onnxruntime-gpu.*; sys_platform == 'linux'", done.out)
    assert (project.own_files(), project.installed()) == before


def added_lines(before, after):
    """Return the lines of a fix, apart from its targets and the headings of tables."""
    lines = [line for line in after.splitlines() if line not in before.splitlines()]
    return [line for line in lines if line and not line.startswith(("[", "targets"))]


@pytest.mark.parametrize("build", ["", BUILT], ids=["unbuilt", "built"])
@pytest.mark.parametrize(
    "dependency", ["onnxruntime", "fastembed", "onnxruntime-gpu", "fastembed-gpu"]
)
def test_uv_application_is_fixed_for_this_platform_alone(project, dependency, build):
    project.with_uv(app_with(dependency) + build)
    before, published = project.exported(), build and project.published()
    assert project.fix().returncode == 0
    assert project.sync_afresh("--no-dev").ortboot("check").returncode == 0
    assert project.real_orts() == ["onnxruntime-gpu"]
    assert published == (build and project.published())
    for machine in (WINDOWS, MAC):
        assert on(machine, project.exported()) == on(machine, before)


@pytest.mark.parametrize(
    "before, flags, count",
    [
        (app_with("onnxruntime"), [], 1),
        (APP + BUILT, [], 2),
        (
            ONLY_ORTBOOT + EXTRAS + 'cpu = ["onnxruntime"]\ngpu = [\n  "onnxruntime-gpu",\n]\n',
            ["--extra=gpu"],
            1,
        ),
    ],
    ids=["direct", "indirect", "extras"],
)
def test_diff_is_small_and_marked(project, before, flags, count):
    assert project.with_uv(before, *flags).fix().returncode == 0
    added = added_lines(before, project.read())
    assert len(added) == count and all("  # ortboot: " in line for line in added)
    assert not added_lines(project.read(), before)
    assert project.sync_afresh(*flags).ortboot("check").returncode == 0


def test_release_without_extras_gets_a_line_for_each_library(project):
    assert project.with_uv(app_with("onnxruntime-gpu==1.20.1")).fix().returncode == 0
    assert "[cuda" not in project.read() and project.sync_afresh().ortboot("check").returncode == 0


def test_group_that_a_later_uv_add_makes_is_still_a_default(project):
    project.with_uv(app_with("onnxruntime-gpu") + BUILT).fix()
    project.sh("uv", "add", "--dev", "onnx")
    assert "onnx" in project.sync_afresh().installed()


CHOICE = HEAD + "dependencies = []\n" + CPU_AND_GPU + GROUPS + 'dev = ["ortboot", "fastembed"]\n'


def test_library_with_extras_is_declined_unless_a_flag_names_the_place(project):
    before = project.with_uv(CHOICE + BUILT, "--extra=gpu").published()
    assert_declines(project, "would gain NVIDIA's libraries, though it is not for the GPU")
    assert project.fix(*T4, "--group", "gpu").returncode == 0
    assert project.published() == before
    assert project.sync_afresh("--group=gpu").ortboot("check").returncode == 0


def test_extra_that_was_asked_for_is_published_without_the_cpu_wheel_and_stays(project):
    assert project.with_uv(CHOICE + BUILT, "--extra=gpu").fix(*T4, "--extra=gpu").returncode == 0
    assert project.fix(*L4, "--upgrade").returncode == 0
    for_gpu = re.findall(r"Requires-Dist: ([\w-]+).*extra == 'gpu'", project.published().decode())
    assert for_gpu == ["onnxruntime-gpu"] * 2 and "CUDA 13" in project.read()


def test_project_with_extras_that_publishes_nothing_is_fixed(project):
    before = project.with_uv(CHOICE, "--extra=gpu").exported("--extra=gpu", "--no-dev")
    assert project.fix().returncode == 0
    assert project.sync_afresh("--extra=gpu").ortboot("check").returncode == 0
    assert on(WINDOWS, project.exported("--extra=gpu", "--no-dev")) == on(WINDOWS, before)
    assert "nvidia" not in str(project.exported("--extra=cpu"))


def test_each_published_member_of_a_workspace_gets_the_whole_stack(project):
    for name in ("vad", "turns"):
        project.write(
            f"{name}/pyproject.toml", app_with("onnxruntime>=1.18").replace("app", name) + BUILT
        )
    project.with_uv('[tool.uv.workspace]\nmembers = ["vad", "turns"]\n')
    before = project.published("vad"), project.published("turns")
    assert project.fix().returncode == 0
    assert (project.published("vad"), project.published("turns")) == before
    assert project.sync_afresh("--package=turns").ortboot("check").returncode == 0


def test_member_without_the_gpus_extra_does_not_get_the_wheel_without_its_libraries(project):
    project.write("lib/pyproject.toml", app_with("onnxruntime").replace("app", "lib"))
    project.with_uv(APP + '[tool.uv.workspace]\nmembers = ["lib"]\n')
    assert_declines(
        project, "an install of lib with no extra or group would not get", *T4, "--extra=gpu"
    )
    assert project.fix().returncode == 0


@pytest.mark.poetry
@pytest.mark.parametrize(
    "dependency", ["fastembed", "onnxruntime", "onnxruntime-gpu", "fastembed-gpu"]
)
def test_package_of_poetry_is_fixed_in_groups(project, dependency):
    before = project.with_poetry(app_with(dependency)).read()
    assert project.fix().returncode == 0 and project.read().startswith(before)
    only = [] if "gpu" in dependency else ["--only=main"]
    project.sh("rm", "-r", ".venv")
    project.with_pip(installer="Poetry").sh("poetry", "install", "--no-root", *only)
    assert project.ortboot("check").returncode == 0


def test_published_bound_is_not_loosened(project):
    project.with_uv(app_with("onnxruntime-gpu>=1.27") + BUILT)
    assert_declines(project, "onnxruntime-gpu>=1.27 rules out every stack")
    assert project.fix(*L4).returncode == 0


def test_extra_for_another_cuda_is_not_rewritten(project):
    extras = 'cuda12 = ["onnxruntime-gpu<1.27"]\ncuda13 = ["onnxruntime-gpu>=1.27"]\n'
    conflicts = '[tool.uv]\nconflicts = [[{extra = "cuda12"}, {extra = "cuda13"}]]\n'
    before = project.with_uv(ONLY_ORTBOOT + EXTRAS + extras + conflicts, "--extra=cuda13").exported(
        "--extra=cuda13"
    )
    assert_declines(project, "with the extra cuda13 would resolve")
    assert project.fix(*T4, "--extra=cuda12").returncode == 0
    assert on(LINUX, project.exported("--extra=cuda13")) == on(LINUX, before)


@pytest.mark.parametrize(
    "before, reason",
    [
        (app_with("fastembed", "torch"), "torch pins nvidia-cudnn-cu13==9.13.0, which"),
        (APP + EXTRAS + 'train = ["torch"]\n', "train would get both nvidia-cudnn-cu12 and"),
    ],
    ids=["installed", "in an extra"],
)
def test_torch_keeps_its_cudnn_in_a_lock(project, before, reason):
    assert_declines(project.with_uv(before), reason)
    assert project.fix(*L4).returncode == 0
    assert project.sync_afresh().ortboot("check").returncode == 0


def test_older_stack_is_taken_if_that_shares_a_pinned_cudnn(project):
    assert project.with_uv(app_with("fastembed", "paddlepaddle-gpu")).fix().returncode == 0
    assert project.sync_afresh().ortboot("check").returncode == 0
    assert project.installed()["onnxruntime-gpu"] == "1.18.1"


def test_fix_covers_the_pythons_of_its_line_and_names_the_others(project):
    shared = "onnxruntime; python_version >= '3.11' and python_version < '3.14'"
    before = app_with("onnxruntime<1.20; python_version < '3.11'", shared)
    done = project.with_uv(before.replace('">=3.11"', '">=3.10"')).fix()
    assert done.returncode == 0 and "This leaves out Python 3.10, 3.14," in done.out
    got = [real_orts(on(LINUX, project.exported(), f"3.{minor}")) for minor in (10, 13, 14)]
    assert got == [["onnxruntime"], ["onnxruntime-gpu"], []]


def test_package_is_not_downgraded_for_another_python_to_suit_the_empty_wheel(project):
    capped = ["onnxruntime", "onnxruntime<1.21; python_version < '3.11'"]
    project.index.add("fastembed", "0.9", requires=capped)
    assert project.with_uv(APP.replace("3.11", "3.10")).fix().returncode == 0
    assert on(LINUX, project.exported(), "3.10")["fastembed"] == "0.9"


def test_exclusion_for_one_package_is_understood(project):
    exclusion = '[{ package = { name = "fastembed" }, dependencies = ["onnxruntime"] }]'
    project.with_uv(
        f"{APP}{CPU_AND_GPU}[tool.uv]\nexclude-dependencies = {exclusion}\n", "--extra=gpu"
    )
    assert project.fix().returncode == 0 and not (project.home / "ortboot-wheels").exists()


def test_environment_yml_is_named(project):
    project.write("environment.yml", "dependencies:\n  - pip:\n    - onnxruntime-gpu>=1.16\n")
    project.with_pip("onnxruntime-gpu").write(".venv/conda-meta/python-3.11.7-0.json", "{}")
    done = project.fix()
    assert done.returncode == 0 and "environment.yml is not edited" in done.out


@pytest.mark.poetry
@pytest.mark.parametrize("dependency", ["fastembed", "onnxruntime"])
def test_poetry_never_gives_the_empty_wheel_to_another_platform(project, dependency):
    assert project.with_poetry(app_with(dependency)).fix().returncode == 0
    for command in (["update", "--lock"], ["lock", "--regenerate"]):
        project.sh("poetry", *command)
        locked = tomlkit.parse(project.read("poetry.lock"))["package"]
        wheels = [
            f"{e['name']}=={e['version']}; {e['markers']}" for e in locked if "onnx" in e["name"]
        ]
        assert on(MAC, map(Requirement, wheels)) == {"onnxruntime": "1.32.0"}


def test_projects_own_cudnn_is_not_taken_away(project):
    project.with_uv(app_with("fastembed", "nvidia-cudnn-cu13"))
    assert_declines(project, "would get both nvidia-cudnn-cu12 and nvidia-cudnn-cu13")
    assert project.fix(*L4).returncode == 0


def test_install_without_torch_gets_the_libraries_that_torch_brings(project):
    project.with_uv(APP + EXTRAS + 'train = ["torch"]\n', "--extra=train")
    assert project.fix(*L4).returncode == 0
    assert project.sync_afresh().ortboot("check").returncode == 0


def test_lines_that_were_printed_and_added_by_hand_are_the_projects_own(project):
    project.with_uv(app_with("onnxruntime-gpu>=1.27") + BUILT)
    printed = re.findall(r"^  (\S+; sys_platform.*)", project.fix().out, re.MULTILINE)
    project.write("pyproject.toml", app_with(*printed) + BUILT)
    project.sh("uv", "sync")
    before = project.published()
    assert project.ortboot("check", *T4).returncode == 0
    assert project.fix().returncode == 0 and project.published() == before
