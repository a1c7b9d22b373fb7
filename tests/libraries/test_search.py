"""Where libraries are found on Linux, and which copy wins. Every tree here is made up."""

import ctypes
import os
import platform
import shutil
import sys

import pytest
from support import native
from support.in_process import chosen, notes, refusal, resolve
from support.inside import mapped

import ortboot

MACHINE = platform.machine()


def folders(libraries, prefix="lib"):
    """Return the (folder, source) pairs of the libraries whose names start with a prefix."""
    found = [entry for name, entry in libraries.items() if name.startswith(prefix)]
    return {(path.parent, source) for path, source in found}


def test_wheels_on_a_path_entry_of_any_name_and_without_metadata(world):
    site = world.home / "with space [cu12]* библиотеки 库"
    native.wheels(site)
    libraries = world.add_ort().preload(PYTHONPATH=site)
    assert "libcudnn.so.9" in libraries
    assert all(site in path.parents for path, _ in libraries.values())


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
    assert folders(chosen(world.add_ort(), **env)) == {(world.home / folder, source)}


def test_conda_environment_that_is_not_activated(world):
    native.toolkit(world.prefix / "lib")
    (world.prefix / "conda-meta").mkdir()
    assert folders(world.add_ort().preload()) == {(world.prefix / "lib", "conda")}


def test_folder_known_only_to_the_loader_cache(world):
    native.toolkit(world.root / "odd/place")
    world.run_ldconfig("/odd/place")
    assert folders(chosen(world.add_ort())) == {(world.root / "odd/place", "ld.so.cache")}


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_libraries_reached_only_through_an_rpath(world, tags):
    world.add_ort(flags=[f"-Wl,{tags},-rpath,$ORIGIN/../../private"])
    native.toolkit(world.site / "private")
    assert folders(chosen(world)) == {(world.site / "private", "rpath")}


def test_order_of_the_sources(world):
    world.add_ort().add_wheels()
    env = {name: native.toolkit(world.home / name) for name in ("ORTBOOT_PATH", "CUDA_HOME")}
    env["CONDA_PREFIX"] = native.toolkit(world.home / "conda/lib").parent
    env["LD_LIBRARY_PATH"] = native.toolkit(world.home / "ld")
    given = native.toolkit(world.home / "given")
    native.toolkit(world.root / "usr/local/cuda/lib64")
    order = []
    for _ in range(7):
        path, source = chosen(world, search_paths=given, **env)["libcudart.so.12"]
        order.append(source)
        path.unlink()
    expected = "search_paths ORTBOOT_PATH wheel conda CUDA_HOME LD_LIBRARY_PATH system"
    assert order == expected.split()


def test_newest_toolkit_of_the_right_major_wins(world):
    for version in ("11.8", "12.9", "12.10", "13.0"):
        native.toolkit(world.root / f"usr/local/cuda-{version}/lib64", int(version[:2]))
    libraries = chosen(world.add_ort())
    expected = {(world.root / "usr/local/cuda-12.10/lib64", "system")}
    assert folders(libraries, "libcublas") == folders(libraries, "libcudnn") == expected


def test_curand_is_of_the_same_major_though_all_share_one_name(world):
    world.add_ort(12).add_wheels(12).add_wheels(13)
    native.cudnn(world.site / "nvidia/cudnn/lib", 12)
    assert not [path for path, _ in chosen(world).values() if "cu13" in path.parts]


def test_foreign_cudnn_on_the_loader_path_is_never_mapped(working):
    native.cudnn(working.home / "driver", cuda=11, release=(9, 10, 0))

    def program():
        ortboot.preload()
        return [os.path.dirname(path) for path in mapped() if "libcudnn" in path]

    assert set(working.run(program)) == {str(working.site / "nvidia/cudnn/lib")}


@pytest.mark.parametrize("fault", ["other major", "part missing", "part truncated"])
def test_faulty_wheel_is_passed_over_for_a_sound_copy_elsewhere(working, fault):
    wheel, system = working.site / "nvidia/cudnn/lib", working.root / "usr/lib64"
    native.cudnn(system, release=(9, 5, 0))
    if fault == "other major":
        native.cudnn(wheel, cuda=13)
    elif fault == "part missing":
        (wheel / "libcudnn_heuristic.so.9").unlink()
    else:
        os.truncate(wheel / "libcudnn_heuristic.so.9", 2000)
    assert folders(chosen(working), "libcudnn") == {(system, "system")}
    [rejection] = resolve(working).plan.rejected
    assert rejection.path.startswith(str(wheel))


def test_halves_of_a_family_are_not_put_together(working):
    other = working.home / "other"
    other.mkdir()
    shutil.move(str(working.wheel_file("libcublasLt.so.12")), other)
    assert refusal(working, search_paths=other).code == "library-missing"


