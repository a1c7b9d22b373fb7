"""A fix that is run under a live process, as in a notebook."""

import importlib
import os
import shutil

import pytest
from support import native
from support.inside import attempt
from support.world import World

import ortboot


@pytest.fixture
def fixed(linux_with_gcc, tmp_path):
    """Another machine, whose packages take the place of this one's."""
    (tmp_path / "fixed").mkdir()
    return World(tmp_path / "fixed")


def create():
    return ortboot.create_session("model.onnx")


def replace_packages(names, site, new_site):
    for name in names:
        shutil.rmtree(os.path.join(site, name), ignore_errors=True)
        shutil.move(os.path.join(new_site, name), site)


def before_and_after(world, fixed, packages, call=create, imported=None, **env):
    """Return the code of a call's error before packages are replaced, and its error afterwards."""
    site, new_site = str(world.site), str(fixed.site)

    def program():
        if imported:
            importlib.import_module(imported)
        before = attempt(call)
        replace_packages(packages, site, new_site)
        return before and before["code"], attempt(call)

    return world.run(program, **env)


def assert_restart(problem):
    assert (problem["code"], problem["fix"]) == ("restart-needed", []), problem["text"]
    assert "Restart" in problem["text"]


def with_an_extension_of_its_own(world):
    """Put a copy in place of the link, so that the file is gone once it has been replaced."""
    [extension] = world.capi.glob("onnxruntime_pybind11_state*")
    source = extension.resolve()
    extension.unlink()
    shutil.copy(source, extension)
    return world


def test_cpu_wheel_replaced_by_the_same_release(world, fixed):
    with_an_extension_of_its_own(world.add_cpu_ort()).add_wheels().add_driver()
    fixed.add_ort()
    before, after = before_and_after(world, fixed, ["onnxruntime"], imported="onnxruntime")
    assert before == "ort-cpu-only"
    assert_restart(after)


def test_other_answers_agree_and_the_cpu_still_works(world, fixed):
    site, new_site = str(world.site), str(fixed.site)

    def program():
        importlib.import_module("onnxruntime")
        replace_packages(["onnxruntime"], site, new_site)
        report = ortboot.diagnose()
        return [
            ortboot.is_available(),
            report.problems[0].code,
            str(report).splitlines()[-1],
            ortboot.create_session("model.onnx", fallback="cpu").get_providers(),
        ]

    world.add_cpu_ort().add_wheels().add_driver()
    fixed.add_ort(version="1.99.0")
    assert world.run(program) == [
        False,
        "restart-needed",
        "The GPU works, but this process cannot use it.",
        ["CPUExecutionProvider"],
    ]


def test_half_of_a_fix_gets_the_rest_of_it(world, fixed):
    world.add_ort(13, "1.32.0").add_wheels(13).add_driver()
    fixed.add_ort(12, "1.23.2").add_wheels(12)
    before, after = before_and_after(world, fixed, ["onnxruntime"], FAKE_VERSION=12040)
    assert before == "driver-too-old" and after["code"] == "library-mismatch"
    assert "nvidia-cublas-cu12" in after["fix"][-1]


def test_build_replaced_by_one_for_an_older_driver(world, fixed):
    world.add_ort(13, "1.32.0").add_wheels(13).add_driver()
    fixed.add_ort(12, "1.23.2").add_wheels(12)
    before, after = before_and_after(world, fixed, ["onnxruntime", "nvidia"], FAKE_VERSION=12040)
    assert before == "driver-too-old"
    assert_restart(after)


def test_loaded_cudnn_replaced(working, fixed):
    native.cudnn(working.site / "nvidia/cudnn/lib", release=(9, 2, 0), only=["adv"])
    fixed.add_wheels()
    before, after = before_and_after(working, fixed, ["nvidia"], lambda: ortboot.preload())
    assert before == "library-mismatch"
    assert_restart(after)


def test_numpy_replaced(world, fixed):
    def fall_back():
        ortboot.create_session("model.onnx", fallback="cpu")

    world.add_ort(11, "1.16.3").add_wheels(11)
    native.library(world.capi, next(world.capi.glob("onnxruntime_pybind11_state*")).name)
    for machine, version in ((world, "2.1.0"), (fixed, "1.26.4")):
        (machine.site / "numpy").unlink()
        machine.write(machine.site / "numpy/__init__.py", f"__version__ = '{version}'")
        machine.write(machine.site / "numpy/version.py", f"version = '{version}'")
    before, after = before_and_after(world, fixed, ["numpy"], fall_back, imported="numpy")
    assert before == "ort-incompatible"
    assert_restart(after)


def test_missing_library_needs_no_restart(working, fixed):
    working.wheel_file("libcurand.so.10").unlink()
    outcome = before_and_after(working, fixed.add_wheels(), ["nvidia"], imported="onnxruntime")
    assert outcome == ["library-missing", None]


def test_process_that_works_goes_on_working_under_an_upgrade(working, fixed):
    def call():
        ortboot.providers()
        create()

    fixed.add_ort(13, "1.99.0")  # Its libraries have yet to be installed.
    assert before_and_after(working, fixed, ["onnxruntime"], call) == [None, None]
