"""Reading what is installed, on made-up hosts."""

import pytest

from ortboot._machine import packages
from ortboot._machine.host import Host
from ortboot._machine.packages import Installation, Package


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
    host = Host("linux", "x86_64", {"PATH": ""}, prefixes=(str(tmp_path),))
    installer = packages.find_installer(host, {"onnxruntime-gpu": Package("1", (), owner)})
    assert installer.kind == expected


def test_torch_pins_wheels_directly_and_through_the_toolkit():
    toolkit = ("nvidia-cublas==13.1; extra == 'cublas'", "nvidia-npp==13.0; extra == 'npp'")
    installed = {
        "torch": Package("2.11", ("nvidia_cudnn_cu13==9.19", "cuda-toolkit[cublas]", "not valid!")),
        "cuda-toolkit": Package("13.0", toolkit),
    }
    pins = Installation(None, installed, None, "", "").torch_pins()
    assert pins == {"nvidia-cudnn-cu13": "==9.19", "nvidia-cublas": "==13.1"}
