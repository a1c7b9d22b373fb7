"""Decisions for machines that are only described. All run in this process, which loads nothing."""

from support import native
from support.in_process import host_of, resolve

from ortboot._gpu.target import Driver, Gpu, Target
from ortboot._libraries import compatibility
from ortboot._system import loader_path

E_MACHINE_OFFSET = 18
EM_AARCH64 = b"\xb7\0"


def test_one_installation_against_many_targets(world):
    resolution = resolve(world.add_ort(12, targets=(75, 80)).add_wheels())
    assert resolution.problems == ()

    def codes(driver=None, arch=None):
        target = Target("linux", "x86_64", (3, 12))
        if driver:
            target = target._replace(driver=Driver(driver))
        if arch:
            target = target._replace(gpu=Gpu(0, "Described", arch))
        return [problem.code for problem in compatibility.problems(resolution, target)]

    assert codes() == []
    assert codes(driver=(12, 0), arch=86) == []
    assert codes(driver=(11, 8)) == ["driver-too-old"]
    assert codes(arch=61) == ["gpu-unsupported"]
    assert codes(driver=(11, 8), arch=120) == ["driver-too-old", "gpu-unsupported"]


def test_jetpack_layout(world):
    """The files are only marked as aarch64, so they can be read but not loaded."""
    world.add_ort(11)
    native.cuda(lambda _: world.root / "usr/local/cuda-11.4/targets/aarch64-linux/lib", 11)
    native.cudnn(world.root / "usr/lib/aarch64-linux-gnu", 11)
    driver = native.driver(world.root / "usr/lib/aarch64-linux-gnu/tegra")
    world.write("/etc/nv_tegra_release")
    for path in world.root.rglob("lib*.so.*"):
        with open(path, "r+b") as file:
            file.seek(E_MACHINE_OFFSET)
            file.write(EM_AARCH64)
    sound = resolve(world, processor="aarch64")
    assert (len(sound.files), sound.problems) == (14, ())
    assert loader_path.driver_file(sound.host) == str(driver)

    next(world.root.rglob("libcudnn.so.8")).unlink()
    [problem] = resolve(world, processor="aarch64").problems
    assert problem.culprits[0] == "cudnn"


def test_32_bit_driver_is_passed_over(world):
    first, second = (native.driver(world.home / name) for name in ("lib32", "lib64"))
    first.write_bytes(b"\x7fELF\1" + first.read_bytes()[5:])
    host = host_of(world, LD_LIBRARY_PATH=f"{first.parent}:{second.parent}")
    assert loader_path.driver_file(host) == str(second)
