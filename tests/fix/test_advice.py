"""Which stack suits an installation and a target, and the commands that an exception offers."""

import pytest
from support.described import (
    CPU_WHEEL,
    FASTEMBED,
    advice,
    assess,
    commands,
    installation,
    job,
    predicted,
    target,
    torch,
)

from ortboot._advice.assessment import with_commands
from ortboot._advice.installation import EXTERNALLY_MANAGED, NO_PIP, Installer
from ortboot._advice.projects import Project
from ortboot._advice.wheels import conda_packages_for, wheels_for
from ortboot._data import gpu_builds
from ortboot._errors import Problem, Run
from ortboot._fix import command
from ortboot._libraries import builds
from ortboot._system.ort_install import OrtInstall
from ortboot._system.packages import Package

ARM = {"processor": "aarch64"}
ORTBOOT_FIX = "ortboot fix --yes"


@pytest.fixture(autouse=True)
def outside_any_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wheels_of(found):
    """Return the wheels of the best stack of an assessment or a job."""
    return wheels_for(found.stacks[0], found.installation, found.target)


def requirements(found):
    """Return what has to be installed for the best stack of an assessment or a job."""
    if found.installation.uses_conda:
        return tuple(conda_packages_for(found.stacks[0], found.installation).specifiers)
    return wheels_of(found).to_install(found.installation)


@pytest.mark.parametrize(
    "installer, command",
    [
        ("pip", "pip install 'nvidia-cudnn-cu13==9.*'"),
        ("uv pip", "uv pip install --python /env/python 'nvidia-cudnn-cu13==9.*'"),
        ("conda", "mamba install -y -p /env -c conda-forge 'cudnn==9.*' cuda-version=13"),
    ],
)
def test_each_installer(installer, command):
    on = target(driver=580)
    assert commands(advice("library-missing", ["cudnn"], on, cuda=13, installer=installer)) == [
        command
    ]


@pytest.mark.parametrize(
    "on, wanted",
    [
        (target(), ["onnxruntime-gpu>=1.27", "nvidia-cublas==13.*", "nvidia-cudnn-cu13==9.*"]),
        (target(75, driver=535), ["onnxruntime-gpu>=1.19,<1.27", "nvidia-cublas-cu12==12.*"]),
        (target(driver=470), ["onnxruntime-gpu>=1.15,<1.19", "numpy<2", "nvidia-cudnn-cu11==8.*"]),
        (target(python=10), ["onnxruntime-gpu>=1.19,<1.24"]),
        (target(python=14, driver=570), ["onnxruntime-gpu>=1.24,<1.27"]),
        (target(61), ["onnxruntime-gpu>=1.19,<1.27", "nvidia-cudnn-cu12>=9,<9.11"]),
        (target(70, 90), ["onnxruntime-gpu>=1.19,<1.27", "nvidia-cudnn-cu12>=9,<9.11"]),
        (target(100), ["onnxruntime-gpu>=1.27,<1.29"]),
        (target(90, driver=525), ["onnxruntime-gpu>=1.21,<1.27"]),  # 1.20's PTX is too new
        (target(90, driver=525, python=9), ["onnxruntime-gpu>=1.11,<1.19"]),
        (target(120, driver=570), ["onnxruntime-gpu>=1.23.2,<1.27"]),  # 1.23.0's is not portable
        (target(90, system="windows"), ["onnxruntime-gpu>=1.27,<1.29"]),
        (target(90, **ARM), ["onnxruntime-gpu>=1.29"]),
        (target(100, **ARM), ["onnxruntime-gpu>=1.32"]),  # GB200
        (target(121, **ARM), ["onnxruntime-gpu>=1.29"]),  # DGX Spark
        (target(110, driver=580, jetson=True, **ARM), ["onnxruntime-gpu>=1.32"]),
        (target(glibc=17), ["onnxruntime-gpu>=1.15,<1.17"]),
    ],
    ids=str,
)
def test_build_suits_the_target(on, wanted):
    assert set(wanted) <= set(requirements(job(installation(), "ort-missing", on=on)))


