"""Every way to name a GPU, on a stand-in driver."""

import json
import os
import sys
import types
import uuid

import pytest
from support import native
from support.cases import run_each, run_under
from support.inside import attempt, in_a_fork
from support.process import codes, told

import ortboot
from ortboot._errors import Failure
from ortboot._gpu import devices
from ortboot._gpu.target import Gpu
from ortboot._ort.options import parse_device

CUDA = "CUDAExecutionProvider"
FIRST, SECOND = "a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf", "b0b1b2b3-b4b5-b6b7-b8b9-babbbcbdbebf"


@pytest.fixture
def three(working):
    """A machine with three GPUs, of which the middle one has the most free memory."""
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
    assert parse_device(value) == device


@pytest.mark.parametrize("value", ["mps", "cuda:", "cuda:1.5", "gpu", "b0b1", "0,1", "1" * 5000])
def test_what_names_no_gpu(value):
    with pytest.raises(Failure, match=r"bad-option.*'cuda:1', a UUID, 'auto' or 'cpu'"):
        parse_device(value)


def test_start_of_a_uuid_must_fit_one_gpu():
    gpus = [Gpu(0, "A", 90, "GPU-ab12"), Gpu(1, "B", 90, "GPU-ab34")]
    assert devices.with_uuid("GPU-ab3", gpus, {}) == 1
    with pytest.raises(Failure, match="More than one GPU"):
        devices.with_uuid("GPU-ab", gpus, {})


def test_bare_cuda_is_torchs_current_device(working):
    def program():
        cuda = sys.modules["torch.cuda"] = types.ModuleType("torch.cuda")
        cuda.current_device = lambda: 1
        cuda.is_initialized = lambda: False
        before = ortboot.provider_options("cuda")["device_id"]
        cuda.is_initialized = lambda: True
        return before, ortboot.provider_options("cuda")["device_id"]

    assert working.run(program) == ["0", "1"]


def by_argument(name):
    return ortboot.create_session("model.onnx", name)


def by_option(name):
    return ortboot.create_session("model.onnx", provider_options={"device_id": name})


def isolated(name):
    return ortboot.create_session("model.onnx", name, validate="isolated")


def after_warm_up(name):
    ortboot.warm_up(name)
    return ortboot.create_session("model.onnx", name)


def under_patch(name):
    ortboot.patch(name)
    import onnxruntime

    return onnxruntime.InferenceSession("model.onnx")


@pytest.mark.parametrize("create", [by_argument, by_option, isolated, after_warm_up, under_patch])
def test_session_gets_that_gpu_and_no_other_gets_a_context(three, create):
    def device_of_a_session(name):
        session = create(name)
        ortboot.require_gpu(session, name)
        return session.get_provider_options()[CUDA]["device_id"]

    assert run_each(three, device_of_a_session, ["auto", f"GPU-{SECOND}"]) == ["1", "1"]
    assert set(three.contexts()) == {1}


@pytest.mark.parametrize("name", ["auto", SECOND])
def test_other_calls_leave_the_driver_unstarted(three, name):
    def program():
        ortboot.patch(name)
        return [
            os.getpid(),
            ortboot.provider_options(name),
            ortboot.providers(name)[0][1],
            ortboot.is_available(name),
            ortboot.diagnose(device_id=name).device_id,
        ]

    pid, *answers = three.run(program)
    assert answers == [{"device_id": "1"}, {"device_id": "1"}, True, 1]
    assert pid not in {pid for pid, _, _ in three.driver_calls()} and set(three.contexts()) == {1}


def test_auto_is_settled_once_in_each_process(three):
    def auto():
        return ortboot.provider_options("auto")["device_id"]

    def program():
        first = auto()
        os.environ["FAKE_FREE"] = "118"
        return first, in_a_fork(auto), auto()

    assert three.run(program) == ["1", "2", "1"]


def test_auto_says_so_if_it_cannot_compare(working):
    (working.home / "driver/libnvidia-ml.so.1").write_text("not a library")
    script = working.script(lambda: by_argument("auto").get_providers())
    assert "'auto' takes GPU 0, because" in working.command(working.python, script).stderr
    assert working.command(working.python, script, FAKE_GPUS=1).stderr == ""


@pytest.mark.parametrize("validate", [True, "isolated"])
def test_faults_keep_their_order_and_can_fall_back(three, validate):
    def error():
        name = os.environ["DEVICE"]
        ortboot.create_session("model.onnx", name, validate=validate, fallback="cpu")
        return attempt(ortboot.create_session, "model.onnx", name, validate=validate)

    no_gpu = {"DEVICE": "auto", "FAKE_GPUS": 0}
    unknown, absent = run_under(three, error, [{"DEVICE": "GPU-dead"}, no_gpu])
    assert unknown["code"] == "bad-device-id" and f"is GPU-{SECOND}." in unknown["text"]
    assert absent["code"] == "no-device"
    three.wheel_file("libcurand.so.10").unlink()
    assert three.run(error, **no_gpu)["code"] == "library-missing"


def test_commands(three):
    report = three.doctor("--device", "auto")
    assert (report["ok"], report["device_id"]) == (True, 1)
    assert [gpu["uuid"] for gpu in report["gpus"][:2]] == [f"GPU-{FIRST}", f"GPU-{SECOND}"]
    assert three.doctor(FAKE_MIG=1)["gpus"][0]["uuid"] == f"MIG-{SECOND}"
    assert f"GPU-{SECOND}" in three.cli("doctor", "-v", "--device", "cuda:1").stdout

    def app():
        import onnxruntime

        return onnxruntime.InferenceSession("model.onnx").get_provider_options()[CUDA]

    assert told(three.cli("run", "--device", SECOND, three.script(app)))["device_id"] == "1"
    for device, message in [("tpu", "its UUID or auto"), ("cpu", "only on a GPU")]:
        wrong = three.cli("doctor", "--device", device)
        assert wrong.returncode == 2 and message in wrong.stderr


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


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"])
def test_uuid_is_looked_up_again_once_the_numbers_may_have_changed(monkeypatch, variable):
    listings = iter([[Gpu(number, "T4", 75, f"GPU-{FIRST}")] for number in (0, 1)])
    monkeypatch.setattr(devices, "_ask_driver", lambda _: devices.Listing(next(listings), {}))
    monkeypatch.setattr(devices.state, "chosen_gpus", {})
    numbers = []
    for value in ("one", "one", "another"):
        monkeypatch.setenv(variable, value)
        numbers.append(devices.number_of("GPU-a0", may_start_driver=True))
    assert numbers == [0, 0, 1]
