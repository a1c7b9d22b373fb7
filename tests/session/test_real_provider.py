"""Options, placement and error text, from released CUDA providers on libraries that do nothing."""

import pytest
from onnx import helper
from support import models, smoke_models

pytestmark = pytest.mark.provider
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
SESSION = "ortboot.create_session('model.onnx')"
FALL_BACK = """
    with warnings.catch_warnings(record=True) as caught:
        session = ortboot.create_session("model.onnx", fallback="cpu")
    tell([session.get_providers(), str(caught[-1].message.cause)])
"""


def test_options_arrive_on_the_device(provider):
    echoed = provider.run(f"""
        options = dict(cuda_mem_limit="2GiB", cudnn_conv_algo_search="heuristic",
                       arena_extend_strategy=1, do_copy_in_default_stream="no")
        session = ortboot.create_session("model.onnx", 1, providers=[("cuda", options), "cpu"])
        tell(session.get_provider_options()["{CUDA}"])
    """)
    expected = {
        "device_id": "1",
        "gpu_mem_limit": str(2**31),
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
        "do_copy_in_default_stream": "0",
    }
    assert {name: echoed[name] for name in expected} == expected


def test_no_option_is_refused_or_falsely_reported_dropped(provider):
    tried, problems = provider.run("""
        from ortboot._data.providers import CUDA, OPTIONS
        from ortboot._system.ort_install import installed_release
        samples = {"flag": [0, 1], "count": [1], "device": [1], "bytes": [2**26]}
        tried, problems = 0, {}
        for name, option in OPTIONS[CUDA].items():
            if (1, option.since) <= installed_release():
                for value in samples.get(option.kind, []):
                    tried += 1
                    problem = attempt(ortboot.create_session, "model.onnx", validate=False,
                                      provider_options={name: value})
                    if problem: problems[f"{name}={value}"] = problem["text"]
        tell([tried, problems])
    """)
    assert tried >= 16 and problems == {}


def test_providers_preloads_and_suits_a_plain_session(provider):
    assert provider.run("""
        import onnxruntime
        lists = [ortboot.providers(), ortboot.providers(1, gpu_mem_limit="1G")]
        ortboot.require_gpu(onnxruntime.InferenceSession("model.onnx", providers=lists[1]), 1)
        tell(lists)
    """) == [[CUDA, CPU], [[CUDA, {"device_id": "1", "gpu_mem_limit": str(2**30)}], CPU]]


def test_patch_respells_a_librarys_options(provider):
    echoed = provider.run(f"""
        ortboot.patch(1)
        import onnxruntime
        providers = [("{CUDA}", {{"cuda_mem_limit": "1G", "device_id": 0}}), "{CPU}"]
        session = onnxruntime.InferenceSession("model.onnx", providers=providers)
        tell(session.get_provider_options()["{CUDA}"])
    """)
    assert (echoed["device_id"], echoed["gpu_mem_limit"]) == ("1", str(2**30))


def test_patch_leaves_an_option_that_it_cannot_read_to_onnx_runtime(provider, release):
    taken, refused = provider.run(f"""
        ortboot.patch()
        import onnxruntime
        def session(**options):
            providers = [("{CUDA}", options), "ROCMExecutionProvider", "{CPU}"]
            return attempt(onnxruntime.InferenceSession, "model.onnx", providers=providers)
        tell([session(tunable_op_max_tuning_duration_ms=-1), session(gpu_mem_limt=1)])
    """)
    assert refused["code"] == "bad-option" and "gpu_mem_limt" in refused["text"]
    assert (taken and taken["code"]) == ("bad-option" if release == "1.15.1" else None)


def test_placement(provider):
    (provider.home / "half.onnx").write_bytes(models.half_on_the_cpu().SerializeToString())
    report = provider.doctor("half.onnx")
    assert report["ok"] and report["placement"] == {
        "gpu": {"Abs": 1, "Cast": 1, "Mul": 1},
        "cpu": {"DynamicQuantizeLinear": 1},
        "copies": {"to_cpu": 1, "to_gpu": 2},
    }


def test_placement_of_a_model_that_is_all_on_the_gpu(provider, release):
    named = {"Conv": 1, "MatMul": 1, "Abs": 1} if release == "1.32.0" else {"(all)": 3}
    assert provider.doctor("model.onnx")["placement"] == {
        "gpu": named,
        "cpu": {},
        "copies": {"to_cpu": 0, "to_gpu": 0},
    }


def test_smoke_model_with_a_node_on_the_cpu_is_no_proof(provider):
    model = smoke_models.build(conv=True)
    model.graph.node[-1].output[0] = "magnitude"
    # CUDA has no kernel for it, and it leaves these values as they are.
    model.graph.node.append(helper.make_node("Celu", ["magnitude"], ["y"]))
    model.opset_import[0].version = 12
    (provider.home / "smoke.onnx").write_bytes(model.SerializeToString())
    problem = provider.run("""
        from ortboot._session import smoke
        smoke.WITH_CONV = open("smoke.onnx", "rb").read()
        tell(attempt(ortboot.create_session, "model.onnx"))
    """)
    assert problem["code"] == "cpu-fallback"


