"""Which libraries a process keeps when ONNX Runtime is reinstalled under it."""

import ctypes
import os
import shutil

import pytest
from support.inside import attempt
from support.world import World

import ortboot


@pytest.fixture
def other(linux_with_gcc, tmp_path):
    """Return another machine, whose ONNX Runtime takes the place of this one's."""
    (tmp_path / "other").mkdir()
    return World(tmp_path / "other")


def reinstall_ort(site, new_site):
    """Replace the package as pip does, which renames the old folder before it deletes it."""
    os.rename(site / "onnxruntime", site / "~nnxruntime")
    os.rename(new_site / "onnxruntime", site / "onnxruntime")
    shutil.rmtree(site / "~nnxruntime")


@pytest.mark.parametrize("has_a_session", [False, True])
def test_libraries_are_kept_only_for_a_provider_that_is_loaded(working, other, has_a_session):
    site, new_site = working.site, other.add_ort(13, "1.99.0").site

    def program():
        ortboot.preload()
        if has_a_session:
            ortboot.create_session("model.onnx")
        reinstall_ort(site, new_site)
        error = attempt(ortboot.preload)
        return error and error["code"]

    assert working.run(program) == (None if has_a_session else "library-mismatch")


def test_working_process_can_still_use_another_gpu(working, other):
    site, new_site = working.site, other.add_ort(13, "1.99.0").site

    def program():
        ortboot.create_session("model.onnx")
        reinstall_ort(site, new_site)
        return attempt(ortboot.create_session, "model.onnx", 1)

    assert working.run(program) is None


def test_loaded_provider_that_never_worked_needs_a_restart(world, other):
    world.add_ort(13, "1.32.0").add_wheels(13).add_driver()
    site, new_site = world.site, other.add_ort(12, "1.23.2").add_wheels(12).site

    def program():
        before = attempt(ortboot.create_session, "model.onnx")
        ctypes.CDLL(str(site / "onnxruntime/capi/libonnxruntime_providers_cuda.so"))
        reinstall_ort(site, new_site)
        shutil.rmtree(site / "nvidia")
        os.rename(new_site / "nvidia", site / "nvidia")
        return before["code"], attempt(ortboot.create_session, "model.onnx")["code"]

    assert world.run(program, FAKE_VERSION=12040) == ["driver-too-old", "restart-needed"]
