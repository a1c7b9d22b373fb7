"""Every way to name a GPU, on a stand-in driver."""

import json
import uuid

import pytest
from support import native
from support.process import codes, told

from ortboot._errors import Failure
from ortboot._gpu import devices
from ortboot._gpu.target import Gpu
from ortboot._ort.options import as_device

CUDA = "CUDAExecutionProvider"
FIRST, SECOND = "a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf", "b0b1b2b3-b4b5-b6b7-b8b9-babbbcbdbebf"


@pytest.fixture
def three(working):
    """GPUs, of which the middle one has the most free memory."""
    native.nvml(working.home / "driver")
    working.env.update(FAKE_GPUS="3", FAKE_FREE="273")
    return working


@pytest.mark.parametrize(
    "value, device",
    [
        *[(1, 1), ("1", 1), (" 1\n", 1), ("cuda", 0), ("cuda:1", 1), ("CUDA: 12 ", 12)],
        *[("auto", "auto"), ("Auto", "auto"), ("gpu-B0b1", "GPU-b0b1"), ("MIG-b0", "MIG-b0")],
        *[(form, f"GPU-{SECOND}") for form in (f"GPU-{SECOND}", SECOND.upper(), uuid.UUID(SECOND))],
    ],
)
def test_forms(value, device):
    assert as_device(value) == device


@pytest.mark.parametrize("value", ["cpu", "cuda:", "cuda:1.5", "gpu", "b0b1", "0,1", "1" * 5000])
def test_what_names_no_gpu(value):
    with pytest.raises(Failure, match=r"bad-option.*'cuda:1', a UUID or 'auto'"):
        as_device(value)


def test_start_of_a_uuid_must_fit_one_gpu():
    gpus = [Gpu(0, "A", 90, "GPU-ab12"), Gpu(1, "B", 90, "GPU-ab34")]
    assert devices.with_uuid("GPU-ab3", gpus, {}) == 1
    with pytest.raises(Failure, match="More than one GPU"):
        devices.with_uuid("GPU-ab", gpus, {})


def test_bare_cuda_is_torchs_current_device(working):
    assert working.run("""
        import types
        cuda = sys.modules["torch.cuda"] = types.ModuleType("torch.cuda")
        cuda.current_device, answers = lambda: 1, []
        for cuda.is_initialized in (lambda: False, lambda: True):
            answers.append(ortboot.provider_options("cuda")["device_id"])
        tell(answers)
    """) == ["0", "1"]


@pytest.mark.parametrize("name", ["auto", f"GPU-{SECOND}"])
@pytest.mark.parametrize(
    "code",
    [
        "session = ortboot.create_session('model.onnx', NAME)",
        "session = ortboot.create_session('model.onnx', NAME, validate='isolated')",
        "session = ortboot.create_session('model.onnx', provider_options={'device_id': NAME})",
        "ortboot.warm_up(NAME); session = ortboot.create_session('model.onnx', NAME)",
        "ortboot.patch(NAME); import onnxruntime as o; session = o.InferenceSession('model.onnx')",
    ],
)
def test_session_gets_that_gpu_and_no_other_gets_a_context(three, name, code):
    assert (
        three.run(f"""
        NAME = {name!r}
        {code}
        ortboot.require_gpu(session, NAME)
        tell(session.get_provider_options()["{CUDA}"]["device_id"])
    """)
        == "1"
    )
    assert set(three.contexts()) == {1}


@pytest.mark.parametrize("name", ["auto", SECOND])
def test_other_calls_leave_the_driver_unstarted(three, name):
    pid, *answers = three.run(f"""
        NAME = {name!r}
        ortboot.patch(NAME)
        tell([os.getpid(), ortboot.provider_options(NAME), ortboot.providers(NAME)[0][1],
              ortboot.is_available(NAME), ortboot.diagnose(device_id=NAME).device_id])
    """)
    assert answers == [{"device_id": "1"}, {"device_id": "1"}, True, 1]
    assert pid not in {pid for pid, _, _ in three.driver_calls()} and set(three.contexts()) == {1}


def test_auto_is_settled_once_in_each_process(three):
    assert three.run("""
        def auto(): return int(ortboot.provider_options("auto")["device_id"])
        first = auto()
        os.environ["FAKE_FREE"] = "118"
        if not os.fork():
            os._exit(auto())
        tell([first, auto(), os.WEXITSTATUS(os.wait()[1])])
    """) == [1, 1, 2]


def test_auto_says_so_if_it_cannot_compare(working):
    (working.home / "driver/libnvidia-ml.so.1").write_text("not a library")
    script = working.script("ortboot.create_session('model.onnx', 'auto')")
    assert "'auto' takes GPU 0, because" in working.command(working.python, script).stderr
    assert working.command(working.python, script, FAKE_GPUS=1).stderr == ""


@pytest.mark.parametrize("validate", [True, "isolated"])
def test_faults_keep_their_order_and_can_fall_back(three, validate):
    def outcome(name, **env):
        call = f"ortboot.create_session('model.onnx', {name!r}, validate={validate!r}"
        code = f"{call}, fallback='cpu'); tell(attempt(lambda: {call})))"
        return three.run(code, **env)

    unknown = outcome("GPU-dead")
    assert unknown["code"] == "bad-device-id" and f"is GPU-{SECOND}." in unknown["text"]
    assert outcome("auto", FAKE_GPUS=0)["code"] == "no-device"
    three.wheel_file("libcurand.so.10").unlink()
    assert outcome("auto", FAKE_GPUS=0)["code"] == "library-missing"


def test_commands(three):
    report = three.doctor("--device", "auto")
    assert (report["ok"], report["device_id"]) == (True, 1)
    assert [gpu["uuid"] for gpu in report["gpus"][:2]] == [f"GPU-{FIRST}", f"GPU-{SECOND}"]
    assert three.doctor(FAKE_MIG=1)["gpus"][0]["uuid"] == f"MIG-{SECOND}"
    assert f"GPU-{SECOND}" in three.cli("doctor", "-v", "--device", "cuda:1").stdout

    script = three.script(f"""
        import onnxruntime
        tell(onnxruntime.InferenceSession("model.onnx").get_provider_options()["{CUDA}"])
    """)
    assert told(three.cli("run", "--device", SECOND, script))["device_id"] == "1"
    wrong = three.cli("doctor", "--device", "cpu")
    assert wrong.returncode == 2 and "its UUID or auto" in wrong.stderr


def test_name_that_fits_no_gpu_is_a_finding(three):
    report = three.doctor("--device", "GPU-dead")
    assert (codes(report), report["device_id"], report["smoke"]) == (
        ["bad-device-id"],
        None,
        "skipped",
    )
    assert codes(three.doctor("--device", "auto", FAKE_GPUS=0)) == ["no-device"]
    tuned = json.loads(three.cli("tune", "model.onnx", "--device", "GPU-dead", "--json").stdout)
    assert (codes(tuned), tuned["device_id"]) == (["bad-device-id"], None)
