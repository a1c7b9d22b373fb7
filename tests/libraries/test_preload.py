"""Loading, with the real dynamic loader and stand-in libraries."""

import shutil

import pytest
from support import native

from ortboot._data.libraries import cudnn_names


def load_provider(world):
    return f"import ctypes; ctypes.CDLL({str(world.capi / 'libonnxruntime_providers_cuda.so')!r})"


@pytest.mark.parametrize("cuda", [11, 12, 13])
def test_provider_loads_only_after_preload(world, cuda):
    world.add_ort(cuda).add_wheels(cuda)
    failed = world.command(world.python, "-c", load_provider(world))
    assert "cannot open shared object file" in failed.stderr
    libraries = world.preload()
    cudnn = cudnn_names("linux", native.cudnn_major(cuda))
    assert {*native.names(cuda).values(), *cudnn} <= set(libraries)
    assert {source for _, source in libraries.values()} == {"wheel"}
    assert world.run(f"ortboot.preload(); {load_provider(world)}; tell(True)")


def test_preload_changes_nothing_else(working):
    (working.site / "coverage.pth").unlink(missing_ok=True)  # which has imports of its own
    seen = working.run("""
        import ctypes
        before = dict(os.environ)
        ortboot.preload()
        tell({
            "environment": before == dict(os.environ),
            "imported": [m for m in ("onnxruntime", "torch", "numpy", "packaging",
                                     "importlib.metadata") if m in sys.modules],
            "mapped": [path for path in mapped() if "libcuda.so" in path or "providers" in path],
            "global": hasattr(ctypes.CDLL(None), "cublas_works"),
        })
    """)
    assert seen == {"environment": True, "imported": [], "mapped": [], "global": False}


def test_resolve_loads_nothing_and_agrees_with_preload(working):
    assert working.run("""
        plan = ortboot.resolve()
        assert plan.libraries and not [path for path in mapped() if "/nvidia/" in path]
        tell(plan == ortboot.preload())
    """)


def test_preload_is_idempotent_across_threads(working):
    assert working.run("""
        from concurrent.futures import ThreadPoolExecutor
        plans = list(ThreadPoolExecutor(8).map(lambda _: ortboot.preload(), range(16)))
        tell(all(plan is plans[0] for plan in plans))
    """)


def test_choices_go_to_the_log_and_nothing_is_printed(working):
    quiet = working.command(working.python, "-c", "import ortboot; ortboot.preload()")
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")
    code = "import logging, ortboot; logging.basicConfig(level='INFO'); ortboot.preload()"
    assert "INFO:ortboot:libcublas.so.12 is " in working.command(working.python, "-c", code).stderr


def test_every_missing_library_is_named_at_once(working):
    gone = ["libcublas.so.12", "libcurand.so.10", "libcudnn_adv.so.9", "libcudnn_graph.so.9"]
    for name in gone:
        working.wheel_file(name).unlink()
    problem = working.error("ortboot.preload()")
    assert problem["code"] == "library-missing"
    assert all(name in problem["text"].splitlines()[0] for name in gone)


def test_refusal_loads_nothing_so_a_second_try_can_succeed(working):
    shutil.move(str(working.site / "nvidia" / "cudnn" / "lib"), working.home / "cudnn")
    assert working.run("""
        assert attempt(ortboot.preload)["code"] == "library-missing"
        assert not [path for path in mapped() if "/nvidia/" in path]
        tell(ortboot.preload(search_paths=["cudnn"]).problems == ())
    """)


def test_lenient_preload_loads_what_it_can(working):
    working.wheel_file("libcudnn.so.9").unlink()
    codes, names = working.run("""
        plan = ortboot.preload(strict=False)
        tell([[p.code for p in plan.problems], [os.path.basename(path) for path in mapped()]])
    """)
    assert codes == ["library-missing"]
    assert "libcublas.so.12" in names and "libcudnn_ops.so.9" not in names


