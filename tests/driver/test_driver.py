"""The driver, the device and the GPU's architecture, on a stand-in driver."""

import pytest
from support import native

SESSION = "ortboot.create_session('model.onnx')"
WORKS = f"tell({SESSION}.get_providers()[0] == 'CUDAExecutionProvider')"
SOMEONE_STARTS_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
WE_OPEN_THE_DRIVER = "from ortboot._process import state; state.current().open_driver()"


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
    problem = world.error(SESSION)
    assert problem["code"] == "driver-missing" and words in problem["text"]


@pytest.mark.parametrize(
    "vendor, files, env, words",
    [
        ("0x8086", [], {}, "no NVIDIA GPU attached"),
        ("0x10de", [], {}, "kernel module is not loaded"),
        ("0x10de", ["/.dockerenv"], {}, "container was given no GPU"),
        ("0x10de", [], {"NVIDIA_VISIBLE_DEVICES": "void"}, "NVIDIA_VISIBLE_DEVICES='void'"),
        ("0x10de", ["/dev/nvidia0"], {"CUDA_VISIBLE_DEVICES": ""}, "='' hides every GPU"),
        ("0x10de", ["/dev/nvidia0"], {"CUDA_VISIBLE_DEVICES": "-1"}, "='-1' hides every GPU"),
    ],
)
def test_report_2_cuda_failure_100_gets_its_cause(working, vendor, files, env, words):
    add_pci_device(working, vendor)
    for path in files:
        working.write(path)
    problem = working.error(SESSION, FAKE_GPUS=0, **env)
    assert problem["code"] == "no-device" and words in problem["text"]
    assert "CUDA failure 100" in problem["text"] and "GPUs on the PCI bus" in problem["text"]
    assert ("unset CUDA_VISIBLE_DEVICES" in problem["fix"]) == ("hides" in words)


def test_variable_in_a_container_that_has_its_gpu_through_wsl(working):
    working.write("/.dockerenv"), working.write("/dev/dxg")
    assert "hides every GPU" in working.error(SESSION, CUDA_VISIBLE_DEVICES="")["text"]


def test_device_files_that_this_user_may_not_open(working):
    working.write("/dev/nvidia0").chmod(0)
    problem = working.without_roots_rights().error(SESSION, FAKE_GPUS=0, CUDA_VISIBLE_DEVICES="3")
    assert "may not open" in problem["text"] and "Join the group" in problem["text"]


@pytest.mark.parametrize("status", [46, 999])
def test_prohibited_compute_mode(working, status):
    call = "ortboot.create_session('model.onnx', 1)"
    problem = working.error(call, FAKE_CONTEXT=status, FAKE_COMPUTE_MODE=2)
    assert problem["code"] == "no-device" and "'prohibited'" in problem["text"]
    assert problem["fix"] == ["sudo nvidia-smi --id 0000:01:00.0 --compute-mode DEFAULT"]


def test_folder_that_only_sounds_like_compat_is_not_blamed(working):
    folder = native.driver(working.home / "compatibility").parent
    problem = working.error(SESSION, FAKE_INIT=803, LD_LIBRARY_PATH=folder)
    assert "a reboot" in problem["text"] and problem["fix"] == []


def test_ptx_that_is_newer_than_the_driver(world):
    """As ONNX Runtime 1.20 is for an H100 on driver 525."""
    world.add_ort(targets=(80, "+80 8.2")).add_wheels().add_driver()
    problem = world.error(SESSION, FAKE_ARCH=90, FAKE_VERSION=12000)
    assert problem["code"] == "driver-too-old" and "only PTX of CUDA 12.2" in problem["text"]
    assert world.run(WORKS, FAKE_ARCH=90, FAKE_VERSION=12020)
    assert world.run(WORKS, FAKE_ARCH=86, FAKE_VERSION=12000), "it has machine code for that"


def test_cudnns_ptx_that_is_newer_than_the_driver(world):
    world.add_ort(targets=(120,)).add_wheels().add_driver()
    native.cudnn(world.site / "nvidia/cudnn/lib", targets=(90, "+90 8.8"))
    problem = world.error(SESSION, FAKE_ARCH=120, FAKE_VERSION=12080)
    assert "This cuDNN has only PTX of CUDA 12.9" in problem["text"]
    assert "nvidia-cudnn-cu12" in problem["fix"][0], "PyPI's has machine code for that GPU"


def test_stub_driver(working):
    stubs = native.driver(working.home / "cuda/stubs").parent
    problem = working.error(SESSION, FAKE_INIT=34, LD_LIBRARY_PATH=f"{stubs}:/my libs")
    assert problem["code"] == "driver-broken" and "stub" in problem["text"]
    assert problem["fix"] == ["export LD_LIBRARY_PATH='/my libs'"]


