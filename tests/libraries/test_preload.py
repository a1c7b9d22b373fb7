"""Loading, with the real dynamic loader and stand-in libraries."""

import ctypes
import os
import shutil
import sys

import pytest
from support import native
from support.inside import attempt, mapped

import ortboot
from ortboot._data.libraries import cudnn_names


@pytest.fixture
def driverless(world):
    """Return a machine with no driver, where an error's fix is planned without a second process."""
    return world.add_ort().add_wheels()


def mapped_wheels():
    return [path for path in mapped() if "/nvidia/" in path]


@pytest.mark.parametrize("cuda", [11, 12, 13])
def test_provider_loads_only_after_preload(world, cuda):
    world.add_ort(cuda).add_wheels(cuda)
    provider = str(world.capi / "libonnxruntime_providers_cuda.so")

    def program():
        try:
            ctypes.CDLL(provider)
        except OSError as error:
            plan = ortboot.preload()
            ctypes.CDLL(provider)
            return str(error), plan.libraries, mapped()
        raise AssertionError("the provider loaded without help")

    first_try, libraries, in_process = world.run(program)
    assert "cannot open shared object file" in first_try
    loaded_names, paths, sources = map(set, zip(*libraries))
    cudnn = cudnn_names("linux", native.cudnn_major(cuda))
    assert {*native.names(cuda).values(), *cudnn} <= loaded_names
    assert set(map(os.path.realpath, paths)) <= set(in_process)
    assert sources == {"wheel"}


def test_preload_changes_nothing_else(working):
    (working.site / "coverage.pth").unlink(missing_ok=True)  # It has imports of its own.

    def program():
        before = dict(os.environ)
        ortboot.preload()
        slow = ("onnxruntime", "torch", "numpy", "packaging", "importlib.metadata")
        return {
            "environment": before == dict(os.environ),
            "imported": [name for name in slow if name in sys.modules],
            "mapped": [path for path in mapped() if "libcuda.so" in path or "providers" in path],
            "global": hasattr(ctypes.CDLL(None), "cublas_works"),
        }

    seen = working.run(program)
    assert seen == {"environment": True, "imported": [], "mapped": [], "global": False}


def test_resolve_loads_nothing_and_agrees_with_preload(working):
    def program():
        plan = ortboot.resolve()
        assert plan.libraries and not mapped_wheels()
        return plan == ortboot.preload()

    assert working.run(program)


def test_preload_is_idempotent_across_threads(working):
    def program():
        from concurrent.futures import ThreadPoolExecutor

        plans = list(ThreadPoolExecutor(8).map(lambda _: ortboot.preload(), range(16)))
        return all(plan is plans[0] for plan in plans)

    assert working.run(program)


def test_nothing_is_printed(working):
    done = working.command(working.python, "-c", "import ortboot; ortboot.preload()")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_choices_go_to_the_log_and_a_waiver_is_shown(working):
    native.cudnn(working.site / "nvidia/cudnn/lib", cuda=13)

    def program():
        import logging

        logging.basicConfig(level="INFO")
        assert "libcudnn.so.9" in [library.name for library in ortboot.preload().libraries]

    script = working.script(program)
    done = working.command(working.python, script, ORTBOOT_IGNORE="library-mismatch")
    assert done.returncode == 0, done.stderr
    assert "INFO:ortboot:libcublas.so.12 is " in done.stderr
    assert "RuntimeWarning: ORTBOOT_IGNORE waives" in done.stderr


def test_refusal_loads_nothing_so_a_second_try_can_succeed(driverless):
    shutil.move(str(driverless.site / "nvidia" / "cudnn" / "lib"), driverless.home / "cudnn")

    def program():
        assert attempt(ortboot.preload)["code"] == "library-missing"
        assert not mapped_wheels()
        return ortboot.preload(search_paths=["cudnn"]).problems

    assert driverless.run(program) == []


