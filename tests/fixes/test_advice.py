"""Fixes, as a pure function of an installation and a target. tests/wheels runs them for real."""

import pytest

from ortboot._fixes import advice, shell
from ortboot._machine.ort_install import OrtInstall
from ortboot._machine.packages import Installation, Installer, Package
from ortboot._problem import Problem, Run
from ortboot._target import DriverInfo, Gpu, Target

PIP = "'/my env/python' -m pip"
INSTALLERS = {
    "pip": ("/my env/python", "-m", "pip"),
    "uv": ("uv", "pip"),
    "conda": ("mamba",),
    "pixi": ("pixi",),
}
TORCH = {
    "torch": Package("2.6.0", ("nvidia-cudnn-cu12==9.1.0.70; platform_system != 'None'",)),
    "nvidia-cudnn-cu12": Package("9.1.0.70"),
}


def installation(cuda=13, packages=(), installer="pip", torch=0):
    version = {0: "", 11: "1.16.3", 12: "1.23.2", 13: "1.32.0"}[cuda]
    packages = {**({"onnxruntime-gpu": Package(version)} if cuda else {}), **dict(packages)}
    ort, tool = OrtInstall(version=version, cuda=cuda), Installer(installer, INSTALLERS[installer])
    return Installation(ort, packages, tool, "/my env", "/my env/python", torch)


def target(python=11, driver=None, arch=None, system="linux", processor="x86_64"):
    driver, gpu = driver and DriverInfo((driver, 0)), arch and Gpu(0, "Described", arch)
    return Target(system, processor, (3, python), driver=driver, gpu=gpu)


def fix(code, culprits=(), on=None, **installed):
    problem = Problem(code, "", culprits=tuple(culprits))
    [fixed] = advice.with_fixes([problem], installation(**installed), on or target())
    return [shell.command(step, "posix") for step in fixed.steps]


@pytest.mark.parametrize(
    "installer, command",
    [
        ("pip", f"{PIP} install 'nvidia-cudnn-cu13==9.*'"),
        ("uv", "uv pip install --python '/my env/python' 'nvidia-cudnn-cu13==9.*'"),
        ("pixi", "pixi add 'cudnn==9.*' cuda-version=13"),
        (
            "conda",
            "mamba install -y --force-reinstall -p '/my env' -c conda-forge "
            "'cudnn==9.*' cuda-version=13",
        ),
    ],
)
def test_each_installer(installer, command):
    assert fix("library-missing", ["cudnn"], installer=installer) == [command]


@pytest.mark.parametrize(
    "facts, wanted",
    [
        ({}, ["'onnxruntime-gpu>=1.27'", "nvidia-cublas==13.*"]),
        ({"driver": 12}, ["onnxruntime-gpu>=1.19,<1.27", "nvidia-cublas-cu12"]),
        ({"driver": 11}, ["onnxruntime-gpu>=1.11,<1.19", "numpy<2", "nvidia-cudnn-cu11==8.*"]),
        ({"arch": 100, "processor": "aarch64"}, ["'onnxruntime-gpu>=1.27'"]),
        ({"python": 10}, ["onnxruntime-gpu>=1.19,<1.27"]),
        ({"arch": 61}, ["onnxruntime-gpu>=1.19,<1.27", "nvidia-cudnn-cu12>=9,<9.11"]),
        ({"arch": 100}, ["onnxruntime-gpu>=1.27,<1.29"]),
    ],
)
def test_build_suits_the_target(facts, wanted):
    [command] = fix("ort-missing", cuda=0, on=target(**facts))
    assert all(words in command for words in wanted)


@pytest.mark.parametrize(
    "python, wanted",
    [(12, "onnxruntime-gpu>=1.19,<1.27"), (9, "onnxruntime-gpu>=1.11,<1.19")],  # 3.9 ends at 1.20
)
def test_ptx_that_is_too_new_is_cured_by_a_build_that_the_driver_can_run(python, wanted):
    problem = Problem("driver-too-old", "", predicted=True)
    h100_on_525 = target(python, driver=12, arch=90)
    [fixed] = advice.with_fixes([problem], installation(12), h100_on_525)
    assert wanted in fixed.steps[-1].words