@pytest.mark.parametrize(
    "on, way_out",
    [
        (target(driver=470, python=13), "A newer driver would do."),
        (target(90, driver=535, **ARM), "A newer driver would do."),
        (target(90, python=10, **ARM), "Python 3.11 would do."),
        (target(90, glibc=28, **ARM), "newer glibc"),
        (target(52, 120, driver=580, python=14), "Python 3.13 would do."),
        (target(35), 'fallback="cpu"'),
        (target(80, **ARM), 'fallback="cpu"'),
        (target(87, driver=540, jetson=True, **ARM), "JetPack"),
        (target(jetson=True, **ARM), "JetPack"),
    ],
    ids=str,
)
def test_no_command_where_no_build_would_work(on, way_out):
    problem = advice("ort-missing", on=on)
    assert problem.steps == () and way_out in problem.message
    assert job(installation(), "ort-missing", on=on).stacks == ()


def test_with_no_gpu_only_someone_who_has_the_gpu_build_gets_cuda():
    nothing = target(has_no_gpu=True)
    assert commands(advice("ort-missing", on=nothing)) == ["pip install onnxruntime"]
    left_alone = advice("ort-cpu-only", on=nothing, packages=FASTEMBED)
    assert left_alone.steps == () and "--gpu" in left_alone.message
    assert advice("library-missing", ["cudnn"], nothing, cuda=13).steps
    gutted = advice("ort-conflict", on=nothing, packages=CPU_WHEEL)
    assert commands(gutted) == ["pip install --force-reinstall --no-deps onnxruntime==1.32.0"]


def test_old_gpu_for_the_screen_does_not_hold_the_others_back():
    rows = gpu_builds.ORT_WHEELS[gpu_builds.LINUX]
    served = builds.within_reach(rows, target(89, 35, 70))
    assert [gpu.arch for gpu in served.gpus] == [89, 70]
    asked_for = target(89, 35, is_described=True)
    assert builds.within_reach(rows, asked_for) == asked_for


@pytest.mark.parametrize(
    "code, cuda, wanted",
    [
        ("driver-too-old", 13, "onnxruntime-gpu>=1.19,<1.27"),
        ("gpu-unsupported", 13, "onnxruntime-gpu>=1.27,<1.29"),
        ("gpu-unsupported", 11, "onnxruntime-gpu>=1.27"),
    ],
)
def test_build_that_was_seen_to_fail_is_not_advised_again(code, cuda, wanted):
    found = assess([Problem(code, "")], installation(cuda), target(86), faulty=())
    assert requirements(found)[0] == wanted


def test_no_command_where_only_a_newer_driver_helps():
    assert advice("driver-too-old", ["driver"], target(90, driver=580), cuda=13).steps == ()


def test_cudnn_9_20_is_replaced_rather_than_reinstalled():
    wheel = advice(
        "library-mismatch", ["cudnn"], cuda=13, packages={"nvidia-cudnn-cu13": Package("9.20.0.48")}
    )
    assert commands(wheel) == ["pip install 'nvidia-cudnn-cu13==9.*,!=9.20.*'"]
    condas = {"installer": "conda", "conda_packages": {"cudnn": "9.20.0.48"}}
    found = job(installation(13, **condas), "library-mismatch", ["cudnn"])
    assert "cudnn==9.*,!=9.20.*" in requirements(found)


def test_wheels_that_share_paths_are_both_removed():
    both = {"nvidia-cudnn-cu12": Package("9.1.0.70"), "nvidia-cudnn-cu13": Package("9.19.0")}
    found = job(installation(13, both), "library-mismatch", ["cudnn"])
    assert wheels_of(found).to_uninstall(found.installation) == list(both)
    assert requirements(found) == ("nvidia-cudnn-cu13==9.19.0",)
    # After a pasted uninstall, a failed download would leave neither.
    assert commands(advice("library-mismatch", ["cudnn"], cuda=13, packages=both)) == [ORTBOOT_FIX]


