"""Real limits of the process. Each must be named, and none may get an install command."""

import os
import sys
from pathlib import Path

import pytest
from support import native
from support.inside import attempt, in_a_fork

import ortboot

GIB_OF_DATA = "char table[1 << 30];"


def create_session():
    return ortboot.create_session("model.onnx")


def allow_memory(mib, limit="RLIMIT_AS", usage="VmSize"):
    """Limit this process to what it uses now, plus so many MiB."""
    import resource

    with open("/proc/self/status") as status:
        used_kib = next(int(line.split()[1]) for line in status if usage in line)
    kind = getattr(resource, limit)
    resource.setrlimit(kind, (used_kib * 1024 + mib * 2**20, resource.getrlimit(kind)[1]))


def leave_descriptors(count):
    """Use up all but `count` of 200 file descriptors, and return those that are held."""
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    held = []
    try:
        while True:
            held.append(os.dup(1))
    except OSError:
        for _ in range(count):
            os.close(held.pop())
    return held


def assert_limit(error, words):
    assert (error["code"], error["fix"]) == ("process-limit", []), error["text"]
    assert words in error["text"] and "ORTBOOT_IGNORE" not in error["text"]


@pytest.mark.parametrize(
    "limit, usage, words",
    [("RLIMIT_AS", "VmSize", "ulimit -v"), ("RLIMIT_DATA", "VmData", "ulimit -d")],
)
def test_library_that_does_not_fit(working, limit, usage, words):
    folder = working.wheel_file("libcurand.so.10").parent
    native.library(folder, "libcurand.so.10", source=GIB_OF_DATA)

    def program():
        allow_memory(500, limit, usage)
        ortboot.preload()

    assert_limit(working.error(program), words)


def test_driver_that_does_not_fit(working):
    """The real cuInit reserves 12 GiB of addresses, and returns 2 if it cannot."""

    def program():
        allow_memory(4000)
        create_session()

    assert_limit(working.error(program, FAKE_INIT=2), "address space is limited to")


def test_limit_is_not_blamed_for_a_full_gpu(working):
    def program():
        allow_memory(400_000)
        create_session()

    assert working.error(program, FAKE_CONTEXT=2)["code"] == "out-of-memory"


