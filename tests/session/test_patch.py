"""Sessions that other code creates, under patch()."""

import shutil

import pytest
from support import native

CUDA, TENSORRT, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "CPU"))


def test_reaches_subclasses_earlier_imports_and_set_providers(working):
    options = working.run(f"""
        from onnxruntime import InferenceSession
        class Theirs(InferenceSession):
            def __init__(self, path, **more):
                super().__init__(path, **more)
        ortboot.patch()
        first = Theirs("model.onnx", providers=[("{CUDA}", {{"cuda_mem_limit": "1K"}}), "{CPU}"])
        second = InferenceSession("model.onnx", None, ["{CPU}"])
        assert second.get_providers() == ["{CPU}"]
        assert attempt(second.set_providers, ["{CUDA}"], [{{"device_id": 5}}])
        second.set_providers(["{CUDA}"], [{{"device_id": 1}}])
        tell([session.get_provider_options()["{CUDA}"] for session in (first, second)])
    """)
    given = [(each["device_id"], each.get("gpu_mem_limit")) for each in options]
    assert given == [("0", "1024"), ("1", None)]


@pytest.mark.parametrize(
    "patch, providers, device",
    [
        ("", None, "0"),
        ("", [CPU], None),
        ("override_cpu=True", [CPU], "0"),
        ("1, override_cpu=True", [CPU, CUDA], "1"),
        ("1", [(CUDA, {"device_id": 0})], "1"),
        ("", [CUDA, "CoreMLExecutionProvider", CPU], "0"),
    ],
)
def test_which_sessions_move(working, patch, providers, device):
    assert device == working.run(f"""
        import onnxruntime
        ortboot.patch({patch})
        session = onnxruntime.InferenceSession("model.onnx", providers={providers!r})
        tell(session.get_provider_options().get("{CUDA}", {{}}).get("device_id"))
    """)


def test_failure_is_loud(working):
    call = "ortboot.patch() or sys.modules['onnxruntime'].InferenceSession('model.onnx')"
    assert working.error(call, FAKE_GPUS=0)["code"] == "no-device"
    assert working.error(call, FAKE_ORT="drop-cuda")["code"] == "cpu-fallback"


def test_cpu_wheel_is_warned_of_at_once(world):
    done = world.add_cpu_ort().command(world.python, world.script("ortboot.patch()"))
    assert done.returncode == 0 and "[ort-cpu-only]" in done.stderr


def test_tensorrt_that_cannot_load_is_dropped_with_a_warning(working):
    working.add_tensorrt_provider()
    providers, [warning] = working.run("""
        import onnxruntime as ort
        ortboot.patch()
        with warnings.catch_warnings(record=True) as caught:
            session = ort.InferenceSession("model.onnx", providers=ort.get_available_providers())
        tell([session.get_providers(), [str(warning.message) for warning in caught]])
    """)
    assert providers == [CUDA, CPU] and "libnvinfer.so.10" in warning


def test_tensorrt_that_this_user_may_not_read_is_dropped_too(working):
    working.add_tensorrt_provider(), working.add_tensorrt()
    (working.site / "tensorrt_libs/libnvinfer.so.10").chmod(0)
    assert working.without_roots_rights().run("""
        import onnxruntime as ort
        ortboot.patch()
        session = ort.InferenceSession("model.onnx", providers=ort.get_available_providers())
        tell(session.get_providers())
    """) == [CUDA, CPU]


def test_unpatch_is_exact_and_leaves_a_later_wrapper_working(working):
    assert working.run("""
        from onnxruntime import InferenceSession
        def state(): return [dict(vars(kind)) for kind in InferenceSession.__mro__]
        before = state()
        ortboot.unpatch(), ortboot.patch(), ortboot.patch(1)
        assert state() != before
        ortboot.unpatch()
        assert state() == before

        ortboot.patch()
        ours = InferenceSession._create_inference_session
        theirs = InferenceSession._create_inference_session = lambda *a, **k: ours(*a, **k)
        ortboot.unpatch()
        assert InferenceSession._create_inference_session is theirs
        tell(InferenceSession("model.onnx").get_providers())
    """) == [CPU]


def test_session_stays_where_it_was_if_the_gpu_fails_its_smoke_model(working):
    assert working.run(
        f"""
        import onnxruntime
        ortboot.patch()
        session = onnxruntime.InferenceSession("model.onnx", providers=["{CPU}"])
        tell([attempt(session.set_providers, ["{CUDA}"])["code"], session.get_providers()])
        """,
        FAKE_ORT="wrong",
    ) == ["smoke-failed", [CPU]]


