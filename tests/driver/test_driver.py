"""The driver, the device and the GPU's architecture, on a stand-in driver."""

import ctypes
import os
import warnings

import pytest
from support import native
from support.cases import errors_under, run_under
from support.inside import attempt, in_a_fork

import ortboot

CUDA = "CUDAExecutionProvider"


def create():
    """Create a session, and return its first provider."""
    return ortboot.create_session("model.onnx").get_providers()[0]


def add_pci_device(world, vendor):
    world.write("/sys/bus/pci/devices/0000:01:00.0/vendor", f"{vendor}\n")
    world.write("/sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n")


@pytest.mark.parametrize(
    "vendor, files, words",
    [
        ("0x8086", {}, "seems to have no NVIDIA GPU"),
        ("0x10de", {}, "Install NVIDIA's driver"),
        ("0x10de", {"/.dockerenv": ""}, "--gpus all"),
        ("0x1414", {"/proc/sys/kernel/osrelease": "5.15-microsoft-WSL2"}, "on Windows, not inside"),
    ],
)
def test_no_driver(world, no_driver, vendor, files, words):
    add_pci_device(world.add_ort().add_wheels(), vendor)
    for path, text in files.items():
        world.write(path, text)
    problem = world.error(create)
    assert problem["code"] == "driver-missing" and words in problem["text"]


def test_cuda_failure_100_gets_its_cause(working):
    """test_driver_problems.py has the other causes, and needs no process for them."""
    add_pci_device(working, "0x10de")
    problems = {"kernel module is not loaded": working.error(create, FAKE_GPUS=0)}
    working.write("/dev/nvidia0")
    problems["='' hides every GPU"] = working.error(create, FAKE_GPUS=0, CUDA_VISIBLE_DEVICES="")
    for words, problem in problems.items():
        assert problem["code"] == "no-device" and words in problem["text"]
        assert "CUDA failure 100" in problem["text"] and "GPUs on the PCI bus" in problem["text"]
        assert ("unset CUDA_VISIBLE_DEVICES" in problem["fix"]) == ("hides" in words)


def test_device_files_that_this_user_may_not_open(working):
    working.write("/dev/nvidia0").chmod(0)
    problem = working.without_roots_rights().error(create, FAKE_GPUS=0, CUDA_VISIBLE_DEVICES="3")
    assert "may not open" in problem["text"] and "Join the group" in problem["text"]


def test_prohibited_compute_mode(working):
    def on_gpu_1():
        ortboot.create_session("model.onnx", 1)

    statuses = [{"FAKE_CONTEXT": 46}, {"FAKE_CONTEXT": 999}]
    for problem in errors_under(working, on_gpu_1, statuses, FAKE_COMPUTE_MODE=2):
        assert problem["code"] == "no-device" and "'prohibited'" in problem["text"]
        assert problem["fix"] == ["sudo nvidia-smi --id 0000:01:00.0 --compute-mode DEFAULT"]


def test_mismatched_driver_in_a_folder_that_only_sounds_like_compat(working):
    folder = native.driver(working.home / "compatibility").parent
    problem = working.error(create, FAKE_INIT=803, LD_LIBRARY_PATH=folder)
    assert problem["code"] == "driver-broken"
    assert "a reboot" in problem["text"] and problem["fix"] == []


def test_ptx_that_is_newer_than_the_driver(world):
    """This is how ONNX Runtime 1.20 fares with an H100 on driver 525."""
    world.add_ort(targets=(80, "+80 8.2")).add_wheels().add_driver()
    machines = [
        {"FAKE_ARCH": 90, "FAKE_VERSION": 12000},
        {"FAKE_ARCH": 90, "FAKE_VERSION": 12020},
        {"FAKE_ARCH": 86, "FAKE_VERSION": 12000},  # There is machine code for this GPU.
    ]
    problem, *others = run_under(world, lambda: attempt(create) or create(), machines)
    assert problem["code"] == "driver-too-old" and "only PTX of CUDA 12.2" in problem["text"]
    assert others == [CUDA, CUDA]


def test_cudnns_ptx_that_is_newer_than_the_driver(world):
    world.add_ort(targets=(120,)).add_wheels().add_driver()
    native.cudnn(world.site / "nvidia/cudnn/lib", targets=(90, "+90 8.8"))
    problem = world.error(create, FAKE_ARCH=120, FAKE_VERSION=12080)
    assert "This cuDNN has only PTX of CUDA 12.9" in problem["text"]
    assert "nvidia-cudnn-cu12" in problem["fix"][0], "PyPI's has machine code for that GPU"


def test_stub_driver(working):
    stubs = native.driver(working.home / "cuda/stubs").parent
    problem = working.error(create, FAKE_INIT=34, LD_LIBRARY_PATH=f"{stubs}:/my libs")
    assert problem["code"] == "driver-broken" and "stub" in problem["text"]
    assert problem["fix"] == ["export LD_LIBRARY_PATH='/my libs'"]


