"""Fix commands, as a pure function of the situation. tests/wheels runs them for real."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortboot import _advice, _packages, _shell
from ortboot._errors import error
from ortboot._host import Host
from ortboot._packages import Package
from ortboot._runtime import Runtime

LINUX = Host(
    "linux", "x86_64", {}, prefixes=("/my env",), executable="/my env/python", root="/none"
)
PIP = "'/my env/python' -m pip"
TORCH = {
    "torch": Package("2.6.0", ("nvidia-cudnn-cu12==9.1.0.70; platform_system != 'None'",)),
    "nvidia-cudnn-cu12": Package("9.1.0.70"),
}


def fix(code, families=(), cuda=13, packages=(), installer=None, host=LINUX, python=11, **facts):
    version = {0: "", 11: "1.16.3", 12: "1.23.2", 13: "1.32.0"}[cuda]
    runtime = Runtime(version=version, cuda=cuda)
    packages = {**({"onnxruntime-gpu": Package(version)} if cuda else {}), **dict(packages)}
    installer = installer or (host.executable, "-m", "pip")
    situation = _advice.Situation(host, runtime, packages, installer, python, **facts)
    unusable = code in ("gpu-unsupported", "driver-too-old")
    return _advice.commands(error(code, "", families=families), situation, unusable)


@pytest.mark.parametrize(
    "installer, command",
    [
        (None, f"{PIP} install 'nvidia-cudnn-cu13==9.*'"),
        (("uv", "pip"), "uv pip install --python '/my env/python' 'nvidia-cudnn-cu13==9.*'"),
        (("pixi",), "pixi add 'cudnn==9.*' cuda-version=13"),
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
        ({"torch": 12}, ["onnxruntime-gpu>=1.19,<1.27"]),
        ({"python": 10}, ["onnxruntime-gpu>=1.19,<1.27"]),
        ({"arch": 61}, ["onnxruntime-gpu>=1.19,<1.27", "nvidia-cudnn-cu12>=9,<9.11"]),
        ({"arch": 100}, ["onnxruntime-gpu>=1.27,<1.29"]),
    ],
)
def test_build_suits_the_driver_the_gpu_and_torch(facts, wanted):
    [command] = fix("ort-missing", cuda=0, **facts)
    assert all(words in command for words in wanted)


def test_no_command_where_no_build_would_work():
    assert fix("driver-too-old", python=13, driver=11) == []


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


@pytest.mark.parametrize(
    "files, owner, expected",
    [
        ([], "pip", "pip"),
        ([], "uv", "uv"),
        (["conda-meta/history"], "conda", "conda"),
        (["conda-meta/history"], "pip", "pip"),
        (["conda-meta/pixi"], "conda", "pixi"),
    ],
)
def test_who_owns_the_environment(tmp_path, files, owner, expected):
    for name in files:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    host = LINUX._replace(prefixes=(str(tmp_path),), env={"PATH": ""})
    command = _packages.installer(host, {"onnxruntime-gpu": Package("1", (), owner)})
    assert (command[2:] or command)[0] == expected


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text("ab '\"$`\\!*?;&|<>()[]{}#~\n\té%"))
def test_a_real_shell_reads_back_any_word(word):
    line = _shell.command(LINUX, "printf", "%s", word)
    assert subprocess.check_output(["sh", "-c", line]).decode() == word


@pytest.mark.parametrize(
    "env, expected",
    [
        ({"PROMPT": "$P$G"}, '"C:\\Al\'s env\\python.exe" "numpy<2"'),
        ({}, "& 'C:\\Al''s env\\python.exe' 'numpy<2'"),
    ],
)
def test_windows_shells(env, expected):
    host = Host("windows", "x86_64", env)
    assert _shell.command(host, "C:\\Al's env\\python.exe", "numpy<2") == expected
