"""Sessions that other code creates, under patch()."""

import io
import shutil
import sys
import warnings
from pathlib import Path

import pytest
from support import native
from support.cases import errors_under, run_each, run_under
from support.inside import attempt

import ortboot

CUDA, TENSORRT, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "CPU"))


def their_session(*arguments, model="model.onnx", **keywords):
    """Create a session as a library does that knows nothing of ortboot."""
    import onnxruntime

    return onnxruntime.InferenceSession(model, *arguments, **keywords)


def test_reaches_subclasses_earlier_imports_and_set_providers(working):
    def program():
        from onnxruntime import InferenceSession

        class Theirs(InferenceSession):
            def __init__(self, path, **more):
                super().__init__(path, **more)

        ortboot.patch()
        first = Theirs("model.onnx", providers=[(CUDA, {"cuda_mem_limit": "1K"}), CPU])
        second = InferenceSession("model.onnx", None, [CPU])
        assert second.get_providers() == [CPU]
        assert attempt(second.set_providers, [CUDA], [{"device_id": 5}])
        second.set_providers([CUDA], [{"device_id": 1}])
        return [session.get_provider_options()[CUDA] for session in (first, second)]

    given = [(each["device_id"], each.get("gpu_mem_limit")) for each in working.run(program)]
    assert given == [("0", "1024"), ("1", None)]


def test_which_sessions_move(working):
    # The arguments of patch(), the providers of the session, and the GPU that it gets.
    cases = [
        ({}, None, "0"),
        ({}, [CPU], None),
        ({"override_cpu": True}, [CPU], "0"),
        ({"device_id": 1, "override_cpu": True}, [CPU, CUDA], "1"),
        ({"device_id": 1}, [(CUDA, {"device_id": 0})], "1"),
        ({}, [CUDA, "CoreMLExecutionProvider", CPU], "0"),
    ]

    def device_of(case):
        settings, providers, _ = case
        ortboot.patch(**settings)
        options = their_session(providers=providers).get_provider_options()
        return options.get(CUDA, {}).get("device_id")

    devices = run_each(working, device_of, cases, import_ort=True)
    assert devices == [device for _, _, device in cases]


def test_failure_is_loud(working):
    def program():
        ortboot.patch()
        their_session()

    problems = errors_under(working, program, [{"FAKE_GPUS": 0}, {"FAKE_ORT": "drop-cuda"}])
    assert [problem["code"] for problem in problems] == ["no-device", "cpu-fallback"]


def test_cpu_wheel_is_warned_of_at_once(world):
    done = world.add_cpu_ort().command(world.python, world.script(lambda: ortboot.patch()))
    assert done.returncode == 0 and "[ort-cpu-only]" in done.stderr


def with_every_provider():
    """Return the providers and the warnings of a session that asks for all that is offered."""
    import onnxruntime

    ortboot.patch()
    with warnings.catch_warnings(record=True) as caught:
        session = their_session(providers=onnxruntime.get_available_providers())
    return session.get_providers(), [str(warning.message) for warning in caught]


def test_tensorrt_that_cannot_load_is_dropped_with_a_warning(working):
    working.add_tensorrt_provider()
    providers, [warning] = working.run(with_every_provider)
    assert providers == [CUDA, CPU] and "libnvinfer.so.10" in warning


def test_tensorrt_that_this_user_may_not_read_is_dropped_too(working):
    working.add_tensorrt_provider()
    working.add_tensorrt()
    (working.site / "tensorrt_libs/libnvinfer.so.10").chmod(0)
    providers, _ = working.without_roots_rights().run(with_every_provider)
    assert providers == [CUDA, CPU]


