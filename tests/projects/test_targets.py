"""The GPUs and drivers that a fix is for, and the part of the project that gets the GPU build."""

import shutil

import pytest
import tomlkit
from support.installers import APP, L4, T4


def test_every_driver_counts(project):
    project.with_pip().fix(*T4, *L4)
    assert project.installed()["onnxruntime-gpu"] == "1.26.0"


def test_project_remembers_its_targets(project):
    project.with_uv(APP + '[tool.ortboot]\ntargets = [{gpu = "T4", driver = "535"}]\n')
    assert project.ortboot("fix", "--yes").returncode == 0
    assert project.installed().get("onnxruntime-gpu") == "1.26.0"


def test_gpu_build_can_go_into_an_extra(project):
    assert project.with_uv(APP).fix(*T4, "--extra", "gpu").returncode == 0
    project.sh("uv", "sync", "--extra", "gpu")
    assert "CUDA" in project.providers()


@pytest.mark.parametrize("gpu, driver", [("V100", "590"), ("RTX 5090", "535")])
def test_driver_that_cannot_run_the_gpu_gets_no_plan(project, gpu, driver):
    done = project.with_pip().ortboot("fix", "--dry-run", "--gpu", gpu, "--driver", driver)
    assert done.returncode != 0
    assert "Traceback" not in done.out


def test_flags_are_remembered_for_check_and_a_colleague(project, tmp_path):
    project.with_uv(APP)
    colleagues = shutil.copytree(project.home / ".venv", tmp_path / "venv", symlinks=True)
    assert project.fix(*T4, *L4).returncode == 0
    assert tomlkit.parse(project.read())["tool"]["ortboot"]["targets"] == [
        {"gpu": "T4", "driver": "535"},
        {"gpu": "L4", "driver": "580"},
    ]
    pulled = project.read(), project.read("uv.lock")

    shutil.rmtree(project.home / ".venv")
    colleagues.rename(project.home / ".venv")
    assert project.ortboot("check").returncode == 1
    assert project.ortboot("fix", "--yes").returncode == 0
    assert (project.read(), project.read("uv.lock")) == pulled
    assert project.installed()["onnxruntime-gpu"] == "1.26.0"
    gate = project.ortboot("check")
    assert gate.returncode == 0 and "T4 (7.5) with driver 535" in gate.out


def test_only_upgrade_leaves_a_stack_that_works(project):
    project.with_uv(APP).fix(*T4)
    assert project.fix(*L4).returncode == 0
    assert project.installed()["onnxruntime-gpu"] == "1.26.0"
    assert project.fix("--upgrade").returncode == 0
    assert project.installed()["onnxruntime-gpu"] == "1.32.0" and "cu12" not in project.read()
    assert "There is nothing to do." in project.fix("--upgrade").out


def test_tensorrt_stays_in_the_stack_when_a_later_fix_does_not_name_it(project):
    project.with_uv(APP).fix()
    [old] = project.home.glob("ortboot-wheels/*")
    metadata = next(project.site.glob("onnxruntime-*/METADATA"))
    project.index.add("tensorrt-cu12-libs", "10.1")
    metadata.write_text(metadata.read_text() + "Requires-Dist: tensorrt-cu12-libs==10.*\n")
    assert project.fix(*T4, "--upgrade").returncode == 0
    assert project.installed()["tensorrt-cu12-libs"] == "10.1" and not old.exists()


def test_plan_lists_the_removal_of_an_empty_wheel_that_is_no_longer_used(project):
    project.with_uv(APP).fix(*L4)
    [old] = project.home.glob("ortboot-wheels/*")
    assert project.plan()["steps"][-1] == {"kind": "remove", "path": str(old)}
