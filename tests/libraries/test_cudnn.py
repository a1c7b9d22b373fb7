"""Which parts a copy of cuDNN needs, and whether they fit together."""

import shutil

import pytest
from support import native
from support.in_process import chosen, notes, refusal, resolve

import ortboot

ENGINES = ("heuristic", "engines_precompiled", "engines_runtime_compiled")
TENSOR_IR = "libcudnn_engines_tensor_ir.so.9"


def install(working, release, **opens):
    """Replace the cuDNN wheel with another release, and return its folder."""
    folder = working.site / "nvidia/cudnn/lib"
    shutil.rmtree(folder)
    native.cudnn(folder, release=release, opens=opens)
    return folder


@pytest.fixture
def cudnn_9_20(working):
    """Return a machine with the release that names a part which it was shipped without."""
    folder = install(working, (9, 20, 0), cudnn_graph=(*ENGINES, "engines_tensor_ir"))
    (folder / TENSOR_IR).unlink()
    return working


@pytest.mark.parametrize("part", ["engines_tensor_ir", "engines_of_the_future"])
def test_part_that_only_the_copy_itself_names_is_needed(working, part):
    folder = install(working, (9, 29, 0), cudnn_graph=(*ENGINES, part))
    name = f"libcudnn_{part}.so.9"
    assert name in chosen(working)
    (folder / name).unlink()
    problem = refusal(working)
    assert problem.code == "library-missing" and f"needs {name}" in problem.message


def test_part_that_only_the_copy_itself_names_must_load(world):
    folder = install(
        world.add_ort().add_wheels(), (9, 29, 0), cudnn_graph=(*ENGINES, "engines_tensor_ir")
    )
    native.library(folder, TENSOR_IR, ["libzzz.so.1"])
    assert "needs libzzz.so.1" in world.error(lambda: ortboot.preload())["text"]


def test_part_that_a_release_has_dropped_is_needed_only_if_the_provider_links_it(working):
    install(working, (9, 40, 0), cudnn_graph=("engines_precompiled",))
    assert "libcudnn_heuristic.so.9" not in chosen(working)
    needs = ["libcudart.so.12", "libcudnn.so.9", "libcudnn_heuristic.so.9"]
    native.library(working.capi, "libonnxruntime_providers_cuda.so", needs)
    assert "needs libcudnn_heuristic.so.9" in refusal(working).message


def test_part_that_inference_never_opens_is_only_a_note(working):
    folder = install(working, (9, 29, 0), cudnn=("graph", "ops", "cnn", "adv", "ext"))
    (folder / "libcudnn_ext.so.9").unlink()
    assert "libcudnn_ext.so.9" in notes(working)


def test_cudnn_8_needs_its_inference_parts_but_not_its_training_parts(world):
    world.add_ort(11).add_wheels(11)
    world.wheel_file("libcudnn_cnn_train.so.8").unlink()
    assert "libcudnn_cnn_train.so.8" in notes(world)
    world.wheel_file("libcudnn_ops_infer.so.8").unlink()
    problem = refusal(world)
    assert problem.code == "library-missing" and "libcudnn_ops_infer.so.8" in problem.message


def test_9_20_is_complete_as_it_was_shipped(cudnn_9_20):
    assert "libcudnn.so.9" in cudnn_9_20.preload()


@pytest.mark.parametrize("name", [TENSOR_IR, "libcudnn_engines_tensor_ir.so"])
def test_9_20_is_refused_if_it_would_take_the_part_of_another_release(cudnn_9_20, name):
    foreign = native.library(cudnn_9_20.root / "usr/lib64", name, ["libcudnn_graph.so.9"])
    problem = refusal(cudnn_9_20)
    assert problem.code == "library-mismatch" and f"would take {foreign}" in problem.message


def test_9_20_is_passed_over_for_that_release_if_it_is_complete(cudnn_9_20):
    system = cudnn_9_20.root / "usr/lib64"
    native.cudnn(system, release=(9, 23, 0), opens={"cudnn_graph": (*ENGINES, "engines_tensor_ir")})
    path, _ = chosen(cudnn_9_20)["libcudnn.so.9"]
    assert path.parent == system


def test_part_that_9_20_could_not_load_does_no_harm(cudnn_9_20):
    source = "int cudnn_newer(void); int use(void) { return cudnn_newer(); }"
    native.library(cudnn_9_20.root / "usr/lib64", TENSOR_IR, ["libcudnn_graph.so.9"], source)
    assert "libcudnn.so.9" in chosen(cudnn_9_20)


def test_system_packages_of_two_releases_are_refused(world):
    folder = native.toolkit(world.root / "usr/lib64")
    for name, release in (("libcudnn.so.9", ".1.0"), ("libcudnn_cnn.so.9", ".5.1")):
        (folder / name).rename(folder / (name + release))
        (folder / name).symlink_to(name + release)
    [problem] = resolve(world.add_ort()).problems
    assert problem.code == "library-mismatch" and "libcudnn_cnn.so.9.5.1" in problem.message
