"""create_session and its neighbours, on the CPU wheel dressed up as a GPU wheel."""

import shutil

import pytest

CUDA, TENSORRT, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "CPU"))
SESSION = "ortboot.create_session('model.onnx')"
REQUESTS = "sys.modules['onnxruntime.capi._pybind_state'].requests"


def test_session_is_plain_and_has_a_context_on_its_device_only(working):
    assert (
        working.run("""
        import pathlib
        session = ortboot.create_session(pathlib.Path("model.onnx"), 1)
        import onnxruntime
        assert type(session) is onnxruntime.InferenceSession
        assert session._model_path == "model.onnx"
        tell(session.get_provider_options()["CUDAExecutionProvider"]["device_id"])
    """)
        == "1"
    )
    assert working.contexts() == [1]


def test_smoke_model_runs_once_per_device_and_without_the_users_options(working):
    requests = working.run(f"""
        for device in (0, 0, 1):
            ortboot.create_session("model.onnx", device, provider_options={{"use_tf32": False}})
        tell([request["{CUDA}"] for request in {REQUESTS}])
    """)
    seen = [(request.get("device_id", "0"), "use_tf32" in request) for request in requests]
    assert seen == [("0", True), ("0", False), ("0", True), ("1", True), ("1", False)]


def test_smoke_models_error_outranks_the_models(working):
    problem = working.error("ortboot.create_session('absent.onnx')", FAKE_ORT="wrong")
    assert problem["code"] == "smoke-failed"


def test_validate_false_skips_only_the_smoke_model(working):
    call = "ortboot.create_session('model.onnx', validate=False)"
    assert working.run(f"{call}; tell(len({REQUESTS}))") == 1
    assert working.error(call, FAKE_ARCH=61)["code"] == "gpu-unsupported"


def test_without_cudnn(world):
    world.add_ort(13, "1.32.0", cudnn=False).add_wheels(13).add_driver()
    shutil.rmtree(world.site / "nvidia" / "cudnn")
    call = "ortboot.create_session('model.onnx', provider_options={'enable_cudnn': 0})"
    assert world.run(f"{call}; tell({REQUESTS}[1]['{CUDA}']['enable_cudnn'])") == "0"


@pytest.mark.parametrize("options", ["{'device_id': 1}", "{'gpu_mem_limit': 2e9}"])
def test_dropped_options_are_noticed(working, options):
    call = f"ortboot.create_session('model.onnx', provider_options={options})"
    assert working.error(call, FAKE_ORT="forget-options")["code"] == "cpu-fallback"


@pytest.mark.parametrize(
    "env, cause", [({"FAKE_GPUS": 0}, "no-device"), ({"FAKE_ORT": "wrong"}, "smoke-failed")]
)
def test_fallback_warns_once_at_the_callers_line(working, env, cause):
    code = """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            session = ortboot.create_session("model.onnx", fallback="cpu")
        [warning] = caught
        assert warning.category is ortboot.FallbackWarning and warning.filename == __file__
        tell([session.get_providers(), warning.message.cause.code])
    """
    assert working.run(code, **env) == [[CPU], cause]


@pytest.mark.parametrize(
    "arguments, code",
    [
        ("'absent.onnx', fallback='cpu'", "bad-model"),
        ("None", "bad-model"),
        ("'model.onnx', fallback='cpu', provider_options={'gpu_mem_limt': 1}", "bad-option"),
        ("'model.onnx', fallback='gpu'", "bad-option"),
        ("'model.onnx', validate='yes'", "bad-option"),
        ("'model.onnx', sess_options={}", "bad-option"),
        ("'model.onnx', providers=['CUDAExecutionProvider', 'CPUExecutionProvider']", "no-device"),
    ],
)
def test_callers_mistakes_never_fall_back(working, arguments, code):
    assert working.error(f"ortboot.create_session({arguments})", FAKE_GPUS=0)["code"] == code


def test_session_options_are_used(working):
    assert (
        working.run("""
        import onnxruntime
        options = onnxruntime.SessionOptions()
        options.logid = "mine"
        session = ortboot.create_session(open("model.onnx", "rb").read(), sess_options=options)
        tell(session.get_session_options().logid)
    """)
        == "mine"
    )


def test_tensorrt_goes_first_on_the_same_device_or_raises(working):
    working.add_tensorrt_provider()
    options = {"trt_fp16_enable": 1, "cudnn_conv_algo_search": "heuristic"}
    call = f"ortboot.create_session('model.onnx', 1, tensorrt=True, provider_options={options})"
    assert working.error(call)["code"] == "library-missing"
    working.add_tensorrt()
    assert list(working.run(f"tell({call}.get_provider_options())").items()) == [
        (TENSORRT, {"device_id": "1", "trt_fp16_enable": "True"}),
        (CUDA, {"device_id": "1", "cudnn_conv_algo_search": "HEURISTIC"}),
        (CPU, {}),
    ]
    assert working.error(call, FAKE_ORT="drop-tensorrt")["code"] == "cpu-fallback"