def test_under_a_limit_the_driver_starts_after_the_imports(working):
    """If both start at once, NumPy's OpenBLAS may find no addresses left and end the process."""

    def program():
        import time

        allow_memory(400_000)
        driver_had_started = []

        def watch(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime" and not driver_had_started:
                time.sleep(0.3)  # A background thread, if there were one, would get ahead.
                driver_had_started.append(os.path.exists(os.environ["FAKE_LOG"]))

        sys.addaudithook(watch)
        ortboot.warm_up()
        create_session()
        return driver_had_started

    assert working.run(program) == [False]


def test_system_error_is_a_lack_of_memory_only_if_there_is_none(world):
    def program():
        from ortboot._system import limits

        with_memory = limits.from_exception(SystemError())
        allow_memory(0)
        return with_memory, limits.from_exception(SystemError()).code, limits.can_allocate(2**20)

    (world.site / "coverage.pth").unlink(missing_ok=True)
    assert world.run(program) == [None, "process-limit", True], "the reserve is free for the report"


def test_no_memory_left_at_all_is_no_hang(working):
    (working.site / "coverage.pth").unlink(missing_ok=True)  # Measuring would need memory.

    def program():
        import signal

        ortboot.resolve()
        assert ortboot.create_session  # Naming it imports ortboot's own modules.
        signal.alarm(60)
        allow_memory(0)
        create_session()

    assert_limit(working.error(program), "ulimit -v")


def test_model_that_does_not_fit(working):
    import numpy
    from onnx import helper
    from support import models

    weights = {"w": numpy.ones((4096, 8192), "float32")}
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    model = models.build([node], {"x": (1, 4096)}, {"y": (1, 8192)}, weights)
    (working.home / "large.onnx").write_bytes(model.SerializeToString())

    def program():
        create_session()
        allow_memory(60)
        ortboot.create_session("large.onnx")

    assert_limit(working.error(program), "ulimit -v")


def test_provider_that_does_not_fit(working):
    name = "libonnxruntime_providers_cuda.so"
    provider = native.library(working.capi, name, ["libcudart.so.12"], GIB_OF_DATA)
    os.truncate(provider, 2**30)  # The file is sparse, so this takes no space.

    def program():
        import onnxruntime  # noqa: F401

        allow_memory(600)
        create_session()

    assert_limit(working.error(program), "ulimit -v")


def test_no_descriptors_and_then_enough(working):
    def program():
        calls = [ortboot.resolve, ortboot.preload, create_session]
        assert ortboot.create_session and ortboot.is_available  # Naming them imports their modules.
        held = leave_descriptors(0)
        errors = [attempt(call) for call in calls]
        available_before = ortboot.is_available()
        for descriptor in held:
            os.close(descriptor)
        return errors, available_before, ortboot.is_available()

    errors, available_before, available_after = working.run(program)
    for error in errors:
        assert_limit(error, "It may have 200 (`ulimit -n`)")
    assert (available_before, available_after) == (False, True)


def test_no_descriptor_for_the_model(working):
    def program():
        create_session()
        leave_descriptors(0)
        create_session()

    assert_limit(working.error(program), "ulimit -n")


def test_too_few_descriptors_for_the_driver(working):
    """The real driver returns 304 if it has fewer than about 35."""

    def program():
        with_plenty = in_a_fork(lambda: attempt(create_session))
        leave_descriptors(20)
        return with_plenty, attempt(create_session)

    with_plenty, with_few = working.run(program, FAKE_CONTEXT=304)
    assert with_plenty["code"] == "driver-broken"
    assert_limit(with_few, "ulimit -n")


def test_too_few_descriptors_for_a_child_do_not_start_cuda_here(working):
    def program():
        ortboot.is_available(9)
        leave_descriptors(3)
        return os.getpid(), ortboot.is_available()

    pid, is_available = working.run(program)
    assert not is_available
    assert pid not in {caller for caller, _, _ in working.driver_calls()}


def test_wheels_on_a_noexec_mount(working):
    working.with_mount(working.site / "nvidia", "noexec")
    assert_limit(working.error(create_session), "mounted noexec")
    system = native.toolkit(working.root / "usr/lib64")
    assert {path.parent for path, _ in working.preload().values()} == {system}


def test_onnxruntime_on_a_noexec_mount(working):
    [extension] = working.capi.glob("onnxruntime_pybind11_state*")
    content = extension.read_bytes()
    working.write(extension).write_bytes(content)  # A link would lead out of the mount.
    working.with_mount(working.capi, "noexec")
    assert_limit(working.error(create_session), "mounted noexec")


def error_without_access(path, call):
    """Return the error of a call in a fork, while this user may not read a path."""
    os.chmod(path, 0)
    try:
        return in_a_fork(lambda: attempt(call))
    finally:
        os.chmod(path, 0o755)


def test_path_that_this_user_may_not_read_is_named(working):
    below_site = [
        "nvidia",
        "nvidia/cudnn",
        "nvidia/cudnn/lib",
        "nvidia/cuda_runtime",
        "nvidia/curand/lib/libcurand.so.10",
        "onnxruntime",
        "onnxruntime/capi",
        "onnxruntime/capi/libonnxruntime_providers_cuda.so",
        "onnxruntime/capi/_pybind_state.py",
    ]
    paths = [str(working.site / path) for path in below_site]
    paths.append(str(working.home / "driver/libcuda.so.1"))

    def program():
        assert ortboot.create_session  # The forks share the cost of this import.
        return [error_without_access(path, create_session) for path in paths]

    for path, error in zip(paths, working.without_roots_rights().run(program)):
        assert_limit(error, path)
        assert "chmod" in error["text"]


def test_unreadable_folders_that_would_not_hold_the_library_are_not_blamed(working):
    working.wheel_file("libcurand.so.10").unlink()
    folders = [working.home / "private", working.home / "venv/lib/nvidia/cufft"]
    for folder in folders:
        folder.mkdir(mode=0, parents=True)
    env = {"PYTHONPATH": f"{working.home}/private:{working.home}/venv/lib"}
    try:
        error = working.without_roots_rights().error(lambda: ortboot.preload(), **env)
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert error["code"] == "library-missing" and "nvidia-curand" in error["fix"][0]


def test_unreadable_folder_does_not_mask_a_fault_that_shows(working):
    native.cudnn(working.site / "nvidia/cudnn/lib", cuda=13)
    folder = str(working.root / "opt/cuda")
    os.makedirs(folder)
    working.without_roots_rights()
    error = working.run(lambda: error_without_access(folder, ortboot.preload))
    assert error["code"] == "library-mismatch"


def test_executable_stack(working):
    error = working.error(create_session, FAKE_ORT="executable-stack", GLIBC_TUNABLES="a.b=1")
    assert error["code"] == "ort-incompatible" and "glibc 2.41" in error["text"]
    assert error["fix"] == ["export GLIBC_TUNABLES=a.b=1:glibc.rtld.execstack=2"]


def test_no_static_tls(working):
    source = (Path(__file__).parent / "programs" / "static_tls.c").read_text()
    native.library(working.wheel_file("libcurand.so.10").parent, "libcurand.so.10", source=source)
    assert_limit(working.error(lambda: ortboot.preload()), "LD_PRELOAD")
