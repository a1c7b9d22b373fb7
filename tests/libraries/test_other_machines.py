"""Decisions for machines that are only described. All run in this process, which loads nothing."""

import platform

import pytest
from support import native

from ortboot._gpu.target import DriverInfo, Gpu, Target
from ortboot._libraries import compatibility, resolver
from ortboot._libraries.plan import LibraryRequest
from ortboot._system import loader_path, ort_install
from ortboot._system.host import Host

EM_AARCH64, E_MACHINE_AT = b"\xb7\0", 18


def resolve(world, processor=None, **env):
    processor = processor or platform.machine()
    host = Host("linux", processor, env, prefixes=(str(world.prefix),), root=str(world.root))
    ort = ort_install.read(host, str(world.capi.parent))
    return resolver.resolve(LibraryRequest(), host, ort)


def problems(resolution, driver=None, arch=None):
    driver, gpu = driver and DriverInfo(driver), arch and Gpu(0, "Described", arch)
    target = Target("linux", "x86_64", (3, 12), driver=driver, gpu=gpu)
    return [
        *compatibility.driver_problems(resolution, target),
        *compatibility.gpu_problems(resolution, target),
    ]


@pytest.mark.parametrize(
    "target, codes",
    [
        ({}, []),
        ({"driver": (12, 0), "arch": 86}, []),
        ({"driver": (11, 8)}, ["driver-too-old"]),
        ({"arch": 61}, ["gpu-unsupported"]),
        ({"driver": (11, 8), "arch": 120}, ["driver-too-old", "gpu-unsupported"]),
    ],
)
def test_one_installation_against_many_targets(world, target, codes):
    resolution = resolve(world.add_ort(12, targets=(75, 80)).add_wheels())
    assert resolution.problems == ()
    assert [problem.code for problem in problems(resolution, **target)] == codes


def test_waiver_comes_from_the_host(world):
    world.add_ort().add_wheels()
    native.cudnn(world.site / "nvidia/cudnn/lib", cuda=13)
    [problem] = resolve(world).problems
    waived = resolve(world, ORTBOOT_IGNORE="library-mismatch")
    assert (waived.problems, waived.waived) == ((), (problem,))


def test_jetson(world):
    """JetPack's layout, with files that are marked as aarch64 and so can be read but not loaded."""
    world.add_ort(11)
    native.cuda(lambda _: world.root / "usr/local/cuda-11.4/targets/aarch64-linux/lib", 11)
    native.cudnn(world.root / "usr/lib/aarch64-linux-gnu", 11)
    driver = native.driver(world.root / "usr/lib/aarch64-linux-gnu/tegra")
    world.write("/etc/nv_tegra_release")
    for path in world.root.rglob("lib*.so.*"):
        with open(path, "r+b") as file:
            file.seek(E_MACHINE_AT)
            file.write(EM_AARCH64)
    sound = resolve(world, "aarch64")
    assert (len(sound.files), sound.problems) == (14, ())
    assert loader_path.driver_file(sound.host) == str(driver)

    next(world.root.rglob("libcudnn.so.8")).unlink()
    assert [problem.culprits[0] for problem in resolve(world, "aarch64").problems] == ["cudnn"]


def test_32_bit_driver_is_passed_over(world):
    first, second = (native.driver(world.home / name) for name in ("lib32", "lib64"))
    first.write_bytes(b"\x7fELF\1" + first.read_bytes()[5:])
    env = {"LD_LIBRARY_PATH": f"{first.parent}:{second.parent}"}
    host = Host("linux", platform.machine(), env, root=str(world.root))
    assert loader_path.driver_file(host) == str(second)
