"""Where libraries are found on Linux, and which copy wins. Every tree here is made up."""

import os
import platform
import shutil

import pytest
from support import native

MACHINE = platform.machine()


def folders(libraries, prefix="lib"):
    return {
        (p.parent, source) for name, (p, source) in libraries.items() if name.startswith(prefix)
    }


@pytest.mark.parametrize("name", ["plain", "with space", "[cu12]*", "библиотеки 库"])
def test_wheels_on_any_path_entry_without_metadata(world, name):
    native.wheels(world.home / name)
    libraries = world.add_ort().preload(PYTHONPATH=world.home / name)
    assert all(world.home / name in path.parents for path, _ in libraries.values())


def test_wheels_spread_over_overlays_and_links(world):
    native.wheels(world.home / "store")
    for index, part in enumerate(sorted((world.home / "store" / "nvidia").iterdir())):
        for file in part.glob("lib/*"):
            link = world.home / f"layer{index % 2}" / "nvidia" / part.name / "lib" / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    assert "libcudnn.so.9" in world.add_ort().preload(PYTHONPATH="layer0:layer1")


def test_wheels_in_the_user_site(world):
    config = world.prefix / "pyvenv.cfg"
    config.write_text(config.read_text().replace("packages = false", "packages = true"))
    native.wheels(world.home / "user" / world.site.relative_to(world.prefix))
    path, _ = world.add_ort().preload(PYTHONUSERBASE=world.home / "user")["libcudnn.so.9"]
    assert world.home / "user" in path.parents


@pytest.mark.parametrize(
    "folder, variable, source",
    [
        ("kit/lib64", "CUDA_HOME", "CUDA_HOME"),
        (f"kit/targets/{MACHINE}-linux/lib", "CUDA_PATH", "CUDA_PATH"),
        ("kit/lib", "CUDNN_PATH", "CUDNN_PATH"),
        ("kit", "ORTBOOT_PATH", "ORTBOOT_PATH"),
        ("kit", "LD_LIBRARY_PATH", "LD_LIBRARY_PATH"),
        ("kit/lib", "CONDA_PREFIX", "conda"),
        (f"root/usr/lib/{MACHINE}-linux-gnu", "", "system"),
        ("root/usr/lib64", "", "system"),
        ("root/usr/local/cuda/lib64", "", "system"),
        (f"root/usr/local/cuda-12.4/targets/{MACHINE}-linux/lib", "", "system"),
        ("root/opt/cuda/lib64", "", "system"),
    ],
)
def test_system_layouts(world, folder, variable, source):
    native.toolkit(world.home / folder)
    env = {variable: world.home / "kit"} if variable else {}
    assert folders(world.add_ort().preload(**env)) == {(world.home / folder, source)}


def test_conda_environment_that_is_not_activated(world):
    native.toolkit(world.prefix / "lib")
    (world.prefix / "conda-meta").mkdir()
    assert folders(world.add_ort().preload()) == {(world.prefix / "lib", "conda")}


def test_folder_known_only_to_the_loader_cache(world):
    native.toolkit(world.root / "odd/place")
    world.run_ldconfig("/odd/place")
    assert folders(world.add_ort().preload()) == {(world.root / "odd/place", "ld.so.cache")}


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_libraries_reached_only_through_an_rpath(world, tags):
    world.add_ort(flags=[f"-Wl,{tags},-rpath,$ORIGIN/../../private"])
    native.toolkit(world.site / "private")
    assert folders(world.preload()) == {(world.site / "private", "rpath")}


def test_order_of_the_sources(world):
    world.add_ort().add_wheels()
    env = {name: native.toolkit(world.home / name) for name in ("ORTBOOT_PATH", "CUDA_HOME")}
    env["CONDA_PREFIX"] = native.toolkit(world.home / "conda/lib").parent
    env["LD_LIBRARY_PATH"] = native.toolkit(world.home / "ld")
    native.toolkit(world.home / "given")
    native.toolkit(world.root / "usr/local/cuda/lib64")
    order = []
    for _ in range(7):
        path, source = world.preload("search_paths='given'", **env)["libcudart.so.12"]
        order.append(source)
        path.unlink()
    expected = "search_paths ORTBOOT_PATH wheel conda CUDA_HOME LD_LIBRARY_PATH system"
    assert order == expected.split()


def test_newest_toolkit_of_the_right_major_wins(world):
    for version in ("11.8", "12.9", "12.10", "13.0"):
        native.toolkit(world.root / f"usr/local/cuda-{version}/lib64", int(version[:2]))
    chosen = world.add_ort().preload()
    assert folders(chosen, "libcublas") == {(world.root / "usr/local/cuda-12.10/lib64", "system")}
    assert folders(chosen, "libcudnn") == folders(chosen, "libcublas")


def test_curand_of_the_same_major_though_all_share_one_name(world):
    world.add_ort(12).add_wheels(12).add_wheels(13)
    native.cudnn(world.site / "nvidia/cudnn/lib", 12)
    assert not [path for path, _ in world.preload().values() if "cu13" in path.parts]


def test_foreign_cudnn_on_the_loader_path_is_never_mapped(working):
    native.cudnn(working.home / "driver", cuda=11, release=(9, 10, 0))
    mapped = working.run("ortboot.preload(); tell(mapped())")
    assert {os.path.dirname(path) for path in mapped if "libcudnn" in path} == {
        str(working.site / "nvidia/cudnn/lib")
    }