def test_no_command_where_only_a_newer_driver_helps():
    assert fix("driver-too-old", ["driver"], on=target(driver=13, arch=90)) == []


def test_cudnn_9_20_is_replaced_rather_than_reinstalled():
    packages = {"nvidia-cudnn-cu13": Package("9.20.0.48")}
    assert fix("library-mismatch", ["cudnn"], packages=packages) == [
        f"{PIP} install 'nvidia-cudnn-cu13==9.*,!=9.20.*'"
    ]


def test_build_suits_torch():
    [command] = fix("ort-missing", cuda=0, torch=12)
    assert "onnxruntime-gpu>=1.19,<1.27" in command


@pytest.mark.parametrize(
    "code, facts",
    [
        ("driver-too-old", {"python": 13, "driver": 11}),
        ("driver-too-old", {"processor": "aarch64", "driver": 12}),
        ("gpu-unsupported", {"arch": 35}),
        ("ort-cpu-only", {"system": "darwin"}),
    ],
)
def test_no_command_where_no_build_would_work(code, facts):
    assert fix(code, on=target(**facts)) == []


def test_fix_is_steps_that_a_program_can_run_and_the_problem_is_left_as_it_was():
    problem = Problem("library-missing", "No cuDNN.", culprits=("cudnn",))
    [fixed] = advice.with_fixes([problem], installation(), target())
    assert fixed.steps == (Run((*INSTALLERS["pip"], "install", "nvidia-cudnn-cu13==9.*")),)
    assert problem.steps == ()


def test_problems_that_come_together_get_one_fix():
    problems = [Problem("library-missing", "", culprits=("cudnn",)), Problem("gpu-unsupported", "")]
    library, gpu = advice.with_fixes(problems, installation(), target(arch=61))
    assert library.steps == gpu.steps and "onnxruntime-gpu>=1.19,<1.27" in gpu.steps[-1].words


def test_wheels_that_share_paths_are_both_removed_first():
    both = {"nvidia-cudnn-cu12": Package("9.1.0.70"), "nvidia-cudnn-cu13": Package("9.19.0")}
    assert fix("library-mismatch", ["cudnn"], packages=both) == [
        f"{PIP} uninstall -y nvidia-cudnn-cu12 nvidia-cudnn-cu13",
        f"{PIP} install 'nvidia-cudnn-cu13==9.*'",
    ]


@pytest.mark.parametrize(
    "code, culprits, cuda, specs",
    [
        ("library-missing", ["cublas", "tensorrt"], 12, "libcublas cuda-version=12"),
        ("library-missing", ["cublas", "curand"], 11, "cudatoolkit cuda-version=11"),
        ("ort-incompatible", ["numpy"], 11, "'numpy<2' cuda-version=11"),
    ],
)
def test_conda_packages(code, culprits, cuda, specs):
    assert fix(code, culprits, cuda=cuda, installer="pixi") == [f"pixi add {specs}"]


def test_torch_pins_are_never_overwritten():
    uninstall, install = fix("library-mismatch", ["cublas"], packages=TORCH, torch=12)
    assert uninstall.endswith("uninstall -y onnxruntime-gpu")
    assert "onnxruntime-gpu>=1.19,<1.27" in install and "cudnn" not in install
    [aside] = fix("library-missing", ["cudnn"], cuda=11, packages=TORCH)
    assert aside.endswith("--target '/my env/ortboot-libs' 'nvidia-cudnn-cu11==8.*'")


def test_wheel_that_is_recorded_but_damaged_is_reinstalled():
    assert fix("library-broken", ["cublas"], packages={"nvidia-cublas": Package("13.1.0")}) == [
        f"{PIP} install --force-reinstall --no-deps nvidia-cublas==13.1.0"
    ]