@pytest.mark.parametrize("size", [0, 3000])
def test_damaged_driver(working, size):
    path = working.home / "driver" / "libcuda.so.1"
    path.write_bytes(path.read_bytes()[:size])
    problem = working.error(create)
    assert problem["code"] == "driver-broken" and str(path) in problem["text"]


def test_faults(working):
    faults = [
        ({"FAKE_INIT": 777}, "driver-broken", "CUDA failure 777"),
        ({"FAKE_CONTEXT": 2}, "out-of-memory", "too little free memory"),
        ({"FAKE_CONTEXT": 46}, "no-device", "exclusive mode"),
        ({"FAKE_VERSION": 11080}, "driver-too-old", "supports CUDA 11.8"),
        ({"FAKE_ARCH": 61}, "gpu-unsupported", "sm_75, sm_80"),
        ({"FAKE_ARCH": 120}, "gpu-unsupported", "compute capability 12.0"),
    ]
    problems = errors_under(working, create, [fault for fault, _, _ in faults])
    for (fault, code, words), problem in zip(faults, problems):
        assert problem["code"] == code and words in problem["text"], fault


def test_container_with_a_compat_driver(working):
    compat = native.driver(working.root / "usr/local/cuda/compat").parent
    working.write("/usr/local/cuda/compat/libcuda.so.550.54.15")
    assert "/usr/local/cuda/compat on" in working.error(create, FAKE_VERSION=11080)["text"]
    assert working.run(create, LD_LIBRARY_PATH=compat) == CUDA
    refused = working.error(create, FAKE_INIT=804, LD_LIBRARY_PATH=compat)
    assert refused["fix"] == ["unset LD_LIBRARY_PATH"]


def test_wsl_driver_that_is_not_on_the_loader_path(world, no_driver):
    native.driver(world.root / "usr/lib/wsl/lib")
    assert world.add_ort().add_wheels().run(create) == CUDA


def test_bad_device_id_lists_the_gpus_and_makes_no_context(working):
    problem = working.error(lambda: ortboot.create_session("model.onnx", 2))
    assert problem["code"] == "bad-device-id" and "GPU 1 (Stand-in 1" in problem["text"]
    assert working.contexts() == []


def test_newer_gpu_is_served_by_ptx(world):
    world.add_ort(targets=(75, "+80")).add_wheels().add_driver()
    assert world.run(create, FAKE_ARCH=120) == CUDA


def test_cudnn_that_has_dropped_the_gpu(world):
    world.add_ort(targets=(60,)).add_wheels().add_driver()
    native.cudnn(world.site / "nvidia/cudnn/lib", targets=(75, 80))
    problem = world.error(create, FAKE_ARCH=61)
    assert problem["code"] == "gpu-unsupported" and "cudnn-cu12>=9,<9.11" in problem["fix"][0]


def test_prediction_can_be_waived(working):
    def program():
        with warnings.catch_warnings(record=True) as caught:
            provider = create()
        return provider, [str(warning.message) for warning in caught]

    settings = [
        {"FAKE_ARCH": 120, "ORTBOOT_IGNORE": "gpu-unsupported"},
        {"FAKE_VERSION": 11080, "ORTBOOT_IGNORE": "gpu-unsupported,driver-too-old"},
    ]
    for provider, [warning] in run_under(working, program, settings):
        assert provider == CUDA and "ORTBOOT_IGNORE waives" in warning


def test_observed_failure_cannot_be_waived(working):
    assert working.error(create, FAKE_GPUS=0, ORTBOOT_IGNORE="no-device")["code"] == "no-device"


def warm_up():
    ortboot.warm_up()


def someone_starts_cuda():
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0


def someone_starts_the_driver_that_ortboot_loaded():
    os.environ["FAKE_GPUS"] = "0"
    assert attempt(create)["code"] == "no-device"
    del os.environ["FAKE_GPUS"]
    someone_starts_cuda()


def only_load_libraries():
    ortboot.preload()
    ortboot.providers()
    ortboot.patch()


def only_ask_children():
    assert ortboot.is_available() and ortboot.diagnose().ok


@pytest.mark.parametrize(
    "in_the_parent, code",
    [
        (create, "forked"),
        (warm_up, "forked"),
        (someone_starts_cuda, "forked"),
        (someone_starts_the_driver_that_ortboot_loaded, "forked"),
        (only_load_libraries, None),
        (only_ask_children, None),
    ],
)
def test_fork(working, in_the_parent, code):
    def program():
        in_the_parent()
        return in_a_fork(lambda: attempt(create))

    problem = working.run(program, FAKE_DELAY_MS=50)
    assert (problem and problem["code"]) == code