def test_our_own_cpu_session_is_not_overridden(working):
    code = """
        ortboot.patch(override_cpu=True)
        tell(ortboot.create_session("model.onnx", 9, fallback="cpu").get_providers())
    """
    assert working.run(code) == [CPU]


def options_under(working, patch, call, **env):
    return working.run(
        f"""
        import onnxruntime
        ortboot.patch({patch})
        session = onnxruntime.InferenceSession("model.onnx", {call})
        tell(session.get_provider_options())
        """,
        **env,
    )


@pytest.mark.parametrize(
    "call",
    [
        f"providers=[({CUDA!r}, THEIRS), {CPU!r}]",
        f"None, [{CUDA!r}, {CPU!r}], [THEIRS, {{}}]",
    ],
)
def test_provider_options_override_a_librarys_and_leave_the_rest(working, call):
    theirs = {"cudnn_conv_algo_search": "EXHAUSTIVE", "cuda_mem_limit": 5, "use_tf32": "0"}
    ours = {"cudnn-conv-algo-search": "heuristic", "gpu_mem_limit": "1K", "device_id": "cuda:1"}
    seen = options_under(working, f"provider_options={ours}", call.replace("THEIRS", str(theirs)))
    assert seen[CUDA] == {
        "device_id": "1",
        "cudnn_conv_algo_search": "HEURISTIC",
        "gpu_mem_limit": "1024",
        "use_tf32": "0",
    }


def test_tensorrts_options_wait_for_a_session_that_asks_for_it(working):
    working.add_tensorrt_provider(), working.add_tensorrt()
    patch = "provider_options={'trt_fp16_enable': 1}"
    assert list(options_under(working, patch, f"providers=[{CUDA!r}]")) == [CUDA, CPU]
    seen = options_under(working, patch, f"providers=[{TENSORRT!r}]")
    assert seen[TENSORRT]["trt_fp16_enable"] == "True"


def test_mistakes_are_raised_by_patch_itself_and_change_nothing(working):
    codes, providers = working.run("""
        mistakes = [dict(provider_options={"gpu_mem_limt": 1}), dict(fallback="gpu"),
                    dict(device_id=1, provider_options={"device_id": 0}), dict(search_paths=5)]
        codes = [attempt(ortboot.patch, **mistake)["code"] for mistake in mistakes]
        import onnxruntime
        tell([codes, onnxruntime.InferenceSession("model.onnx").get_providers()])
    """)
    assert (codes, providers) == (["bad-option"] * 4, [CPU])


@pytest.mark.parametrize(
    "env, code",
    [
        ({"FAKE_GPUS": 0}, "no-device"),
        ({"FAKE_ORT": "wrong"}, "smoke-failed"),
        ({"FAKE_ORT": "drop-cuda"}, "cpu-fallback"),
    ],
)
def test_fallback(working, env, code):
    assert working.run(
        f"""
        import onnxruntime
        ortboot.patch(fallback="cpu")
        with warnings.catch_warnings(record=True) as caught:
            session = onnxruntime.InferenceSession("model.onnx", providers=["{CUDA}"])
            first = session.get_providers()
            session.set_providers(["{CUDA}"])
        tell([first, session.get_providers(),
              [[each.message.cause.code, os.path.basename(each.filename)] for each in caught],
              attempt(onnxruntime.InferenceSession, "absent.onnx")["code"]])
        """,
        **env,
    ) == [[CPU], [CPU], [[code, "script.py"]] * 2, "bad-model"]


def test_fallback_with_the_cpu_wheel_gives_only_fallback_warnings(world):
    assert world.add_cpu_ort().run(f"""
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", ortboot.FallbackWarning)
        ortboot.patch(fallback="cpu")
        import onnxruntime
        tell(onnxruntime.InferenceSession("model.onnx", providers=["{CUDA}"]).get_providers())
    """) == [CPU]


def test_search_paths(world):
    folder = native.toolkit(world.add_ort().add_driver().home / "libraries")
    assert CUDA in options_under(world, f"search_paths={str(folder)!r}", "")


def test_override_cpu_as_a_function_of_the_path(working):
    shutil.copy(working.home / "model.onnx", working.home / "silero_vad.onnx")
    assert working.run(f"""
        import onnxruntime, pathlib
        asked = []
        ortboot.patch(override_cpu=lambda path: asked.append(path) or "vad" not in (path or ""))
        def first(model, provider="{CPU}"):
            return onnxruntime.InferenceSession(model, providers=[provider]).get_providers()[0]
        tell([first("model.onnx"), first(pathlib.Path("silero_vad.onnx")),
              first(open("model.onnx", "rb").read()), first("silero_vad.onnx", "{CUDA}"), asked])
    """) == [CUDA, CPU, CUDA, CUDA, ["model.onnx", "silero_vad.onnx", None]]


