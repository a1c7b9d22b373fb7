"""The folders that glibc's loader searches. Where it can be asked, the real loader is the truth."""

import ctypes
import platform
from pathlib import Path

import pytest
from support import native
from support.inside import in_a_fork, mapped

import ortboot
from ortboot._system import loader_path
from ortboot._system.host import Host

NAME = "libcurand.so.10"
has_hwcaps = pytest.mark.skipif(
    platform.machine() != "x86_64" or tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 33),
    reason="needs glibc 2.33 on x86-64",
)


@pytest.mark.parametrize(
    "value, folders",
    [
        ("{home}/none;{home}/a", ["a"]),
        ("$ORIGIN/{up}{home}/a", ["a"]),
        ("{home}/${{LIB}}", [f"lib/{platform.machine()}-linux-gnu", "lib64", "lib"]),
        pytest.param("{home}/a", ["a/glibc-hwcaps/x86-64-v2"], marks=has_hwcaps),
        pytest.param(
            "{home}/a",
            ["a", *(f"a/glibc-hwcaps/x86-64-v{level}" for level in (2, 3, 4, 9))],
            marks=has_hwcaps,
        ),
    ],
)
def test_same_copy_as_the_loader(working, value, folders):
    working.wheel_file(NAME).unlink()
    working.write("/proc/cpuinfo", Path("/proc/cpuinfo").read_text())
    for folder in folders:
        native.library(working.home / folder, NAME)
    env = {"LD_LIBRARY_PATH": value.format(home=working.home, up="../" * 20)}

    def ask_the_loader():
        ctypes.CDLL(NAME)
        return [path for path in mapped() if path.endswith(NAME)]

    def program():
        return in_a_fork(ask_the_loader), ortboot.preload().libraries

    [loaders_choice], libraries = working.run(program, **env)
    assert [NAME, loaders_choice, "LD_LIBRARY_PATH"] in libraries


@has_hwcaps
def test_build_for_instructions_that_the_processor_lacks_is_passed_over(world):
    world.write("/proc/cpuinfo", "flags : cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3 avx")
    for level in (2, 3):
        native.driver(world.root / f"odd/glibc-hwcaps/x86-64-v{level}")
    world.run_ldconfig("/odd")
    host = Host("linux", "x86_64", {}, root=str(world.root))
    assert loader_path.driver_file(host).endswith("x86-64-v2/libcuda.so.1")


@pytest.mark.parametrize(
    "order, form",
    [
        (("/a", "/m", "/z"), "new"),
        (("/z", "/m", "/a"), "new"),
        (("/m", "/z", "/a"), "new"),
        (("/m", "/z", "/a"), "compat"),
    ],
)
def test_order_of_the_cache(world, order, form):
    for folder in order:
        native.driver(world.root / folder[1:])
    # The entries are sorted by name, so these come before and after the driver's.
    for name in ("libnvrtc.so.12", "libcublas.so.12"):
        native.library(world.root / order[-1][1:], name)
    world.run_ldconfig(*order, form=form)
    assert loader_path.cache_folders((world.root / "etc/ld.so.cache").read_bytes()) == list(order)


def test_damaged_cache_raises_nothing(world):
    native.driver(world.root / "odd")
    world.run_ldconfig("/odd")
    cache = (world.root / "etc/ld.so.cache").read_bytes()
    assert loader_path.cache_folders(cache) == ["/odd"]
    assert loader_path.cache_folders(cache[:60]) == []
    assert all(len(loader_path.cache_folders(cache[:size])) <= 1 for size in range(len(cache)))