def test_family_that_the_loader_would_assemble_is_not_reported_missing(world):
    native.toolkit(world.home / "a")
    (world.home / "b").mkdir()
    shutil.move(str(world.home / "a/libcublasLt.so.12"), world.home / "b")
    libraries = world.add_ort().preload(LD_LIBRARY_PATH=f"{world.home}/a:{world.home}/b")
    assert libraries["libcublasLt.so.12"][0].parent == world.home / "b"


def test_neither_stubs_nor_the_working_directory_are_searched(world, monkeypatch):
    monkeypatch.chdir(native.toolkit(world.home))
    native.toolkit(world.home / "stubs")
    env = {"CUDA_HOME": ".", "ORTBOOT_PATH": f":.:{world.home}/stubs", "CUDNN_PATH": ""}
    assert refusal(world.add_ort(), **env).code == "library-missing"


def test_copy_that_is_already_loaded_is_kept(working):
    other = str(native.toolkit(working.home / "other"))

    def program():
        ctypes.CDLL(f"{other}/libcublasLt.so.12")
        libraries = ortboot.preload().libraries
        assert f"{other}/libcublas.so.12" in mapped()
        return {path: source for name, path, source in libraries if name.startswith("libcublas")}

    assert working.run(program) == {
        f"{other}/libcublasLt.so.12": "loaded",
        f"{other}/libcublas.so.12": "beside loaded",
    }


def test_loaded_half_without_its_other_half_names_both_copies(working):
    other = str(native.library(working.home / "other", "libcublasLt.so.12"))
    error = working.error(lambda: ctypes.CDLL(other) and ortboot.preload())
    assert other in error["text"]
    assert str(working.wheel_file("libcublasLt.so.12")) in error["text"]


def test_nvjitlink_is_left_to_a_cufft_that_will_find_the_same_copy(world):
    world.add_ort(13).add_wheels(13)
    folder, name = world.site / "nvidia/cu13/lib", "libnvJitLink.so.13"
    native.library(folder, name)
    assert name in chosen(world)
    native.library(folder, "libcufft.so.12", flags=["-Wl,-rpath,$ORIGIN"])
    assert name not in chosen(world)
    elsewhere = native.library(world.home / "other", name).parent
    assert chosen(world, LD_LIBRARY_PATH=elsewhere)[name][0].parent == folder


def test_torch_copy_is_preferred_without_importing_torch(working):
    lib = native.toolkit(working.add_torch())
    libraries, imported = working.run(lambda: (ortboot.preload().libraries, "torch" in sys.modules))
    assert {(os.path.dirname(path), source) for _, path, source in libraries} == {
        (str(lib), "torch")
    }
    assert not imported


def test_explicit_folder_beats_torch_and_the_note_names_both(working):
    lib, given = native.toolkit(working.add_torch()), native.toolkit(working.home / "given")
    note = f"torch expects {lib}/libcudnn.so.9 but will get {given}/libcudnn.so.9"
    assert note in notes(working, search_paths=given)


def test_torch_cudnn_for_another_major_is_used_if_its_cublas_is_there(world):
    world.add_ort(13).add_wheels(13).add_wheels(12).add_torch("12.8")
    assert {"libcublasLt.so.12", "libcublasLt.so.13", "libcudnn.so.9"} <= set(world.preload())
    assert "is for CUDA 12, not CUDA 13" in notes(world)
    world.wheel_file("libcublasLt.so.12").unlink()
    assert refusal(world).code == "library-mismatch"


def test_cpu_torch_does_not_excuse_a_wrong_cudnn(world):
    world.add_ort(13).add_wheels(13).add_wheels(12).add_torch(None)
    assert refusal(world).code == "library-mismatch"


def test_tensorrt_is_found_at_the_major_that_the_provider_needs(working):
    working.add_tensorrt_provider(10)
    working.add_tensorrt(major=8)
    assert not folders(chosen(working), "libnvinfer")
    error = working.error(lambda: ortboot.preload(tensorrt=True))
    assert "needs libnvinfer.so.10" in error["text"] and "so.8 is another" in error["text"]
    assert "tensorrt-cu12-libs==10.*" in error["fix"][0]
    working.add_tensorrt(working.root / "opt/TensorRT-10.3/lib")
    assert {"libnvinfer.so.10", "libnvinfer_plugin.so.10"} <= set(chosen(working, tensorrt=True))


@pytest.mark.parametrize("variable", ["ORTBOOT_PATH", "CUDA_HOME"])
def test_tilde_in_a_variable_is_expanded(world, variable, monkeypatch):
    monkeypatch.setenv("HOME", str(world.home))
    libs = native.toolkit(world.home / "libs")
    assert folders(chosen(world.add_ort(), **{variable: "~/libs"})) == {(libs, variable)}


def test_useless_entry_of_ortboot_path_gets_a_note(working):
    plan = resolve(working, ORTBOOT_PATH=f"libs:{working.home}:/absent").plan
    assert [note.split()[1] for note in plan.notes if "ORTBOOT_PATH" in note] == ["libs", "/absent"]
