"""cuDNN's parts are those that the copy itself names."""

import pytest
from support import native

ENGINES = ("heuristic", "engines_precompiled", "engines_runtime_compiled")
TENSOR_IR = "libcudnn_engines_tensor_ir.so.9"


def install(working, release, **opens):
    folder = working.site / "nvidia/cudnn/lib"
    for path in folder.iterdir():
        path.unlink()
    native.cudnn(folder, release=release, opens=opens)
    return folder


@pytest.fixture
def cudnn_9_20(working):
    """It names a part that it was shipped without."""
    folder = install(working, (9, 20, 0), cudnn_graph=(*ENGINES, "engines_tensor_ir"))
    (folder / TENSOR_IR).unlink()
    return working


@pytest.mark.parametrize("part", ["engines_tensor_ir", "engines_of_the_future"])
def test_missing_part_that_no_table_lists(working, part):
    folder = install(working, (9, 29, 0), cudnn_graph=(*ENGINES, part))
    assert f"libcudnn_{part}.so.9" in working.preload()
    (folder / f"libcudnn_{part}.so.9").unlink()
    problem = working.error("ortboot.preload()")
    assert problem["code"] == "library-missing" and f"needs libcudnn_{part}.so.9" in problem["text"]


def test_such_a_part_that_does_not_load(working):
    folder = install(working, (9, 29, 0), cudnn_graph=(*ENGINES, "engines_tensor_ir"))
    native.library(folder, TENSOR_IR, ["libzzz.so.1"])
    assert "needs libzzz.so.1" in working.error("ortboot.preload()")["text"]


def test_release_that_has_dropped_a_part(working):
    install(working, (9, 40, 0), cudnn_graph=("engines_precompiled",))
    assert "libcudnn_heuristic.so.9" not in working.preload()


def test_part_that_the_provider_links_is_needed_all_the_same(working):
    install(working, (9, 40, 0), cudnn_graph=("engines_precompiled",))
    needs = ["libcudart.so.12", "libcudnn.so.9", "libcudnn_heuristic.so.9"]
    native.library(working.capi, "libonnxruntime_providers_cuda.so", needs)
    assert "needs libcudnn_heuristic.so.9" in working.error("ortboot.preload()")["text"]


def test_part_that_inference_never_opens_is_only_a_note(working):
    folder = install(working, (9, 29, 0), cudnn=("graph", "ops", "cnn", "adv", "ext"))
    (folder / "libcudnn_ext.so.9").unlink()
    assert "libcudnn_ext.so.9" in " ".join(working.run("tell(ortboot.preload().notes)"))


def test_9_20_is_whole_as_it_was_shipped(cudnn_9_20):
    assert "libcudnn.so.9" in cudnn_9_20.preload()


@pytest.mark.parametrize("name", [TENSOR_IR, TENSOR_IR[: -len(".9")]])
def test_9_20_would_take_the_part_of_another_release(cudnn_9_20, name):
    stranger = native.library(cudnn_9_20.root / "usr/lib64", name, ["libcudnn_graph.so.9"])
    problem = cudnn_9_20.error("ortboot.preload()")
    assert problem["code"] == "library-mismatch" and f"would take {stranger}" in problem["text"]


def test_9_20_gives_way_to_that_release_if_it_is_whole(cudnn_9_20):
    system, opens = cudnn_9_20.root / "usr/lib64", {"cudnn_graph": (*ENGINES, "engines_tensor_ir")}
    native.cudnn(system, release=(9, 23, 0), opens=opens)
    assert cudnn_9_20.preload()["libcudnn.so.9"][0].parent == system


def test_part_that_9_20_could_not_load_does_no_harm(cudnn_9_20):
    source = "int cudnn_newer(void); int use(void) { return cudnn_newer(); }"
    native.library(cudnn_9_20.root / "usr/lib64", TENSOR_IR, ["libcudnn_graph.so.9"], source)
    assert "libcudnn.so.9" in cudnn_9_20.preload()