def test_exception_from_that_function_is_not_retried_on_the_cpu(working):
    script = working.script(f"""
        import onnxruntime
        ortboot.patch(override_cpu=int)
        onnxruntime.InferenceSession("model.onnx", providers=["{CPU}"])
    """)
    done = working.command(working.python, script)
    assert done.stdout == "" and done.stderr.count("ValueError: invalid literal") == 1


def test_one_line_in_the_log_for_each_session(working):
    lines = working.run(f"""
        import io, logging, onnxruntime
        log = io.StringIO()
        logging.basicConfig(stream=log, level=logging.INFO, format="%(message)s")
        ortboot.patch(1, override_cpu=lambda path: path)
        onnxruntime.InferenceSession("model.onnx", providers=["{CPU}"])
        onnxruntime.InferenceSession(open("model.onnx", "rb").read(), providers=["{CPU}"])
        onnxruntime.InferenceSession("model.onnx")
        tell([line for line in log.getvalue().splitlines() if line.startswith("The model")])
    """)
    assert lines == [
        f"The model 'model.onnx' asked for {CPU}, and runs on {CUDA} on GPU 1.",
        f"The model asked for {CPU}, and runs on {CPU}.",
        f"The model 'model.onnx' asked for no provider, and runs on {CUDA} on GPU 1.",
    ]


ODD_CALLS = [
    f"[{CUDA!r}, 'ROCMExecutionProvider', {CPU!r}]",
    f"['RetiredExecutionProvider', {CUDA!r}]",
    f"{{{CPU!r}, {CUDA!r}, 'AzureExecutionProvider'}}",
    f"dict.fromkeys([{CUDA!r}, {CPU!r}]).keys()",
    f"(name for name in [{CUDA!r}])",
    str([(CUDA, {"device_id": 0, "use_tf32": 1}), (CUDA, {"device_id": 1, "use_tf32": 0})]),
    "[]",
]


def test_odd_calls_are_taken(working):
    assert working.run(f"""
        import onnxruntime
        ortboot.patch()
        def calls(): return [{", ".join(ODD_CALLS)}]
        made = [onnxruntime.InferenceSession("model.onnx", None, each) for each in calls()]
        for session, each in zip(made, calls()):
            ortboot.require_gpu(session, 0)
            session.set_providers(each)
            ortboot.require_gpu(session, 0)
        tell(len(made))
    """) == len(ODD_CALLS)


@pytest.mark.parametrize(
    "call", [f"None, {{{CPU!r}}}", f"None, [{CPU!r}], 5", f"None, [{CPU!r}, 7]", "1, 2, 3, 4"]
)
def test_call_that_is_not_moved_is_left_exactly_alone(working, call):
    script = working.script(f"""
        import onnxruntime
        if sys.argv[1:]: ortboot.patch()
        try: print(onnxruntime.InferenceSession("model.onnx", {call}).get_providers())
        except Exception as cause: print(type(cause), cause)
    """)
    plain, patched = (working.command(working.python, script, *more) for more in ([], ["patch"]))
    assert plain.stdout and (plain.stdout, plain.stderr) == (patched.stdout, patched.stderr)


WRAPPERS = [
    "kind.__init__ = lambda self, *a, **k: calls.append(1) or init(self, *a, **k)",
    "kind.__init__ = lambda self, model, sess_options=None, providers=None: "
    "calls.append(1) or init(self, model, sess_options, providers)",
    "ort.InferenceSession = lambda *a, **k: calls.append(1) or kind(*a, **k)",
]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("order", ["{wrapper}; {patch}", "{patch}; {wrapper}"])
def test_constructor_that_someone_else_has_wrapped(working, wrapper, order):
    assert working.run(f"""
        import onnxruntime as ort
        kind, init, calls = ort.InferenceSession, ort.InferenceSession.__init__, []
        {order.format(wrapper=wrapper, patch="ortboot.patch(1)")}
        ortboot.require_gpu(ort.InferenceSession("model.onnx", providers=["{CUDA}"]), 1)
        del calls[:]
        ortboot.require_gpu(ort.InferenceSession("model.onnx", None, ["{CUDA}"]), 1)
        tell([ort.InferenceSession("model.onnx", providers=["{CPU}"]).get_providers(), calls])
    """) == [[CPU], [1, 1]]