@pytest.mark.parametrize("rival", ["", "-windowsml", "-migraphx", "-trt-rtx", "-openvino"])
@pytest.mark.parametrize("code", ["ort-conflict", None])
def test_every_wheel_that_shares_the_folder_is_taken_out_and_the_release_is_kept(code, rival):
    found = job(installation(12, {f"onnxruntime{rival}": Package("1.30.0")}), code)
    to_uninstall = wheels_of(found).to_uninstall(found.installation)
    assert to_uninstall == [f"onnxruntime{rival}", "onnxruntime-gpu"]
    assert requirements(found) == ("onnxruntime-gpu==1.23.2",)


def test_gutted_release_is_kept_only_if_it_will_pass_and_gets_its_libraries():
    gutted = installation(13)._replace(ort=OrtInstall())
    problems = [Problem("ort-conflict", "")]
    kept = assess(problems, gutted, target(75, driver=580), faulty=["cudnn"])
    assert requirements(kept) == ("onnxruntime-gpu==1.32.0", "nvidia-cudnn-cu13==9.*")
    replaced = assess(problems, gutted, target(75, driver=535), faulty=())
    assert "onnxruntime-gpu>=1.19,<1.27" in requirements(replaced)


def test_installed_release_leads_the_stacks_unless_an_upgrade_is_asked_for():
    def stacks(**options):
        found = job(installation(12), None, on=target(75, driver=580), **options)
        return [(stack.cuda, bool(stack.releases)) for stack in found.stacks]

    assert stacks() == [(12, False), (13, True), (12, True), (11, True)]
    assert stacks(upgrade=True) == [(13, True), (12, True), (11, True)]


def test_new_build_repairs_the_wheels_that_it_would_find_damaged():
    wheels = {"nvidia-cublas": Package("13.1.0"), "nvidia-curand": Package("10.4.0")}
    repair, install = commands(advice("ort-missing", packages=wheels, faulty=["cublas"]))
    assert repair == "pip install --force-reinstall --no-deps nvidia-cublas==13.1.0"
    assert "cublas" not in install and "curand" not in install


def test_release_for_another_cuda_under_a_suitable_number_is_replaced():
    from_elsewhere = {"onnxruntime-gpu": Package("1.26.0")}
    planned = advice("driver-too-old", on=target(driver=535), cuda=13, packages=from_elsewhere)
    assert "--force-reinstall --no-deps onnxruntime-gpu==1.26.0" in commands(planned)[0]


TENSORRT = {f"tensorrt-cu13{part}": Package("10.13.3") for part in ("", "-bindings", "-libs")}


def test_tensorrts_bindings_are_left_alone_by_a_repair():
    assert commands(advice("library-broken", ["tensorrt"], cuda=13, packages=TENSORRT)) == [
        "pip install --force-reinstall --no-deps tensorrt-cu13-libs==10.13.3"
    ]


def test_tensorrt_and_its_bindings_follow_to_another_cuda():
    found = job(installation(13, TENSORRT), "driver-too-old", on=target(driver=535))
    assert {name.replace("13", "12") + "==10.*" for name in TENSORRT} <= set(requirements(found))
    assert set(wheels_of(found).remove) == set(TENSORRT)


def test_build_joins_torch_rather_than_bring_a_second_cuda():
    beside = {"packages": torch(12, "9.1.0.70"), "torch": 12}
    planned = advice("library-mismatch", ["cublas"], cuda=13, faulty=(), **beside)
    assert commands(planned) == ["pip install 'onnxruntime-gpu>=1.19,<1.27'"]