@pytest.mark.parametrize("validate", [True, "isolated"])
@pytest.mark.parametrize(
    "env, code, words",
    [
        ({"STUB_RESULT": ""}, "smoke-failed", "result is wrong"),
        ({"STUB_FAIL": "cudaMalloc 2"}, "out-of-memory", "3072 of 8192 MiB free"),
        ({"STUB_FAIL": "cudaLaunchKernel 209"}, "gpu-unsupported", "no kernel image"),
        ({"STUB_FAIL": "cublasCreate_v2 1"}, "smoke-failed", "CUBLAS failure 1"),
        ({"STUB_FAIL": "cudaLaunchKernel 222"}, "driver-too-old", "cannot compile the PTX"),
        ({"STUB_FAIL": "cudaSetDevice 218"}, "driver-too-old", "cannot compile the PTX"),
        ({"STUB_FAIL": "cudnnCreate 1002"}, "library-mismatch", "SUBLIBRARY_VERSION_MISMATCH"),
    ],
    ids=lambda value: " ".join(value.values()) if isinstance(value, dict) else "",
)
def test_failure_is_recognised(provider, validate, env, code, words):
    problem = provider.error(f"ortboot.create_session('model.onnx', validate={validate!r})", **env)
    assert problem["code"] == code and words in problem["text"]


@pytest.mark.parametrize("status, code", [(36, "driver-too-old"), (801, "smoke-failed")])
def test_failure_that_is_worded_as_a_bad_option_can_fall_back(provider, status, code):
    on_gpu_1 = FALL_BACK.replace("fallback=", "device_id=1, fallback=")  # 0 is not passed on
    providers, cause = provider.run(on_gpu_1, STUB_FAIL=f"cudaGetDeviceCount {status}")
    assert providers == [CPU] and cause.startswith(f"[{code}]")
    assert 'Failed to parse provider option "device_id"' in cause


def test_model_that_only_cudas_kernel_refuses_can_fall_back(provider):
    (provider.home / "model.onnx").write_bytes(models.in_training_mode().SerializeToString())
    providers, cause = provider.run(FALL_BACK)
    assert providers == [CPU] and cause.startswith("[session-failed]")
    assert "loads on the CPU" in cause and "Training mode" in cause


@pytest.mark.parametrize(
    "variable, fault",
    [("CUDA_FORCE_PTX_JIT", "cublasCreate_v2 14"), ("CUDA_FORCE_JIT", "cudaLaunchKernel 209")],
)
def test_forced_ptx_is_named(provider, variable, fault):
    """With either variable, a real cublasCreate fails with 14."""
    problem = provider.error(SESSION, STUB_FAIL=fault, **{variable: 1})
    assert f"{variable}=1" in problem["text"] and problem["fix"] == [f"unset {variable}"]


def test_forced_ptx_is_not_blamed_for_other_faults(provider):
    for env in ({"STUB_RESULT": ""}, {"STUB_FAIL": "cudaMalloc 2"}):
        assert "PTX" not in provider.error(SESSION, CUDA_FORCE_PTX_JIT=1, **env)["text"]


@pytest.mark.parametrize("release", ["1.32.0"], indirect=True)
def test_cudnn_that_comes_after_a_session_has_missed_it(provider):
    problem = provider.run(f"""
        ortboot.preload(cudnn=False)
        import numpy, onnxruntime
        early = onnxruntime.InferenceSession("model.onnx", providers=["{CUDA}"])
        feed = {{x.name: numpy.ones(x.shape, "float32") for x in early.get_inputs()}}
        try: early.run(None, feed)
        except Exception: tell(attempt(lambda: {SESSION}))
    """)
    assert problem["code"] == "restart-needed" and "never looks again" in problem["text"]


def test_read_only_machine(provider):
    assert provider.run(f"""
        import tempfile
        tempfile.tempdir = "/proc/none"
        report = ortboot.diagnose(open("model.onnx", "rb").read())
        tell([{SESSION}.get_providers()[0], report.ok, bool(report.placement.gpu)])
    """) == [CUDA, True, True]


def test_same_fault_has_the_same_fix_on_every_path(provider):
    *fixes, [reported] = provider.run(
        """
        fixes = [attempt(ortboot.create_session, "model.onnx", validate=validate)["fix"]
                 for validate in ("isolated", False, True)]
        ortboot.patch()
        import onnxruntime
        fixes.append(attempt(onnxruntime.InferenceSession, "model.onnx")["fix"])
        tell([*fixes, [problem.fix for problem in ortboot.diagnose().problems]])
        """,
        STUB_FAIL="cudaSetDevice 209",
    )
    assert "onnxruntime-gpu" in reported[-1] and fixes == [reported] * 4


def test_original_exception_is_chained_and_no_banner_is_printed(provider):
    done = provider.command(
        provider.python, provider.script(SESSION), STUB_FAIL="cudaSetDevice 999"
    )
    original, _, ours = done.stderr.partition("The above exception was the direct cause")
    assert done.stdout == "" and "CUDA failure 999" in original
    assert "\nortboot.OrtbootError: [smoke-failed]" in ours
    assert "_problem.Failure" not in done.stderr


def test_failure_during_anothers_stream_capture_is_retried(provider):
    code = f"tell({SESSION}.get_providers()[0])"
    assert provider.run(code, STUB_FAIL="cudaSetDevice 900 2") == CUDA


# The fault is in cuDNN's graph API, which the provider uses from 1.20.
@pytest.mark.parametrize("release", ["1.20.2", "1.23.2", "1.32.0"], indirect=True)
def test_run_does_not_move_to_the_cpu(provider):
    ours, plain = provider.run(f"""
        ours = {SESSION}
        import numpy, onnxruntime
        plain = onnxruntime.InferenceSession("model.onnx", providers=["{CUDA}"])
        os.environ["STUB_FAIL"] = "cudnnBackendFinalize 5000"
        def run(session):
            feed = {{x.name: numpy.ones(x.shape, "float32") for x in session.get_inputs()}}
            try: session.run(None, feed)
            except Exception as cause: return [type(cause).__name__, session.get_providers()[0]]
            return [None, session.get_providers()[0]]
        tell([run(ours), run(plain)])
    """)
    assert (ours, plain) == (["EPFail", CUDA], [None, CPU])