def test_unpatch_is_exact_and_leaves_a_later_wrapper_working(working):
    def program():
        from onnxruntime import InferenceSession

        def attributes():
            return [dict(vars(kind)) for kind in InferenceSession.__mro__]

        before = attributes()
        ortboot.unpatch()
        ortboot.patch()
        ortboot.patch(1)
        assert attributes() != before
        ortboot.unpatch()
        assert attributes() == before

        def theirs(*arguments, **keywords):
            return ours(*arguments, **keywords)

        ortboot.patch()
        ours = InferenceSession._create_inference_session
        InferenceSession._create_inference_session = theirs
        ortboot.unpatch()
        assert InferenceSession._create_inference_session is theirs
        return InferenceSession("model.onnx").get_providers()

    assert working.run(program) == [CPU]


def test_session_stays_where_it_was_if_the_gpu_fails_its_smoke_model(working):
    def program():
        ortboot.patch()
        session = their_session(providers=[CPU])
        return attempt(session.set_providers, [CUDA])["code"], session.get_providers()

    assert working.run(program, FAKE_ORT="wrong") == ["smoke-failed", [CPU]]


def test_our_own_cpu_session_is_not_overridden(working):
    def program():
        ortboot.patch(override_cpu=True)
        return ortboot.create_session("model.onnx", 9, fallback="cpu").get_providers()

    assert working.run(program) == [CPU]


def test_create_session_follows_the_patch_where_its_caller_is_silent(working):
    def program():
        ortboot.patch(1, provider_options={"gpu_mem_limit": "1K", "trt_fp16_enable": True})
        calls = [{}, {"device_id": 0}, {"provider_options": {"device_id": 0, "cuda_mem_limit": 5}}]
        sessions = [ortboot.create_session("model.onnx", **call) for call in calls]
        assert ortboot.create_session("model.onnx", "cpu").get_providers() == [CPU]
        ortboot.unpatch()
        sessions.append(ortboot.create_session("model.onnx"))
        assert all(session.get_providers() == [CUDA, CPU] for session in sessions)
        seen = [session.get_provider_options()[CUDA] for session in sessions]
        return [[each["device_id"], each.get("gpu_mem_limit")] for each in seen]

    assert working.run(program) == [["1", "1024"], ["0", "1024"], ["0", "5"], ["0", None]]


def test_methods_of_a_subclass_are_not_called_before_its_constructor_ends(working):
    def calls_made(case):
        import onnxruntime

        calls = []
        public = [name for name in dir(onnxruntime.InferenceSession) if name[0] != "_"]

        class Theirs(onnxruntime.InferenceSession):
            def __getattr__(self, name):
                calls.append(name)
                raise AttributeError(name)

        for name in public:
            setattr(Theirs, name, lambda *_, name=name: calls.append(name))
        device, providers = case
        ortboot.patch(device, fallback="cpu")
        session = Theirs("model.onnx", providers=providers)
        return session._providers[0], calls

    cases = [(0, [CUDA]), (0, [CPU]), (9, [CUDA])]
    assert run_each(working, calls_made, cases) == [[CUDA, []], [CPU, []], [CPU, []]]


def test_program_still_catches_orts_own_exceptions(working):
    def program():
        import onnxruntime

        def classes():
            for model in ("half.onnx", "absent.onnx", "empty.onnx", b"half a download"):
                try:
                    onnxruntime.InferenceSession(model)
                except Exception as error:
                    yield type(error)

        plain = list(classes())
        ortboot.patch()
        return [
            issubclass(ours, theirs) and issubclass(ours, ortboot.OrtbootError)
            for ours, theirs in zip(classes(), plain)
        ]

    (working.home / "half.onnx").write_bytes(b"half a download")
    (working.home / "empty.onnx").touch()
    assert working.run(program) == [True] * 4


def test_provider_options_override_a_librarys_and_leave_the_rest(working):
    theirs = {"cudnn_conv_algo_search": "EXHAUSTIVE", "cuda_mem_limit": 5, "use_tf32": "0"}
    ours = {"cudnn-conv-algo-search": "heuristic", "gpu_mem_limit": "1K", "device_id": "cuda:1"}

    def program():
        ortboot.patch(provider_options=ours)
        in_pairs = their_session(providers=[(CUDA, theirs), CPU])
        in_two_lists = their_session(None, [CUDA, CPU], [theirs, {}])
        return [session.get_provider_options()[CUDA] for session in (in_pairs, in_two_lists)]

    expected = {
        "device_id": "1",
        "cudnn_conv_algo_search": "HEURISTIC",
        "gpu_mem_limit": "1024",
        "use_tf32": "0",
    }
    assert working.run(program) == [expected, expected]