@pytest.mark.parametrize("fault", ["other major", "part missing", "part truncated"])
def test_faulty_wheel_gives_way_to_a_whole_copy_elsewhere(working, fault):
    wheel, system = working.site / "nvidia/cudnn/lib", working.root / "usr/lib64"
    native.cudnn(system, release=(9, 5, 0))
    if fault == "other major":
        native.cudnn(wheel, cuda=13)
    elif fault == "part missing":
        (wheel / "libcudnn_heuristic.so.9").unlink()
    else:
        os.truncate(wheel / "libcudnn_heuristic.so.9", 2000)
    assert folders(working.preload(), "libcudnn") == {(system, "system")}
    [(path, _reason)] = working.run("tell(ortboot.resolve().rejected)")
    assert path.startswith(str(wheel))


def test_halves_of_a_family_are_not_put_together(working):
    (working.home / "other").mkdir()
    shutil.move(str(working.wheel_file("libcublasLt.so.12")), working.home / "other")
    assert working.error("ortboot.preload(search_paths='other')")["code"] == "library-missing"


def test_family_that_the_loader_would_assemble_is_not_reported_missing(world):
    native.toolkit(world.home / "a")
    (world.home / "b").mkdir()
    shutil.move(str(world.home / "a/libcublasLt.so.12"), world.home / "b")
    libraries = world.add_ort().preload(LD_LIBRARY_PATH=f"{world.home}/a:{world.home}/b")
    assert libraries["libcublasLt.so.12"][0].parent == world.home / "b"


def test_system_packages_of_two_cudnn_releases(world):
    folder = native.toolkit(world.root / "usr/lib64")
    for name, release in (("libcudnn.so.9", ".1.0"), ("libcudnn_cnn.so.9", ".5.1")):
        (folder / name).rename(folder / (name + release))
        (folder / name).symlink_to(name + release)
    [problem] = world.add_ort().run("tell([str(p) for p in ortboot.resolve().problems])")
    assert "[library-mismatch]" in problem and "libcudnn_cnn.so.9.5.1" in problem


def test_never_stubs_nor_the_working_directory(world):
    native.toolkit(world.home)
    native.toolkit(world.home / "stubs")
    env = {"CUDA_HOME": ".", "ORTBOOT_PATH": f":.:{world.home}/stubs", "CUDNN_PATH": ""}
    assert world.add_ort().error("ortboot.preload()", **env)["code"] == "library-missing"


def test_copy_that_is_already_loaded_is_kept(working):
    other = native.toolkit(working.home / "other")
    before = f"import ctypes; ctypes.CDLL({str(other / 'libcublasLt.so.12')!r})"
    chosen = folders(working.preload(before=before), "libcublas")
    assert chosen == {(other, "loaded"), (other, "beside loaded")}


def test_loaded_half_without_its_other_half_names_both_copies(working):
    other = native.library(working.home / "other", "libcublasLt.so.12")
    problem = working.error(f"__import__('ctypes').CDLL({str(other)!r}) and ortboot.preload()")
    assert str(other) in problem["text"]
    assert str(working.wheel_file("libcublasLt.so.12")) in problem["text"]


def test_torch_copy_is_preferred_without_importing_torch(working):
    lib = native.toolkit(working.add_torch())
    assert folders(working.preload()) == {(lib, "torch")}
    assert working.run("ortboot.preload(); tell('torch' not in sys.modules)")


def test_explicit_folder_beats_torch_and_the_note_names_both(working):
    lib, given = native.toolkit(working.add_torch()), native.toolkit(working.home / "given")
    notes = " ".join(working.run("tell(ortboot.preload(search_paths='given').notes)"))
    assert f"torch expects {lib}/libcudnn.so.9 but will get {given}/libcudnn.so.9" in notes


def test_torch_cudnn_for_another_major_is_used_if_its_cublas_is_there(world):
    world.add_ort(13).add_wheels(13).add_wheels(12).add_torch("12.8")
    libraries = world.preload()
    assert {"libcublasLt.so.12", "libcublasLt.so.13", "libcudnn.so.9"} <= set(libraries)
    assert "is for CUDA 12, not CUDA 13" in " ".join(world.run("tell(ortboot.resolve().notes)"))
    world.wheel_file("libcublasLt.so.12").unlink()
    assert world.error("ortboot.preload()")["code"] == "library-mismatch"


def test_cpu_torch_does_not_excuse_a_wrong_cudnn(world):
    world.add_ort(13).add_wheels(13).add_wheels(12).add_torch(None)
    assert world.error("ortboot.preload()")["code"] == "library-mismatch"


def test_tensorrt_at_the_major_that_the_provider_needs(working):
    working.add_tensorrt_provider(10)
    working.add_tensorrt(major=8)
    assert not folders(working.preload(), "libnvinfer")
    problem = working.error("ortboot.preload(tensorrt=True)")
    assert "needs libnvinfer.so.10" in problem["text"] and "so.8 is another" in problem["text"]
    assert "tensorrt-cu12-libs==10.*" in problem["fix"][0]
    working.add_tensorrt(working.root / "opt/TensorRT-10.3/lib")
    assert {"libnvinfer.so.10", "libnvinfer_plugin.so.10"} <= set(working.preload("tensorrt=True"))


@pytest.mark.parametrize("variable", ["ORTBOOT_PATH", "CUDA_HOME"])
def test_tilde_in_a_variable(world, variable):
    libs = native.toolkit(world.home / "libs")
    chosen = world.add_ort().preload(HOME=world.home, **{variable: "~/libs"})
    assert folders(chosen) == {(libs, variable)}


def test_useless_entry_of_ortboot_path_gets_a_note(working):
    notes = working.run(
        "tell(ortboot.resolve().notes)", ORTBOOT_PATH=f"libs:{working.home}:/absent"
    )
    assert [note.split()[1] for note in notes if "ORTBOOT_PATH" in note] == ["libs", "/absent"]
