import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import child_coverage, machine, stub_cuda
from support.world import World

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A background job ignores SIGINT, and nohup SIGHUP. So would each process that a test interrupts,
# as an ignored signal is inherited; one with a handler is not.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """ORTBOOT_TEST_REQUIRE lists markers, such as "gpu", whose tests may not be skipped."""
    report = (yield).get_result()
    required = os.environ.get("ORTBOOT_TEST_REQUIRE", "").split()
    if report.skipped and any(map(item.get_closest_marker, required)):
        report.outcome = "failed"
        report.longrepr = f"required by ORTBOOT_TEST_REQUIRE, but: {report.longrepr[-1]}"


@pytest.fixture(scope="session", autouse=True)
def coverage_of_children(tmp_path_factory):
    """Under `coverage run`, add what the child processes did to this process's measurement."""
    measurement = "coverage" in sys.modules and sys.modules["coverage"].Coverage.current()
    if not measurement:
        yield
        return
    folder = tmp_path_factory.mktemp("coverage")
    child_coverage.start(folder)
    yield
    measurement.get_data().add_arcs(child_coverage.recorded_arcs(folder))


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


@pytest.fixture(params=stub_cuda.RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def installed_release(linux_with_gcc):
    """Return a function that gives the shared environment of a release of onnxruntime-gpu."""
    if not machine.uv():
        pytest.skip("needs uv")
    return stub_cuda.install


@pytest.fixture
def provider(installed_release, release, tmp_path):
    """ONNX Runtime's real CUDA provider, on libraries that compute nothing."""
    return stub_cuda.use(installed_release(release), tmp_path)


@pytest.fixture(scope="session")
def no_driver():
    code = "import ctypes; ctypes.CDLL('libcuda.so.1')"
    if subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0:
        pytest.skip("this machine has an NVIDIA driver")