def test_tensorrts_options_wait_for_a_session_that_asks_for_it(working):
    def program():
        ortboot.patch(provider_options={"trt_fp16_enable": 1})
        return [their_session(providers=[name]).get_provider_options() for name in (CUDA, TENSORRT)]

    working.add_tensorrt_provider()
    working.add_tensorrt()
    on_cuda, on_tensorrt = working.run(program)
    assert list(on_cuda) == [CUDA, CPU] and on_tensorrt[TENSORRT]["trt_fp16_enable"] == "True"


def test_mistakes_are_raised_by_patch_itself_and_change_nothing(working):
    mistakes = [
        {"provider_options": {"gpu_mem_limt": 1}},
        {"fallback": "gpu"},
        {"device_id": 1, "provider_options": {"device_id": 0}},
        {"search_paths": 5},
    ]

    def program():
        codes = [attempt(ortboot.patch, **mistake)["code"] for mistake in mistakes]
        return codes, their_session().get_providers()

    assert working.run(program) == [["bad-option"] * len(mistakes), [CPU]]


def test_fallback(working):
    def program():
        ortboot.patch(fallback="cpu")
        with warnings.catch_warnings(record=True) as caught:
            session = their_session(providers=[CUDA])
            first = session.get_providers()
            session.set_providers([CUDA])
        causes = [[each.message.cause.code, each.filename] for each in caught]
        mistake = attempt(their_session, model="absent.onnx")
        return first, session.get_providers(), causes, mistake["code"]

    faults = [{"FAKE_GPUS": 0}, {"FAKE_ORT": "wrong"}, {"FAKE_ORT": "drop-cuda"}]
    assert run_under(working, program, faults, import_ort=True) == [
        [[CPU], [CPU], [[code, __file__]] * 2, "bad-model"]
        for code in ("no-device", "smoke-failed", "cpu-fallback")
    ]


def test_fallback_with_the_cpu_wheel_gives_only_fallback_warnings(world):
    def program():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", ortboot.FallbackWarning)
        ortboot.patch(fallback="cpu")
        return their_session(providers=[CUDA]).get_providers()

    assert world.add_cpu_ort().run(program) == [CPU]


def test_search_paths(world):
    folder = str(native.toolkit(world.add_ort().add_driver().home / "libraries"))

    def program():
        import onnxruntime

        ortboot.patch(search_paths=folder)
        return onnxruntime.InferenceSession("model.onnx").get_providers()

    assert world.run(program) == [CUDA, CPU]


def test_override_cpu_as_a_function_of_the_path(working):
    def program():
        asked = []

        def is_wanted_on_the_gpu(path):
            asked.append(path)
            return "vad" not in (path or "")

        ortboot.patch(override_cpu=is_wanted_on_the_gpu)
        sessions = [
            their_session(providers=[CPU]),
            their_session(providers=[CPU], model=Path("silero_vad.onnx")),
            their_session(providers=[CPU], model=Path("model.onnx").read_bytes()),
            their_session(providers=[CUDA], model="silero_vad.onnx"),
        ]
        return [session.get_providers()[0] for session in sessions], asked

    shutil.copy(working.home / "model.onnx", working.home / "silero_vad.onnx")
    providers, asked = working.run(program)
    assert providers == [CUDA, CPU, CUDA, CUDA]
    assert asked == ["model.onnx", "silero_vad.onnx", None]


def test_exception_from_that_function_is_not_retried_on_the_cpu(working):
    def program():
        ortboot.patch(override_cpu=int)
        their_session(providers=[CPU])

    done = working.command(working.python, working.script(program))
    assert done.stdout == "" and done.stderr.count("ValueError: invalid literal") == 1


