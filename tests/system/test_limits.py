"""Real limits of the process. Each is named, and none gets an install command."""

import os

import numpy
import pytest
from onnx import helper
from support import models, native

SESSION = "ortboot.create_session('model.onnx')"
ALLOW_MIB = """
import resource
def allow(mib, kind=resource.RLIMIT_AS, row="VmSize"):
    used = next(int(line.split()[1]) for line in open("/proc/self/status") if row in line)
    resource.setrlimit(kind, (used * 1024 + mib * 2**20, resource.getrlimit(kind)[1]))
"""
LEAVE_DESCRIPTORS = """
import resource
def leave(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    held = []
    try:
        while True: held.append(os.dup(1))
    except OSError:
        for _ in range(count): os.close(held.pop())
    return held
"""


def assert_limit(problem, words):
    assert (problem["code"], problem["fix"]) == ("process-limit", []), problem["text"]
    assert words in problem["text"] and "ORTBOOT_IGNORE" not in problem["text"]


@pytest.mark.parametrize(
    "limit, words", [("", "ulimit -v"), (", resource.RLIMIT_DATA, 'VmData'", "ulimit -d")]
)
def test_library_that_does_not_fit(working, limit, words):
    folder = working.wheel_file("libcurand.so.10").parent
    native.library(folder, "libcurand.so.10", source="char table[1 << 30];")
    code = f"{ALLOW_MIB}allow(500{limit}); tell(attempt(ortboot.preload))"
    assert_limit(working.run(code), words)


def test_driver_that_does_not_fit(working):
    """The real cuInit reserves 12 GiB of addresses, and returns 2 if it cannot."""
    code = f"{ALLOW_MIB}allow(4000); tell(attempt(lambda: {SESSION}))"
    assert_limit(working.run(code, FAKE_INIT=2), "address space is limited to")


def test_limit_is_not_blamed_for_a_full_gpu(working):
    code = f"{ALLOW_MIB}allow(400_000); tell(attempt(lambda: {SESSION})['code'])"
    assert working.run(code, FAKE_CONTEXT=2) == "out-of-memory"


def test_under_a_limit_the_driver_starts_after_the_imports(working):
    """Beside it, NumPy's OpenBLAS has found no addresses left and ended the process."""
    assert working.run(f"""{ALLOW_MIB}
import time
allow(400_000)
early = []
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime" and not early:
        time.sleep(0.3)
        early.append(os.path.exists(os.environ["FAKE_LOG"]))
sys.addaudithook(watch)
ortboot.warm_up(), {SESSION}
tell(early)
""") == [False]


def test_no_memory_left_at_all_is_no_hang(working):
    (working.site / "coverage.pth").unlink(missing_ok=True)  # which would need some
    code = f"""{ALLOW_MIB}
import signal
ortboot.resolve(), ortboot.create_session, signal.alarm(60)
allow(0)
tell(attempt(lambda: {SESSION}))
"""
    assert_limit(working.run(code), "ulimit -v")


def test_model_that_does_not_fit(working):
    weights = {"w": numpy.ones((4096, 8192), "float32")}
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    model = models.build([node], {"x": (1, 4096)}, {"y": (1, 8192)}, weights)
    (working.home / "large.onnx").write_bytes(model.SerializeToString())
    code = f"{ALLOW_MIB}{SESSION}; allow(60); tell(attempt(ortboot.create_session, 'large.onnx'))"
    assert_limit(working.run(code), "ulimit -v")


@pytest.mark.parametrize("call", ["ortboot.resolve()", "ortboot.preload()", SESSION])
def test_no_descriptors_and_then_enough(working, call):
    problem, later = working.run(f"""{LEAVE_DESCRIPTORS}
ortboot.create_session, ortboot.is_available, ortboot.preload, ortboot.resolve
held = leave(0)
problem = attempt(lambda: {call})
assert ortboot.is_available() is False
for descriptor in held: os.close(descriptor)
tell([problem, ortboot.is_available()])
""")
    assert_limit(problem, "It may have 200 (`ulimit -n`)")
    assert later


def test_no_descriptor_for_the_model(working):
    code = f"{LEAVE_DESCRIPTORS}{SESSION}; leave(0); tell(attempt(lambda: {SESSION}))"
    assert_limit(working.run(code), "ulimit -n")