@pytest.mark.parametrize(
    "torchs, on, aside",
    [
        ((13, "9.19.0"), target(75, driver=535), "nvidia-cudnn-cu12==9.*"),
        ((13, "9.19.0"), target(70, driver=580), "nvidia-cudnn-cu12>=9,<9.11"),
        ((12, "9.19.0"), target(70, driver=580), "nvidia-cudnn-cu12>=9,<9.11"),
    ],
)
def test_what_would_overwrite_torchs_goes_aside(torchs, on, aside):
    installed = installation(packages=torch(*torchs), torch=torchs[0])
    wheels = wheels_of(job(installed, "ort-missing", on=on, faulty=["cudnn"]))
    assert "cudnn" not in str([*wheels.needed, *wheels.remove])
    [step] = wheels.install_aside(installed)
    assert step.words[-3:] == ("--target", "/env/ortboot-libs", aside)
    pasted = advice("ort-missing", (), on, ["cudnn"], packages=installed.packages, torch=torchs[0])
    assert pasted.steps[1:] == (step,) and "cudnn" not in commands(pasted)[0]


@pytest.mark.parametrize(
    "code, culprits, cuda, installed, expected",
    [
        ("ort-cpu-only", [], 0, {}, ["'onnxruntime=*=*cuda*' cuda-version=12"]),
        (
            "ort-missing",
            [],
            0,
            {"cuda-version": "13.0"},
            ["'onnxruntime=*=*cuda*' cuda-version=13"],
        ),
        ("library-missing", ["cublas", "tensorrt"], 12, {}, ["libcublas cuda-version=12"]),
        ("library-missing", ["cublas", "curand"], 11, {}, ["cudatoolkit cuda-version=11"]),
        ("ort-incompatible", ["numpy"], 11, {}, ["'numpy<2' cuda-version=11"]),
        (
            "library-broken",
            ["cudnn"],
            12,
            {"cudnn": "9.1", "libcudnn": "9.1"},
            ["--force-reinstall cudnn=9.1=h0 libcudnn=9.1=h0"],
        ),
    ],
)
def test_conda_forges_own_versions(code, culprits, cuda, installed, expected):
    on, condas = target(driver=580), {"installer": "conda", "conda_packages": installed}
    planned = advice(code, culprits, on, cuda=cuda, faulty=(), **condas)
    assert [line.partition("conda-forge ")[2] for line in commands(planned)] == expected


def test_conda_repairs_the_installed_build_before_it_could_be_replaced():
    condas = {"installer": "conda", "conda_packages": {"onnxruntime": "1.22.0"}}
    repair, install = commands(advice("ort-conflict", on=target(driver=580), faulty=(), **condas))
    assert repair.endswith("--force-reinstall onnxruntime=1.22.0=h0") and "*cuda*" in install


def test_conda_is_told_of_a_driver_that_is_only_described_and_of_an_old_gpu():
    planned = advice("ort-missing", on=target(61, driver=535, is_described=True), installer="conda")
    assert commands(planned)[0] == "export CONDA_OVERRIDE_CUDA=12.2"
    assert "'onnxruntime>=1.21.1,<1.22.1[build=*cuda*]' 'cudnn>=9,<9.11'" in commands(planned)[1]


def test_conda_environment_turns_to_pip_only_if_conda_has_no_runtime_to_put_back():
    condas = {"on": target(driver=470), "installer": "conda", "packages": {"pip": Package("25")}}
    assert commands(advice("ort-missing", **condas))[0].startswith("pip install 'onnxruntime-gpu")
    refused = advice("ort-cpu-only", conda_packages={"onnxruntime": "1.22"}, **condas)
    assert refused.steps == () and "PyPI has one" in refused.message


def pasted(installed, hindrance="", on=None, code="ort-cpu-only", **options):
    """Return a problem with its commands. One that no install cures must get none."""
    installed = installed._replace(installer=Installer("pip", ("pip",), hindrance))
    problems = [Problem(code, ""), Problem("no-device", "")]
    first, other = with_commands(problems, assess(problems, installed, on, (), **options))
    assert other == problems[1]
    return first