@pytest.mark.parametrize("size", [0, 3000])
def test_damaged_driver(working, size):
    path = working.home / "driver" / "libcuda.so.1"
    path.write_bytes(path.read_bytes()[:size])
    problem = working.error(SESSION)
    assert problem["code"] == "driver-broken" and str(path) in problem["text"]


@pytest.mark.parametrize(
    "env, code, words",
    [
        ({"FAKE_INIT": 803}, "driver-broken", "a reboot"),
        ({"FAKE_INIT": 777}, "driver-broken", "CUDA failure 777"),
        ({"FAKE_CONTEXT": 2}, "out-of-memory", "too little free memory"),
        ({"FAKE_CONTEXT": 46}, "no-device", "exclusive mode"),
        ({"FAKE_VERSION": 11080}, "driver-too-old", "supports CUDA 11.8"),
        ({"FAKE_ARCH": 61}, "gpu-unsupported", "sm_75, sm_80"),
        ({"FAKE_ARCH": 120}, "gpu-unsupported", "compute capability 12.0"),
    ],
)
def test_faults(working, env, code, words):
    problem = working.error(SESSION, **env)
    assert problem["code"] == code and words in problem["text"]


def test_container_with_a_compat_driver(working):
    compat = native.driver(working.root / "usr/local/cuda/compat").parent
    working.write("/usr/local/cuda/compat/libcuda.so.550.54.15")
    assert "/usr/local/cuda/compat on" in working.error(SESSION, FAKE_VERSION=11080)["text"]
    assert working.run(WORKS, LD_LIBRARY_PATH=compat)
    refused = working.error(SESSION, FAKE_INIT=804, LD_LIBRARY_PATH=compat)
    assert refused["fix"] == ["unset LD_LIBRARY_PATH"]


def test_wsl_driver_that_is_not_on_the_loader_path(world, no_driver):
    native.driver(world.root / "usr/lib/wsl/lib")
    assert world.add_ort().add_wheels().run(WORKS)


def test_bad_device_id_lists_the_gpus_and_makes_no_context(working):
    problem = working.error("ortboot.create_session('model.onnx', 2)")
    assert problem["code"] == "bad-device-id" and "GPU 1 (Stand-in 1" in problem["text"]
    assert working.contexts() == []


def test_driver_of_an_older_minor_is_fine(working):
    assert working.run(WORKS, FAKE_VERSION=12000)


def test_newer_gpu_is_served_by_ptx(world):
    assert world.add_ort(targets=(75, "+80")).add_wheels().add_driver().run(WORKS, FAKE_ARCH=120)


def test_cudnn_that_has_dropped_the_gpu(world):
    world.add_ort(targets=(60,)).add_wheels().add_driver()
    native.cudnn(world.site / "nvidia/cudnn/lib", targets=(75, 80))
    problem = world.error(SESSION, FAKE_ARCH=61)
    assert problem["code"] == "gpu-unsupported" and "cudnn-cu12>=9,<9.11" in problem["fix"][0]


@pytest.mark.parametrize(
    "env",
    [
        {"FAKE_ARCH": 120, "ORTBOOT_IGNORE": "gpu-unsupported"},
        {"FAKE_VERSION": 11080, "ORTBOOT_IGNORE": "gpu-unsupported,driver-too-old"},
    ],
)
def test_prediction_can_be_waived(working, env):
    done = working.command(working.python, working.script(WORKS), **env)
    assert "TOLD true" in done.stdout and done.stderr.count("ORTBOOT_IGNORE waives") == 1


def test_observed_failure_cannot_be_waived(working):
    assert working.error(SESSION, FAKE_GPUS=0, ORTBOOT_IGNORE="no-device")["code"] == "no-device"


@pytest.mark.parametrize(
    "parent, code",
    [
        (SESSION, "forked"),
        ("ortboot.warm_up()", "forked"),
        (SOMEONE_STARTS_CUDA, "forked"),
        (f"{WE_OPEN_THE_DRIVER}; {SOMEONE_STARTS_CUDA}", "forked"),
        ("ortboot.preload(); ortboot.providers(); ortboot.patch()", None),
        ("assert ortboot.is_available() and ortboot.diagnose().ok", None),
    ],
)
def test_fork(working, parent, code):
    problem = working.run(
        f"""
        {parent}
        if not os.fork():
            tell(attempt(lambda: {SESSION}))
            os._exit(0)
        assert os.wait()[1] == 0
        """,
        FAKE_DELAY_MS=50,
    )
    assert (problem and problem["code"]) == code
