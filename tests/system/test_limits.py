"""Real limits of the process. Each must be named, and none may get an install command."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from support import native
from support.inside import attempt, in_a_fork

import ortboot
from ortboot._system import limits, threads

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


def test_memory_error_under_a_limit_names_it(world):
    def program():
        allow_memory(100)
        try:
            bytes(2**30)
        except MemoryError as error:
            return limits.from_exception(error).message

    assert "ulimit -v" in world.run(program)


def test_task_with_little_memory_left_starts_no_thread(world):
    """Thread.start waits for ever if the new thread has no memory for its first frame."""

    def runs_in_this_thread():
        return threads.Task("test", threading.get_ident).result() == threading.get_ident()

    def program():
        with_plenty = runs_in_this_thread()
        allow_memory(20)
        return with_plenty, runs_in_this_thread()

    assert world.run(program) == [False, True]


def test_no_memory_left_at_all_is_no_hang(working):
    """Which exception ends the program depends on the allocation that is the first to fail."""
    (working.site / "coverage.pth").unlink(missing_ok=True)  # Measuring would need memory.

    def program():
        ortboot.resolve()
        assert ortboot.create_session  # Naming it imports ortboot's own modules.
        signal.alarm(60)
        allow_memory(0)
        create_session()

    done = working.command(working.python, working.script(program))
    assert done.returncode == 1, done.stderr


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


def test_file_that_this_user_may_not_read_is_named(working):
    below_site = [
        "nvidia/curand/lib/libcurand.so.10",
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


def test_folder_that_this_user_may_not_read_counts_as_empty(working):
    folders = [str(working.site / name) for name in ("nvidia", "nvidia/cudnn", "onnxruntime/capi")]

    def program():
        assert ortboot.create_session
        return [error_without_access(folder, create_session)["code"] for folder in folders]

    working.record("onnxruntime-gpu", "1.23.2")
    codes = working.without_roots_rights().run(program)
    assert codes == ["library-missing", "library-missing", "ort-conflict"]


def test_executable_stack(working):
    error = working.error(create_session, FAKE_ORT="executable-stack", GLIBC_TUNABLES="a.b=1")
    assert error["code"] == "ort-incompatible" and "glibc 2.41" in error["text"]
    assert error["fix"] == ["export GLIBC_TUNABLES=a.b=1:glibc.rtld.execstack=2"]


def test_no_static_tls(working):
    source = (Path(__file__).parent / "programs" / "static_tls.c").read_text()
    native.library(working.wheel_file("libcurand.so.10").parent, "libcurand.so.10", source=source)
    assert_limit(working.error(lambda: ortboot.preload()), "LD_PRELOAD")
