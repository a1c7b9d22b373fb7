"""`fix` cures the commonest project of each installer: one dependency needs the CPU wheel."""

import pytest
from support.installers import APP, T4


def assert_fix_cures(project):
    assert project.ortboot("check", *T4).returncode == 1
    done = project.fix()
    assert done.returncode == 0 and "Fixed. Call `ortboot.preload()`" in done.out
    assert "\n  onnxruntime-gpu (none) -> 1.26.0\n" in done.out
    assert "CUDA" in project.providers()
    assert project.installed()["onnxruntime-gpu"] == "1.26.0"
    return done.out


def test_pip(project):
    assert_fix_cures(project.with_pip("fastembed"))


def test_uv(project):
    shown = assert_fix_cures(project.with_uv(APP))
    assert '\n    +onnxruntime = { path = "ortboot-wheels/' in shown
    assert "requires onnxruntime-gpu>=1.19,<1.27 nvidia-" in shown
    assert "\n    +onnxruntime-gpu 1.26.0\n" in shown, "This is the diff of the lock."


@pytest.mark.poetry
def test_poetry(project):
    assert_fix_cures(project.with_poetry(APP))