def test_one_line_in_the_log_for_each_session(working):
    def program():
        import logging

        log = io.StringIO()
        logging.basicConfig(stream=log, level=logging.INFO, format="%(message)s")
        ortboot.patch(1, override_cpu=lambda path: path)
        their_session(providers=[CPU])
        their_session(providers=[CPU], model=Path("model.onnx").read_bytes())
        their_session()
        return [line for line in log.getvalue().splitlines() if line.startswith("The model")]

    assert working.run(program) == [
        f"The model 'model.onnx' asked for {CPU}, and runs on {CUDA} on GPU 1.",
        f"The model asked for {CPU}, and runs on {CPU}.",
        f"The model 'model.onnx' asked for no provider, and runs on {CUDA} on GPU 1.",
    ]


def odd_providers():
    """Return values of `providers` that are unusual, but that ONNX Runtime takes."""
    return [
        [CUDA, "ROCMExecutionProvider", CPU],
        ["RetiredExecutionProvider", CUDA],
        {CPU, CUDA, "AzureExecutionProvider"},
        dict.fromkeys([CUDA, CPU]).keys(),
        (name for name in [CUDA]),
        [(CUDA, {"device_id": 0, "use_tf32": 1}), (CUDA, {"device_id": 1, "use_tf32": 0})],
        [],
    ]


def test_odd_calls_are_taken(working):
    def program():
        ortboot.patch()
        sessions = [their_session(None, providers) for providers in odd_providers()]
        for session, providers in zip(sessions, odd_providers()):
            ortboot.require_gpu(session, 0)
            session.set_providers(providers)
            ortboot.require_gpu(session, 0)
        return len(sessions)

    assert working.run(program) == len(odd_providers())


def test_call_that_is_not_moved_is_left_exactly_alone(working):
    calls = [(None, {CPU}), (None, [CPU], 5), (None, [CPU, 7]), (1, 2, 3, 4)]

    def program():
        import onnxruntime

        if sys.argv[1:] == ["patch"]:
            ortboot.patch()
        for arguments in calls:
            try:
                print(onnxruntime.InferenceSession("model.onnx", *arguments).get_providers())
            except Exception as cause:
                print(type(cause), cause)

    script = working.script(program)
    plain, patched = (working.command(working.python, script, *more) for more in ([], ["patch"]))
    assert plain.returncode == 0, plain.stderr
    assert (plain.stdout, plain.stderr) == (patched.stdout, patched.stderr)


def wrap_init(onnxruntime, calls):
    original = onnxruntime.InferenceSession.__init__

    def init(self, *arguments, **keywords):
        calls.append(1)
        original(self, *arguments, **keywords)

    onnxruntime.InferenceSession.__init__ = init


def wrap_init_with_fewer_parameters(onnxruntime, calls):
    original = onnxruntime.InferenceSession.__init__

    def init(self, model, sess_options=None, providers=None):
        calls.append(1)
        original(self, model, sess_options, providers)

    onnxruntime.InferenceSession.__init__ = init


def replace_the_class_with_a_function(onnxruntime, calls):
    original = onnxruntime.InferenceSession

    def create(*arguments, **keywords):
        calls.append(1)
        return original(*arguments, **keywords)

    onnxruntime.InferenceSession = create


@pytest.mark.parametrize(
    "wrap", [wrap_init, wrap_init_with_fewer_parameters, replace_the_class_with_a_function]
)
def test_constructor_that_someone_else_has_wrapped(working, wrap):
    def outcome(order):
        import onnxruntime

        calls = []
        for step in order:
            if step == "wrap":
                wrap(onnxruntime, calls)
            else:
                ortboot.patch(1)
        ortboot.require_gpu(their_session(providers=[CUDA]), 1)
        calls.clear()
        ortboot.require_gpu(their_session(None, [CUDA]), 1)
        return their_session(providers=[CPU]).get_providers(), len(calls)

    orders = [("wrap", "patch"), ("patch", "wrap")]
    assert run_each(working, outcome, orders, import_ort=True) == [[[CPU], 2]] * 2
