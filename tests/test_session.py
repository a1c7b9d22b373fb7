"""create_session and its neighbours, on the CPU wheel dressed up as a GPU wheel."""

import shutil

import pytest

CUDA, TENSORRT, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "CPU"))
SESSION = "ortboot.create_session('model.onnx')"
REQUESTS = "sys.modules['onnxruntime.capi._pybind_state'].requests"


def test_session_is_plain_and_on_the_device_with_its_options(working):
    assert working.run("""
        import pathlib
        session = ortboot.create_session(
            pathlib.Path("model.onnx"), 1, provider_options={"cuda_mem_limit": "1GiB"}
        )
        import onnxruntime
        assert type(session) is onnxruntime.InferenceSession
        assert session._model_path == "model.onnx"
        tell(session.get_provider_options()["CUDAExecutionProvider"])
    """) == {"device_id": "1", "gpu_mem_limit": str(2**30)}
    assert working.contexts() == [1]


def test_smoke_model_runs_once_per_device_and_without_the_users_options(working):
    requests = working.run(f"""
        for device in (0, 0, 1):
            ortboot.create_session("model.onnx", device, provider_options={{"use_tf32": False}})
        tell([request["{CUDA}"] for request in {REQUESTS}])
    """)
    seen = [(request["device_id"], "use_tf32" in request) for request in requests]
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


@pytest.mark.parametrize("validate", [True, "isolated"])
@pytest.mark.parametrize(
    "fault, code, words",
    [
        ("wrong", "smoke-failed", "result is wrong"),
        ("nan", "smoke-failed", "result is wrong"),
        ("fail-in-run", "smoke-failed", "GRAPH_EXECUTION_FAILED"),
        ("drop-cuda", "cpu-fallback", "not on CUDAExecutionProvider"),
        ("raise:CUDA failure 2: out of memory", "out-of-memory", "3072 of 8192 MiB free"),
        ("raise:cudaErrorNoKernelImageForDevice", "gpu-unsupported", "NoKernelImage"),
        ("raise:CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH", "library-mismatch", "releases"),
    ],
)
def test_failures_while_running(working, validate, fault, code, words):
    call = f"ortboot.create_session('model.onnx', validate={validate!r})"
    problem = working.error(call, FAKE_ORT=fault)
    assert problem["code"] == code and words in problem["text"]


def test_original_exception_is_chained_and_no_banner_is_printed(working):
    done = working.command(working.python, working.script(SESSION), FAKE_ORT="raise:CUDA failure 7")
    assert done.stdout == ""
    assert "RuntimeError: CUDA failure 7\n\nThe above exception was the direct" in done.stderr
    assert "\nortboot.OrtbootError: [smoke-failed]" in done.stderr


@pytest.mark.parametrize("options", ["{'device_id': 1}", "{'gpu_mem_limit': 2e9}"])
def test_dropped_options_are_noticed(working, options):
    call = f"ortboot.create_session('model.onnx', provider_options={options})"
    assert working.error(call, FAKE_ORT="forget-options")["code"] == "cpu-fallback"


def test_run_does_not_move_to_the_cpu(working):
    assert working.run(f"""
        import numpy
        session = {SESSION}
        os.environ["FAKE_ORT"] = "fail-in-run"
        try:
            session.run(None, {{i.name: numpy.ones(i.shape, "f") for i in session.get_inputs()}})
        except Exception as cause:
            tell([type(cause).__name__, session.get_providers()[0]])
    """) == ["EPFail", CUDA]


def test_cuda_failure_900_is_retried(working):
    assert working.run(f"tell({SESSION}.get_providers()[0])", FAKE_ORT="capture-twice") == CUDA


@pytest.mark.parametrize(
    "env, words",
    [
        ({"FAKE_ORT": "abort"}, ["SIGABRT", "libcudnn_cnn_infer.so.8"]),
        ({"FAKE_ORT": "hang", "ORTBOOT_TIMEOUT": 2}, ["did not finish within 2 s"]),
    ],
)
def test_isolated_validation_survives_a_death(working, env, words):
    problem = working.error("ortboot.create_session('model.onnx', validate='isolated')", **env)
    assert problem["code"] == "crashed" and all(word in problem["text"] for word in words)


@pytest.mark.parametrize(
    "before, reason",
    [
        ("sys.frozen = True", "frozen application"),
        ("sys.modules['uwsgi'] = sys", "uWSGI"),
        ("os.environ['FAKE_EXCLUSIVE_TO'] = str(os.getpid())", "exclusive use"),
    ],
)
def test_isolated_validation_without_a_child(working, before, reason):
    script = working.script(f"""
        import logging
        logging.basicConfig(level="INFO")
        {before}
        ortboot.create_session("model.onnx", validate="isolated")
        tell(len({REQUESTS}))
    """)
    done = working.command(working.python, script)
    assert "TOLD 2" in done.stdout and reason in done.stderr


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
    options = {"trt_fp16_enable": 1}
    call = f"ortboot.create_session('model.onnx', 1, tensorrt=True, provider_options={options})"
    assert working.error(call)["code"] == "library-missing"
    working.add_tensorrt()
    assert list(working.run(f"tell({call}.get_provider_options())").items()) == [
        (TENSORRT, {"device_id": "1", "trt_fp16_enable": "True"}),
        (CUDA, {"device_id": "1"}),
        (CPU, {}),
    ]
    assert working.error(call, FAKE_ORT="drop-tensorrt")["code"] == "cpu-fallback"


def test_providers_preloads_and_is_bare_without_options(working):
    assert working.run("""
        import onnxruntime
        lists = [ortboot.providers(), ortboot.providers(1, use_tf32="no")]
        ortboot.require_gpu(onnxruntime.InferenceSession("model.onnx", providers=lists[1]), 1)
        tell(lists)
    """) == [[CUDA, CPU], [[CUDA, {"device_id": "1", "use_tf32": "0"}], CPU]]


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


def test_is_available_asks_one_child_per_device(working):
    pid, answers = working.run(
        "tell([os.getpid(), [ortboot.is_available(n) for n in (0, 0, 2, 2, -1, 'x')]])"
    )
    assert answers == [True, True, False, False, False, False]
    starters = {who for who, _, _ in working.driver_calls()}
    assert len(starters) == 2 and pid not in starters


def test_is_available_needs_no_child_once_cuda_is_in_use(working):
    pid = working.run(f"{SESSION}; assert ortboot.is_available(1); tell(os.getpid())")
    assert {who for who, _, _ in working.driver_calls()} == {pid}


@pytest.mark.parametrize("fault", ["abort", "wrong", "crash-on-import"])
def test_is_available_never_raises(working, fault):
    assert working.run("tell(ortboot.is_available())", FAKE_ORT=fault) is False