def test_too_few_descriptors_for_the_driver(working):
    """The real one returns 304 with fewer than about 35."""
    code = f"{LEAVE_DESCRIPTORS}leave(20); tell(attempt(lambda: {SESSION}))"
    assert_limit(working.run(code, FAKE_CONTEXT=304), "ulimit -n")
    assert working.error(SESSION, FAKE_CONTEXT=304)["code"] == "driver-broken"


def test_too_few_descriptors_for_a_child_do_not_start_cuda_here(working):
    code = "ortboot.is_available(9); leave(3); tell([os.getpid(), ortboot.is_available()])"
    pid, answer = working.run(LEAVE_DESCRIPTORS + code)
    assert not answer and pid not in {who for who, _, _ in working.driver_calls()}


def test_noexec_mount(working):
    working.with_mount(working.site / "nvidia", "noexec")
    assert_limit(working.error(SESSION), "mounted noexec")
    system = native.toolkit(working.root / "usr/lib64")
    assert {path.parent for path, _ in working.preload().values()} == {system}


def test_onnxruntime_on_a_noexec_mount(working):
    [extension] = working.capi.glob("onnxruntime_pybind11_state*")
    content = extension.read_bytes()
    working.write(extension).write_bytes(content)  # in place of the link
    assert_limit(working.with_mount(working.capi, "noexec").error(SESSION), "mounted noexec")


@pytest.mark.parametrize(
    "path",
    [
        "nvidia",
        "nvidia/cudnn",
        "nvidia/cudnn/lib",
        "nvidia/cuda_runtime",
        "nvidia/curand/lib/libcurand.so.10",
        "onnxruntime",
        "onnxruntime/capi",
        "onnxruntime/capi/libonnxruntime_providers_cuda.so",
        "onnxruntime/capi/_pybind_state.py",
        "../../../../driver/libcuda.so.1",
    ],
)
def test_path_that_this_user_may_not_read(working, path):
    closed = (working.site / path).resolve()
    closed.chmod(0)
    try:
        problem = working.without_roots_rights().error(SESSION)
    finally:
        closed.chmod(0o755)
    assert_limit(problem, str(closed))
    assert "chmod" in problem["text"]


@pytest.mark.parametrize("path", ["private", "venv/lib/nvidia/cufft"])
def test_closed_folder_that_would_not_hold_the_library_is_not_blamed(working, path):
    working.wheel_file("libcurand.so.10").unlink()
    (working.home / path).mkdir(mode=0, parents=True)
    env = {"PYTHONPATH": f"{working.home}/private:{working.home}/venv/lib"}
    try:
        problem = working.without_roots_rights().error("ortboot.preload()", **env)
    finally:
        (working.home / path).chmod(0o755)
    assert problem["code"] == "library-missing" and "nvidia-curand" in problem["fix"][0]


def test_executable_stack(working):
    problem = working.error(SESSION, FAKE_ORT="executable-stack", GLIBC_TUNABLES="a.b=1")
    assert problem["code"] == "ort-incompatible" and "glibc 2.41" in problem["text"]
    assert problem["fix"] == ["export GLIBC_TUNABLES=a.b=1:glibc.rtld.execstack=2"]


def test_no_static_tls(working):
    source = """
        __thread char room[1 << 20] __attribute__((tls_model("initial-exec")));
        char *use(void) { return room; }
    """
    native.library(working.wheel_file("libcurand.so.10").parent, "libcurand.so.10", source=source)
    assert_limit(working.error("ortboot.preload()"), "LD_PRELOAD")


def test_provider_that_does_not_fit(working):
    name, table = "libonnxruntime_providers_cuda.so", "char table[1 << 30];"
    provider = native.library(working.capi, name, ["libcudart.so.12"], table)
    os.truncate(provider, 2**30)  # sparse
    code = f"import onnxruntime{ALLOW_MIB}allow(600); tell(attempt(lambda: {SESSION}))"
    assert_limit(working.run(code), "ulimit -v")


def test_closed_folder_does_not_mask_a_fault_that_shows(working):
    native.cudnn(working.site / "nvidia/cudnn/lib", cuda=13)
    (working.root / "opt/cuda").mkdir(mode=0, parents=True)
    try:
        problem = working.without_roots_rights().error("ortboot.preload()")
    finally:
        (working.root / "opt/cuda").chmod(0o755)
    assert problem["code"] == "library-mismatch"
