import os
import shutil
import subprocess
import sys

import pytest
from support.world import World

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """ORTBOOT_TEST_REQUIRE lists markers, such as "gpu", whose tests may not be skipped."""
    report = (yield).get_result()
    required = os.environ.get("ORTBOOT_TEST_REQUIRE", "").split()
    if report.skipped and any(map(item.get_closest_marker, required)):
        report.outcome = "failed"
        report.longrepr = f"required by ORTBOOT_TEST_REQUIRE, but: {report.longrepr[-1]}"


@pytest.fixture(scope="session")
def linux_with_gcc():
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("needs Linux and gcc")


@pytest.fixture
def world(linux_with_gcc, tmp_path):
    """A machine with Python, NumPy and ortboot only."""
    return World(tmp_path)


@pytest.fixture
def working(world):
    """A machine on which everything is right, with two GPUs."""
    return world.add_ort().add_wheels().add_driver()


@pytest.fixture(scope="session")
def no_driver():
    code = "import ctypes; ctypes.CDLL('libcuda.so.1')"
    if subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0:
        pytest.skip("this machine has an NVIDIA driver")