DAMAGE = {
    "is truncated": lambda data: data[: len(data) // 2],
    "is empty": lambda data: b"",
    "is not a shared library": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "is for another processor": lambda data: data[:18] + b"\x15\0" + data[20:],
}


@pytest.mark.parametrize("name", ["libcublasLt.so.12", "libcudnn_heuristic.so.9"])
@pytest.mark.parametrize("reason", DAMAGE)
def test_damaged_file_is_refused_and_cannot_be_waived(working, name, reason):
    path = working.wheel_file(name)
    path.write_bytes(DAMAGE[reason](path.read_bytes()))
    problem = working.error("ortboot.preload()", ORTBOOT_IGNORE="library-broken")
    assert problem["code"] == "library-broken"
    assert f"{path} {reason}" in problem["text"] and "ORTBOOT_IGNORE" not in problem["text"]


def test_damaged_optional_library_is_only_a_note(working):
    working.wheel_file("libcufft.so.11").write_bytes(b"\x7fELF")
    working.wheel_file("libnvrtc.so.12").unlink()
    notes = working.run("tell(ortboot.preload().notes)")
    assert all(name in " ".join(notes) for name in ("libcufft.so.11", "libnvrtc.so.12"))


def test_cudnn_8_needs_its_inference_parts_but_not_its_training_parts(world):
    world.add_ort(11).add_wheels(11)
    world.wheel_file("libcudnn_cnn_train.so.8").unlink()
    assert "libcudnn_cnn_train.so.8" in " ".join(world.run("tell(ortboot.preload().notes)"))
    world.wheel_file("libcudnn_ops_infer.so.8").unlink()
    problem = world.error("ortboot.preload()")
    assert problem["code"] == "library-missing" and "libcudnn_ops_infer.so.8" in problem["text"]


def test_cudnn_that_is_opened_late_is_required_unless_declined(world):
    world.add_ort(13, cudnn=False).add_wheels(13)
    shutil.rmtree(world.site / "nvidia" / "cudnn")
    assert "libcudnn.so.9" in world.error("ortboot.preload()")["text"]
    assert "libcublas.so.13" in world.preload("cudnn=False")


def test_nvjitlink_is_left_to_a_cufft_that_will_find_the_same_copy(world):
    world.add_ort(13).add_wheels(13)
    folder, name = world.site / "nvidia/cu13/lib", "libnvJitLink.so.13"
    native.library(folder, name)
    assert name in world.preload()
    native.library(folder, "libcufft.so.12", flags=["-Wl,-rpath,$ORIGIN"])
    assert name not in world.preload()
    rival = native.library(world.home / "other", name).parent
    assert world.preload(LD_LIBRARY_PATH=rival)[name][0].parent == folder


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


def test_cudnn_for_another_cuda_major_is_refused_but_can_be_waived(working):
    native.cudnn(working.site / "nvidia/cudnn/lib", cuda=13)
    problem = working.error("ortboot.preload()")
    assert problem["code"] == "library-mismatch"
    assert "is for CUDA 13, not CUDA 12" in problem["text"]
    assert "ORTBOOT_IGNORE=library-mismatch" in problem["text"]
    script = working.script("assert 'libcudnn.so.9' in str(ortboot.preload().libraries)")
    waived = working.command(working.python, script, ORTBOOT_IGNORE="library-mismatch")
    assert waived.returncode == 0 and "ORTBOOT_IGNORE waives" in waived.stderr


def test_cudnn_parts_of_two_releases(working):
    native.cudnn(working.site / "nvidia/cudnn/lib", release=(9, 2, 0), only=["adv"])
    problem = working.error("ortboot.preload()")
    assert problem["code"] == "library-mismatch"
    assert "9.1.0" in problem["text"] and "libcudnn_adv.so.9 is 9.2.0" in problem["text"]


def test_mix_that_shows_only_as_an_undefined_symbol(working):
    source = "int newer(void); int use(void) { return newer(); }"
    native.library(working.site / "nvidia/cudnn/lib", "libcudnn_cnn.so.9", source=source)
    problem = working.error("ortboot.preload()", ORTBOOT_IGNORE="library-mismatch")
    assert problem["code"] == "library-mismatch" and "undefined symbol: newer" in problem["text"]


def test_stack_of_another_major(world):
    problem = world.add_ort(13).add_wheels(12).error("ortboot.preload()")
    assert problem["code"] == "library-mismatch"
    assert "libcublas.so.13" in problem["text"] and "libcublas.so.12" in problem["text"]


def test_link_that_passes_one_major_off_as_another(working):
    path = working.wheel_file("libcudart.so.12")
    path.unlink()
    path.symlink_to(native.library(working.home, "libcudart.so.11.0"))
    assert "is really libcudart.so.11.0" in working.error("ortboot.preload()")["text"]


def test_missing_dependency_of_a_library_is_named(working):
    native.library(working.site / "nvidia/cudnn/lib", "libcudnn_graph.so.9", ["libzzz.so.1"])
    problem = working.error("ortboot.preload()")
    assert problem["code"] == "library-missing" and "needs libzzz.so.1" in problem["text"]


@pytest.mark.parametrize("paths", ["5", "[None]", "['a\\0b']"])
def test_search_paths_of_the_wrong_kind(working, paths):
    assert working.error(f"ortboot.preload(search_paths={paths})")["code"] == "bad-option"


def test_loaders_error_is_chained_however_the_problem_is_returned(working):
    native.library(working.site / "nvidia/cudnn/lib", "libcudnn_graph.so.9", ["libzzz.so.1"])
    for cause in working.run("""
        [returned] = ortboot.preload(strict=False).problems
        try: ortboot.preload()
        except ortboot.OrtbootError as raised: tell([repr(e.__cause__) for e in (returned, raised)])
    """):
        assert cause.startswith("OSError('libzzz.so.1: cannot open")


def test_no_thread_is_left_for_a_fork_to_warn_of(working):
    assert working.run("""
        import ctypes
        libc, key = ctypes.CDLL(None), ctypes.c_uint()
        libc.pthread_key_create(ctypes.byref(key), libc.usleep)
        class SlowToEnd:  # is called in our thread, and gives it a destructor that takes 20 ms
            def find_spec(self, name, *_):
                if name == "onnxruntime": libc.pthread_setspecific(key, ctypes.c_void_p(20_000))
        sys.meta_path.insert(0, SlowToEnd())
        from ortboot._process import jobs
        jobs.LONGEST_SLEEP = 60
        ortboot.resolve()
        tell(len(os.listdir("/proc/self/task")) == 1)
    """)
