"""GPUs and drivers as people, the kernel and file names give them."""

import pytest

from ortboot._data import gpus
from ortboot._gpu.machine import driver_from_files, this_machine
from ortboot._gpu.names import parse_arch, parse_driver
from ortboot._system.host import Host


@pytest.mark.parametrize(
    "arch, spellings",
    [
        (75, ["T4", " t4\n", "Tesla T4", "nvidia-tesla-t4", "7.5", "7,5", "75", "sm_75", "SM75"]),
        (75, ["Quadro RTX 4000", "GeForce GTX 1660 SUPER", "2080ti", "compute_75"]),
        (80, ["a100", "NVIDIA A100-SXM4-80GB", "A100 80GB PCIe"]),
        (86, ["A10", "a10g", "A4000", "NVIDIA RTX A4000", "RTX3090", "RTX 3080 Ti Laptop GPU"]),
        (89, ["RTX 4090", "rtx4090", "4090", "L4", "L40S", "NVIDIA RTX 4000 Ada Generation"]),
        (70, ["Tesla V100-SXM2-16GB", "TITAN V"]),
        (90, ["NVIDIA H100 80GB HBM3", "sm_90a", "GH200 480GB"]),
        (120, ["12.0", "sm_120", "NVIDIA RTX PRO 6000 Blackwell Server Edition"]),
        (120, ["RTX 6000 Blackwell"]),
        (None, ["T4,A100", "T4 RTX 4090", "7.5,8.6"]),
        (130, ["13.0", "sm_130"]),
        (
            None,
            ["", "T", "T5", "A1", "535", "0.0", "RTX", "Radeon 7900", "\u0667.\u0665", "T4" * 99],
        ),
    ],
)
def test_gpu(arch, spellings):
    assert [parse_arch(text) for text in spellings] == [arch] * len(spellings)


def test_every_name_in_the_table_is_read_as_itself():
    for arch, names in gpus.NAMES.items():
        assert {parse_arch(name) for name in names.split(", ")} == {arch}


@pytest.mark.parametrize(
    "text, cuda",
    [
        ("535", (12, 2)),
        (" 535.104.05 ", (12, 2)),
        ("R570", (12, 8)),
        ("537.13", (12, 2)),
        ("580.95.05", (13, 0)),
        ("390.1", (9, 1)),
        ("610.43.03", (13, 3)),
        ("617.42", (13, 4)),
        ("620", (13, 5)),
        ("535.xx", (12, 2)),
        ("nvidia-driver-570-open", (12, 8)),
        ("550.54.15-0ubuntu1", (12, 4)),
        ("Driver Version: 535.104.05", (12, 2)),
        ("| NVIDIA-SMI 610.43.03    KMD Version: 610.43.03    CUDA UMD Version: 13.3 |", (13, 3)),
        *((text, None) for text in ("", "12.2", "5350", "100", "latest", "535,580", "535-580")),
        *((text, None) for text in ("CUDA Version: 12.2", "Driver Version: 5350", "RTX 580")),
    ],
)
def test_driver(text, cuda):
    driver = parse_driver(text)
    assert (driver and driver.cuda) == cuda


@pytest.mark.parametrize(
    "name, cuda", [("libcuda.so.470.82.01", (11, 4)), ("libcuda.so.1.1", None)]
)
def test_release_in_the_links_target(tmp_path, name, cuda):
    (tmp_path / "libcuda.so.1").symlink_to(name)
    host = Host("linux", "x86_64", {}, root=str(tmp_path))
    driver = driver_from_files(str(tmp_path / "libcuda.so.1"), host)
    assert (driver and driver.cuda) == cuda


@pytest.mark.parametrize("release, cuda", [("R38", (13, 0)), ("R39", (13, 2))])
def test_jetsons_driver_is_known_by_its_linux(tmp_path, release, cuda):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nv_tegra_release").write_text(f"# {release} (release), REVISION: 2.0\n")
    host = Host("linux", "aarch64", {}, root=str(tmp_path))
    assert driver_from_files("libcuda.so.1", host).cuda == cuda


@pytest.mark.parametrize(
    "names, env, archs",
    [
        (["Tesla T4", "NVIDIA A100-PCIE-40GB"], {}, [80, 75]),
        (["Tesla T4", "NVIDIA A100-PCIE-40GB"], {"CUDA_VISIBLE_DEVICES": "1"}, []),
        (["Tesla T4", "NVIDIA A100-PCIE-40GB"], {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, [80, 75]),
        (["Tesla T4", "NVIDIA A100-PCIE-40GB"], {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [75, 80]),
        (["Tesla T4", "Unknown"], {}, []),
    ],
)
def test_gpus_that_the_kernel_lists(world, names, env, archs):
    world.write("/dev/nvidia0")
    for number, name in enumerate(names):
        world.write(f"/proc/driver/nvidia/gpus/{number}/information", f"Model: \t\t {name}\n")
    target = this_machine(Host("linux", "x86_64", env, root=str(world.root)))
    assert [gpu.arch for gpu in target.gpus] == archs and not target.has_no_gpu