def test_lenient_preload_loads_what_it_can(driverless):
    driverless.wheel_file("libcudnn.so.9").unlink()

    def program():
        plan = ortboot.preload(strict=False)
        return [problem.code for problem in plan.problems], list(map(os.path.basename, mapped()))

    codes, names = driverless.run(program)
    assert codes == ["library-missing"]
    assert "libcublas.so.12" in names and "libcudnn_ops.so.9" not in names


def test_truncated_file_does_not_reach_the_loader_even_if_waived(driverless):
    path = driverless.wheel_file("libcublasLt.so.12")
    os.truncate(path, path.stat().st_size // 2)
    error = driverless.error(lambda: ortboot.preload(), ORTBOOT_IGNORE="library-broken")
    assert error["code"] == "library-broken" and f"{path} is truncated" in error["text"]


def test_part_of_a_future_cudnn_is_loaded(working):
    native.library(working.site / "nvidia/cudnn/lib", "libcudnn_new.so.9", ["libcudnn_graph.so.9"])
    assert "libcudnn_new.so.9" in working.preload()


def test_part_that_links_the_driver_does_not_need_one_to_preload(world, no_driver):
    world.add_ort().add_wheels()
    name = "libcudnn_engines_runtime_compiled.so.9"
    native.library(world.site / "nvidia/cudnn/lib", name, ["libcuda.so.1"])
    assert name not in world.preload()
    assert name in world.add_driver().preload()
    assert world.driver_calls() == []


def test_cudnn_parts_of_two_releases_are_refused(driverless):
    native.cudnn(driverless.site / "nvidia/cudnn/lib", release=(9, 2, 0), only=["adv"])
    error = driverless.error(lambda: ortboot.preload())
    assert error["code"] == "library-mismatch"
    assert "9.1.0" in error["text"] and "libcudnn_adv.so.9 is 9.2.0" in error["text"]


def test_undefined_symbol_is_a_mismatch_that_cannot_be_waived(driverless):
    source = "int newer(void); int use(void) { return newer(); }"
    native.library(driverless.site / "nvidia/cudnn/lib", "libcudnn_cnn.so.9", source=source)
    error = driverless.error(lambda: ortboot.preload(), ORTBOOT_IGNORE="library-mismatch")
    assert error["code"] == "library-mismatch" and "undefined symbol: newer" in error["text"]


def test_missing_dependency_is_named_and_the_loaders_error_is_chained(driverless):
    native.library(driverless.site / "nvidia/cudnn/lib", "libcudnn_graph.so.9", ["libzzz.so.1"])

    def program():
        errors = list(ortboot.preload(strict=False).problems)
        try:
            ortboot.preload()
        except ortboot.OrtbootError as raised:
            errors.append(raised)
        return [(error.code, str(error), repr(error.__cause__)) for error in errors]

    returned, raised = driverless.run(program)
    for code, text, cause in (returned, raised):
        assert code == "library-missing" and "needs libzzz.so.1" in text
        assert cause.startswith("OSError('libzzz.so.1: cannot open")


@pytest.mark.parametrize("paths", [5, [None], ["a\0b"]])
def test_search_paths_of_the_wrong_kind_are_refused(paths):
    assert attempt(ortboot.preload, search_paths=paths)["code"] == "bad-option"


def test_no_thread_is_left_for_a_fork_to_warn_of(working):
    def program():
        libc, key = ctypes.CDLL(None), ctypes.c_uint()
        libc.pthread_key_create(ctypes.byref(key), libc.usleep)

        class SlowToEnd:
            """Gives whichever thread does the search a destructor that takes 20 ms."""

            def find_spec(self, name, *_):
                if name == "onnxruntime":
                    libc.pthread_setspecific(key, ctypes.c_void_p(20_000))

        sys.meta_path.insert(0, SlowToEnd())
        ortboot.resolve()
        return len(os.listdir("/proc/self/task"))

    assert working.run(program) == 1
