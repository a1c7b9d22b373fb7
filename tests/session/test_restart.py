"""A fix that is run under a live process, as in a notebook."""

import shutil

import pytest
from support import native
from support.world import World

SESSION = "ortboot.create_session('model.onnx')"


@pytest.fixture
def fixed(linux_with_gcc, tmp_path):
    """Another machine, whose packages take the place of this one's."""
    (tmp_path / "fixed").mkdir()
    return World(tmp_path / "fixed")


def before_and_after(world, fixed, packages, call=SESSION, first="", **env):
    return world.run(
        f"""
        import shutil
        {first}
        before = attempt(lambda: {call})
        for name in {packages}:
            shutil.rmtree(os.path.join({str(world.site)!r}, name), ignore_errors=True)
            shutil.move(os.path.join({str(fixed.site)!r}, name), {str(world.site)!r})
        after = attempt(lambda: {call})
        tell([before and before["code"], after])
        """,
        **env,
    )


def assert_restart(problem):
    assert (problem["code"], problem["fix"]) == ("restart-needed", []), problem["text"]
    assert "Restart" in problem["text"]


def with_an_extension_of_its_own(world):
    """A copy in place of the link, so that it is gone once it has been replaced."""
    [extension] = world.capi.glob("onnxruntime_pybind11_state*")
    source = extension.resolve()
    extension.unlink()
    shutil.copy(source, extension)
    return world


def test_cpu_wheel_replaced_by_the_same_release(world, fixed):
    with_an_extension_of_its_own(world.add_cpu_ort()).add_wheels().add_driver()
    fixed.add_ort()
    before, after = before_and_after(world, fixed, ["onnxruntime"], first="import onnxruntime")
    assert before == "ort-cpu-only"
    assert_restart(after)


def test_other_answers_agree_and_the_cpu_still_works(world, fixed):
    world.add_cpu_ort().add_wheels().add_driver()
    fixed.add_ort(version="1.99.0")
    assert world.run(f"""
        import onnxruntime, shutil
        shutil.rmtree({str(world.capi.parent)!r})
        shutil.move({str(fixed.capi.parent)!r}, {str(world.site)!r})
        report = ortboot.diagnose()
        tell([ortboot.is_available(), report.problems[0].code, str(report).splitlines()[-1],
              {SESSION[:-1]}, fallback="cpu").get_providers()])
    """) == [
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
    before, after = before_and_after(working, fixed.add_wheels(), ["nvidia"], "ortboot.preload()")
    assert before == "library-mismatch"
    assert_restart(after)


def test_numpy_replaced(world, fixed):
    world.add_ort(11, "1.16.3").add_wheels(11)
    native.library(world.capi, next(world.capi.glob("onnxruntime_pybind11_state*")).name)
    (world.site / "numpy").unlink()
    for machine, version in ((world, "2.1.0"), (fixed, "1.26.4")):
        (machine.site / "numpy").unlink(missing_ok=True)
        machine.write(machine.site / "numpy/__init__.py", f"__version__ = '{version}'")
        machine.write(machine.site / "numpy/version.py", f"version = '{version}'")
    call = f"{SESSION[:-1]}, fallback='cpu')"
    before, after = before_and_after(world, fixed, ["numpy"], call, first="import numpy")
    assert before == "ort-incompatible"
    assert_restart(after)


def test_missing_library_needs_no_restart(working, fixed):
    working.wheel_file("libcurand.so.10").unlink()
    outcome = before_and_after(working, fixed.add_wheels(), ["nvidia"], first="import onnxruntime")
    assert outcome == ["library-missing", None]


def test_process_that_works_goes_on_working_under_an_upgrade(working, fixed):
    fixed.add_ort(13, "1.99.0")  # whose libraries have yet to come
    call = f"ortboot.providers() and {SESSION}"
    assert before_and_after(working, fixed, ["onnxruntime"], call) == [None, None]