def test_provider_options_need_no_library(world):
    options = world.add_ort(version="1.7.0").run("tell(ortboot.provider_options(gpu_mem_limit=5))")
    assert options == {"device_id": "0", "cuda_mem_limit": "5"}


def test_require_gpu(working):
    assert working.run(f"""
        import onnxruntime
        silent = onnxruntime.InferenceSession("model.onnx", providers=["{CUDA}"])
        calls = [(silent,), ({SESSION}, 1), (None,)]
        tell([attempt(ortboot.require_gpu, *call)["code"] for call in calls])
    """) == ["cpu-fallback", "cpu-fallback", "bad-option"]


@pytest.mark.parametrize("arguments", ["0", "9, fallback='cpu'"])
def test_session_ends_with_its_last_reference(working, arguments):
    assert working.run(f"""
        import gc, weakref
        gc.disable()
        tell(weakref.ref(ortboot.create_session("model.onnx", {arguments}))() is None)
    """)


@pytest.mark.parametrize(
    "call, env",
    [
        (SESSION, {"FAKE_ORT": "wrong"}),  # built, and then given up
        (f"{SESSION[:-1]}, fallback='cpu')", {"FAKE_ORT": "wrong"}),
        (f"{SESSION[:-1]}, 1)", {"FAKE_ORT": "forget-options"}),
        (f"{SESSION[:-1]}, fallback='cpu')", {"FAKE_ORT": "raise:something new"}),
        ("ortboot.patch() or ort.InferenceSession('model.onnx')", {}),
        ("ortboot.patch() or ort.InferenceSession('model.onnx', None, offered)", {}),
    ],
)
def test_no_session_is_kept_by_an_error_a_warning_or_a_cycle(working, call, env):
    working.add_tensorrt_provider()
    code = f"""
        import gc, onnxruntime as ort
        offered = ort.get_available_providers()
        gc.disable()
        with warnings.catch_warnings(record=True) as caught:
            try: {call}
            except ortboot.OrtbootError as error: caught.append(error)
        kind = ort.capi._pybind_state.InferenceSession
        tell(sum(type(each) is kind for each in gc.get_objects()))
    """
    assert working.run(code, **env) == 0


def test_packages_are_read_once_until_one_is_installed(working):
    working.record("bystander", "1.0")
    working.wheel_file("libcurand.so.10").unlink()
    assert working.run("""
        reads = []
        sys.addaudithook(lambda event, args: event == "open" and "bystander" in str(args[0])
                         and reads.append(1))
        def fall_back():
            del reads[:]
            ortboot.create_session("model.onnx", fallback="cpu")
            return bool(reads)
        before = [fall_back(), fall_back()]
        os.mkdir(os.path.join(os.path.dirname(ortboot.__path__[0]), "new-1.0.dist-info"))
        tell([*before, fall_back()])
    """) == [True, False, True]


def test_deleted_working_directory(working):
    assert working.run(
        """
        model = os.path.abspath("model.onnx")
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone"), sys.path.insert(0, "")
        os.environ["LD_LIBRARY_PATH"] += ":relative:"
        ortboot.require_gpu(ortboot.create_session(model, search_paths="relative"))
        problem = attempt(ortboot.create_session, "model.onnx")
        tell([ortboot.diagnose(model).ok, problem["text"].splitlines()[1].strip()])
        """,
        CUDA_HOME="relative",
    ) == [True, "The working directory has been deleted."]


LAZILY = """
import importlib.util
spec = importlib.util.find_spec("onnxruntime")
spec.loader = importlib.util.LazyLoader(spec.loader)
lazy = sys.modules["onnxruntime"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(lazy)
"""


@pytest.mark.parametrize("first", ["", "ortboot.preload()", "ortboot.warm_up()", "ortboot.patch()"])
def test_lazy_onnxruntime_is_not_woken_before_its_libraries(working, first):
    """As in 1.27, the import fails without them."""
    shim = working.capi / "_pybind_state.py"
    working.write(shim, f"import ctypes; ctypes.CDLL('libcurand.so.10')\n{shim.read_text()}")
    code = f"""{LAZILY}
ortboot.resolve(), ortboot.provider_options(), ortboot.is_available()
assert "onnxruntime.capi" not in sys.modules
{first}
tell(isinstance({SESSION}, lazy.InferenceSession))
"""
    assert working.run(code)


@pytest.mark.parametrize(
    "model, last_line",
    [
        ("absent.onnx", "ortboot.OrtbootError: [bad-model]"),
        ("model.onnx", "ortboot.FallbackWarning"),
    ],
)
def test_traceback_after_a_fallback_shows_nothing_internal(working, model, last_line):
    script = working.script(f"ortboot.create_session({model!r}, 9, fallback='cpu')")
    stderr = working.command(working.python, "-W", "error::RuntimeWarning", script).stderr
    assert f"\n{last_line}" in stderr and "_problem.Failure" not in stderr


def test_mistake_that_shows_only_on_the_gpu_does_not_fall_back(working):
    call = "ortboot.create_session('model.onnx', providers=['cuda', 'NoSuch'], fallback='cpu')"
    assert working.error(call)["text"] == "[bad-option] There is no provider 'NoSuch'."
