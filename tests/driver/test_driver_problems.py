"""From the driver's number to a cause, for machines that are only described."""

import pytest

from ortboot._data import statuses
from ortboot._errors import SetVariable
from ortboot._gpu import causes as driver_problems
from ortboot._ort import failures
from ortboot._system.host import Host

DEVICE = "sys/bus/pci/devices/0000:01:00.0"
NVIDIA_ON_THE_BUS = {f"{DEVICE}/vendor": "0x10de", f"{DEVICE}/class": "0x030200"}
TWO_WORKING_GPUS = {
    **dict.fromkeys(["dev/nvidia0", "dev/nvidia1"], ""),
    "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX  580.95.05  Tue",
    "proc/driver/nvidia/gpus/0000:01:00.0/information": "GPU UUID: GPU-5a1b-77",
}
UNSET = SetVariable("CUDA_VISIBLE_DEVICES", "")


def problem_of(root, status, files=(), **env):
    for name, text in dict(files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    host = Host("linux", "x86_64", env, root=str(root))
    return driver_problems.init_failed(host, "/lib/libcuda.so.1", status, "")


@pytest.mark.parametrize(
    "files, env, words",
    [
        ({**NVIDIA_ON_THE_BUS, f"{DEVICE}/vendor": "0x8086"}, {}, "no NVIDIA GPU attached"),
        ({**NVIDIA_ON_THE_BUS, ".dockerenv": ""}, {}, "container was given no GPU"),
        (NVIDIA_ON_THE_BUS, {"NVIDIA_VISIBLE_DEVICES": "void"}, "NVIDIA_VISIBLE_DEVICES='void'"),
        (TWO_WORKING_GPUS, {"CUDA_VISIBLE_DEVICES": "-1"}, "='-1' hides every GPU"),
        # A container that has its GPU through WSL.
        ({".dockerenv": "", "dev/dxg": ""}, {"CUDA_VISIBLE_DEVICES": ""}, "='' hides every GPU"),
    ],
)
def test_cuda_failure_100_gets_its_cause(tmp_path, files, env, words):
    problem = problem_of(tmp_path, statuses.NO_DEVICE, files, **env)
    assert problem.code == "no-device" and words in problem.message
    assert "CUDA failure 100" in problem.message and "GPUs on the PCI bus" in problem.message
    assert (UNSET in problem.steps) == ("hides" in words)


@pytest.mark.parametrize("visible", ["1", "0,1", "GPU-5a1b", ""])
@pytest.mark.parametrize(
    "files, words",
    [
        ({**NVIDIA_ON_THE_BUS, f"{DEVICE}/vendor": "0x8086"}, "no NVIDIA GPU attached"),
        (NVIDIA_ON_THE_BUS, "kernel module is not loaded"),
        ({**NVIDIA_ON_THE_BUS, ".dockerenv": ""}, "container was given no GPU"),
    ],
)
def test_variable_does_not_mask_a_fault_of_the_machine(tmp_path, files, words, visible):
    problem = problem_of(tmp_path, statuses.NO_DEVICE, files, CUDA_VISIBLE_DEVICES=visible)
    assert words in problem.summary and UNSET not in problem.steps


@pytest.mark.parametrize(
    "visible, is_blamed",
    [
        *((value, False) for value in ("0", "1", " 0", "0,7", "1,0", "GPU-5a1b")),
        *((value, True) for value in ("2", "7,0", "0,0", '"0"', "all", "GPU-ffff")),
    ],
)
def test_variable_is_blamed_only_if_it_names_no_gpu(tmp_path, visible, is_blamed):
    files = TWO_WORKING_GPUS
    problem = problem_of(tmp_path, statuses.NO_DEVICE, files, CUDA_VISIBLE_DEVICES=visible)
    assert problem.steps == ((UNSET,) if is_blamed else ())


@pytest.mark.parametrize(
    "files, visible",
    [
        (TWO_WORKING_GPUS, "MIG-9c2d"),
        (TWO_WORKING_GPUS, "MIG-GPU-5a1b-77/1/0"),
        ({"dev/dxg": ""}, "GPU-5a1b"),  # Under WSL, no file lists the GPUs.
    ],
)
def test_name_that_the_files_cannot_check_is_shown_but_not_blamed(tmp_path, files, visible):
    problem = problem_of(tmp_path, statuses.NO_DEVICE, files, CUDA_VISIBLE_DEVICES=visible)
    assert "hides" not in problem.summary and not problem.steps and visible in problem.message


def test_mig_instance_does_not_mask_a_missing_kernel_module(tmp_path):
    files = {**NVIDIA_ON_THE_BUS, "dev/nvidia0": ""}
    problem = problem_of(tmp_path, statuses.NO_DEVICE, files, CUDA_VISIBLE_DEVICES="MIG-9c2d")
    assert "kernel module is not loaded" in problem.summary


@pytest.mark.parametrize(
    "status, code, words, is_transient",
    [
        (102, "driver-broken", "no licence", False),
        (226, "context-lost", "contained", False),
        (721, "context-lost", "earlier fault", False),
        (806, "driver-broken", "call to the server", True),
        (807, "driver-broken", "not ready", True),
        (808, "driver-broken", "another client", True),
        (809, "driver-broken", "connections", True),
        (810, "context-lost", "cut this process off", False),
        (911, "context-lost", "Another device", False),
    ],
)
def test_status_has_its_own_cause(tmp_path, status, code, words, is_transient):
    in_a_message = failures.recognise(f"CUDA failure {status}: ...")
    for problem in (problem_of(tmp_path, status), in_a_message):
        assert (problem.code, problem.transient) == (code, is_transient)
        assert words in problem.summary


@pytest.mark.parametrize("status", [*statuses.STARTUP_PROBLEMS, 777])
def test_every_status_says_what_to_do(tmp_path, status):
    problem = problem_of(tmp_path, status)
    remedy, *facts = problem.evidence
    assert remedy.endswith(".") and f"CUDA failure {status}" in facts
