"""Background work and threads."""

import pytest

CUDA = "CUDAExecutionProvider"


def test_warm_up_returns_while_the_driver_is_still_starting(working):
    assert working.run(
        """
        import threading
        ortboot.warm_up(1)
        assert "onnxruntime" not in sys.modules
        log = os.environ["FAKE_LOG"]
        assert not os.path.exists(log) or "context" not in open(log).read()
        ortboot.create_session("model.onnx", 1)
        tell([thread.name for thread in threading.enumerate()])
        """,
        FAKE_DELAY_MS=700,
    ) == ["MainThread"]
    assert working.contexts() == [1]


@pytest.mark.parametrize(
    "env, code", [({"FAKE_GPUS": 0}, "no-device"), ({"FAKE_CONTEXT": 2}, "out-of-memory")]
)
def test_background_error_surfaces_in_the_caller(working, env, code):
    script = working.script(
        "ortboot.warm_up(); tell(attempt(ortboot.create_session, 'model.onnx'))"
    )
    done = working.command(working.python, script, **env)
    assert f'"code": "{code}"' in done.stdout and not done.stderr


def test_warm_up_on_a_broken_installation_is_silent_and_starts_nothing(working):
    working.wheel_file("libcudnn.so.9").unlink()
    pid, problem = working.run("""
        ortboot.warm_up()
        assert not os.path.exists(os.environ["FAKE_LOG"])
        tell([os.getpid(), attempt(ortboot.create_session, "model.onnx")])
    """)
    assert problem["code"] == "library-missing"
    assert pid not in {caller for caller, _, _ in working.driver_calls()}


def test_interpreter_exits_cleanly_during_warm_up(working):
    done = working.command(working.python, working.script("ortboot.warm_up()"), FAKE_DELAY_MS=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert working.contexts()


@pytest.mark.parametrize("first", ["", "import onnxruntime"])
def test_plain_session_right_after_warm_up_finds_every_library(working, first):
    # The delay is between loads: inside one, the loader's own lock would hold the import back.
    assert CUDA in working.run(f"""
        import time
        from ortboot._process import state
        loader = state.current().loader
        load = loader.load
        loader.load = lambda path: time.sleep(0.15) or load(path)
        {first}
        ortboot.warm_up()
        import onnxruntime
        tell(onnxruntime.InferenceSession("model.onnx", providers=["{CUDA}"]).get_providers())
    """)


def test_smoke_model_never_runs_beside_the_creation_of_a_session(working):
    """The stand-in drops CUDA from any session that is created during a run."""
    devices = working.run(
        f"""
        import time
        from concurrent.futures import ThreadPoolExecutor
        def create(index):
            time.sleep(0.04 * index)
            session = ortboot.create_session("model.onnx", index % 2, validate=index % 3 == 0)
            return session.get_provider_options()["{CUDA}"]["device_id"]
        tell(list(ThreadPoolExecutor(16).map(create, range(16))))
        """,
        FAKE_ORT="capture",
    )
    assert devices == ["0", "1"] * 8


def test_exception_of_a_job_goes_to_the_log(working):
    script = working.script("""
        import logging
        logging.basicConfig(level="INFO")
        attempt(ortboot.create_session, "model.onnx")
    """)
    log = working.command(working.python, script, FAKE_INIT=999).stderr
    assert "INFO:ortboot:the background job 'GPU 0' failed: CUDA failure 999" in log


def test_libraries_that_a_job_loaded_are_not_resolved_again(working):
    sources = working.run(
        "ortboot.warm_up(); tell([x.source for x in ortboot.preload().libraries])"
    )
    assert set(sources) == {"wheel"}


def test_without_threads_the_jobs_run_in_the_caller(working):
    assert (
        working.run("""
        import threading
        def refuse(thread): raise RuntimeError("can't start new thread")
        threading.Thread.start = refuse
        tell(ortboot.create_session("model.onnx").get_providers()[0])
    """)
        == CUDA
    )


@pytest.mark.parametrize("call", ["create_session('model.onnx')", "patch()"])
def test_libraries_load_beside_numpys_import_but_after_its_core(working, call):
    """NumPy's import is held up in two places, to see what has been loaded by then."""
    assert working.run(f"""
        import time
        from ortboot._process import head_start, libraries, state
        head_start.PATIENCE_WITH_NUMPY, seen = 600, []
        class Spy:
            def find_spec(self, name, path=None, target=None):
                if name == "numpy":
                    time.sleep(0.3)
                if name == "numpy.linalg":
                    libraries.wait_for_background_load(state.current())
                if name in ("numpy", "numpy.linalg"):
                    seen.append(any("libcudnn" in path for path in mapped()))
        sys.meta_path.insert(0, Spy())
        ortboot.{call}
        tell(seen[-2:])
    """) == [False, True]


def test_warm_up_does_not_wait_for_numpy(working):
    assert working.run("""
        from ortboot._process import head_start
        head_start.PATIENCE_WITH_NUMPY = 600
        ortboot.warm_up()
        tell([bool(ortboot.preload().libraries), "numpy" in sys.modules])
    """) == [True, False]