def test_install_that_another_package_could_undo_is_pasted_as_ortboot_fix():
    on = target(75, driver=535, is_described=True)
    problem = pasted(installation(packages=FASTEMBED), on=on, tensorrt=True)
    flags = ("--tensorrt", "--gpu", "sm_75", "--driver", "535")
    assert problem.steps == (Run(("/env/python", "-m", "ortboot", "fix", "--yes", *flags)),)
    assert "required by fastembed" in problem.message


@pytest.mark.parametrize(
    "requirement, has_a_say",
    [
        ("protobuf<4", True),
        ("protobuf>=4", False),
        ("onnxruntime-gpu<1.20", True),
        ("nvidia-cudnn-cu13>=9.1", False),
        ("protobuf<4; extra == 'old'", False),
        ("six<2", False),
    ],
)
def test_pips_command_is_pasted_only_if_it_can_break_no_other_package(requirement, has_a_say):
    [command] = commands(advice("ort-missing", packages={"other": Package("1", (requirement,))}))
    assert command.startswith(ORTBOOT_FIX if has_a_say else "pip install 'onnxruntime-gpu")


def test_environment_of_a_project_is_left_to_ortboot_fix(tmp_path):
    project = Project("uv", "/app/pyproject.toml")
    assert commands(advice("ort-missing", installer="uv", project=project)) == [ORTBOOT_FIX]
    (tmp_path / "requirements.txt").touch()
    assert commands(advice("ort-missing")) == [ORTBOOT_FIX]


def test_hindrances_are_explained_and_nothing_is_forced():
    managed = pasted(installation(), EXTERNALLY_MANAGED)
    assert managed.steps == () and "virtual environment" in managed.message
    assert pasted(installation(), NO_PIP).steps[0].words[-1] == "ensurepip"


def test_jetsons_libraries_come_from_jetpack():
    on = target(jetson=True, **ARM)
    problem = advice("library-missing", ["cudnn"], on, cuda=12)
    assert commands(problem) == ["sudo apt install nvidia-jetpack"]
    found = assess(predicted("library-missing", ["cudnn"]), installation(12), on)
    assert found.stacks == () and "never runs sudo" in found.obstacle


def test_installation_that_works_needs_no_plan():
    working = job(installation(13), None)
    assert command.is_settled(working) and command.make_plan(working).steps == ()


def test_release_is_not_kept_if_pypis_build_of_it_is_for_another_cuda():
    """As for conda-forge's 1.30 for CUDA 12, with pip's CPU wheel on top."""
    both = {**CPU_WHEEL, "onnxruntime-gpu": Package("1.30.0")}
    found = job(installation(12, both), "ort-conflict", on=target(75, driver=535))
    assert requirements(found)[0] == "onnxruntime-gpu>=1.19,<1.27"
    on_a_jetson = advice("ort-conflict", on=target(jetson=True, **ARM), cuda=12, packages=CPU_WHEEL)
    assert on_a_jetson.steps == () and "NVIDIA has its own" in on_a_jetson.message


@pytest.mark.parametrize(
    "requirement, cudnn",
    [
        ("nvidia-cudnn-cu11==8.9.7", "nvidia-cudnn-cu11"),
        ("nvidia-cudnn-cu12==8.9.7; extra == 'and-cuda'", "nvidia-cudnn-cu12"),
    ],
)
def test_any_package_keeps_the_cudnn_that_it_pins(requirement, cudnn):
    packages = {"framework": Package("2", (requirement,)), cudnn: Package("8.9.7")}
    wheels = wheels_of(job(installation(packages=packages), "ort-missing", on=target(driver=535)))
    assert "cudnn" not in str([*wheels.needed, *wheels.remove])
    assert wheels.aside == [("nvidia-cudnn-cu12", "==9.*")]


def test_loose_pin_and_the_gpus_bound_both_hold():
    packages = {"framework": Package("2", ("nvidia-cudnn-cu12>=9.3",))}
    wheels = wheels_of(job(installation(packages=packages), "ort-missing", on=target(70)))
    assert wheels.needed["nvidia-cudnn-cu12"] == ">=9.3,<9.11"
