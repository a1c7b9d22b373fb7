"""What the search says of libraries that are missing, damaged or for another CUDA."""

import shutil

import pytest
from support import native
from support.in_process import chosen, notes, refusal, resolve

import ortboot

DAMAGE = {
    "is truncated": lambda data: data[: len(data) // 2],
    "is empty": lambda data: b"",
    "is not a shared library": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "is for another processor": lambda data: data[:18] + b"\x15\0" + data[20:],
}


def test_every_missing_library_is_named_at_once(working):
    gone = ["libcublas.so.12", "libcurand.so.10", "libcudnn_adv.so.9", "libcudnn_graph.so.9"]
    for name in gone:
        working.wheel_file(name).unlink()
    problem = refusal(working)
    assert problem.code == "library-missing"
    assert all(name in problem.summary for name in gone)


@pytest.mark.parametrize("name", ["libcublasLt.so.12", "libcudnn_heuristic.so.9"])
def test_damaged_file_is_refused_and_cannot_be_waived(working, name):
    path = working.wheel_file(name)
    sound = path.read_bytes()
    for reason, damage in DAMAGE.items():
        path.write_bytes(damage(sound))
        problem = refusal(working, ORTBOOT_IGNORE="library-broken")
        assert problem.code == "library-broken", reason
        assert f"{path} {reason}" in problem.message and "ORTBOOT_IGNORE" not in problem.message


def test_damaged_or_missing_optional_library_is_only_a_note(working):
    working.wheel_file("libcufft.so.11").write_bytes(b"\x7fELF")
    working.wheel_file("libnvrtc.so.12").unlink()
    text = notes(working)
    assert "libcufft.so.11" in text and "libnvrtc.so.12" in text


def test_cudnn_that_is_opened_on_demand_is_required_unless_declined(world):
    world.add_ort(13, cudnn=False).add_wheels(13)
    shutil.rmtree(world.site / "nvidia" / "cudnn")
    assert "libcudnn.so.9" in refusal(world).message
    libraries = world.run(lambda: ortboot.preload(cudnn=False).libraries)
    assert "libcublas.so.13" in [name for name, _, _ in libraries]


def test_cudnn_for_another_cuda_major_is_refused_but_can_be_waived(working):
    native.cudnn(working.site / "nvidia/cudnn/lib", cuda=13)
    [problem] = resolve(working).problems
    assert problem.code == "library-mismatch"
    assert "is for CUDA 13, not CUDA 12" in problem.message
    assert "ORTBOOT_IGNORE=library-mismatch" in problem.message
    assert resolve(working, ORTBOOT_IGNORE="library-mismatch").waived == (problem,)
    assert "libcudnn.so.9" in chosen(working, ORTBOOT_IGNORE="library-mismatch")


def test_libraries_of_another_major_are_a_mismatch(world):
    problem = refusal(world.add_ort(13).add_wheels(12))
    assert problem.code == "library-mismatch"
    assert "libcublas.so.13" in problem.message and "libcublas.so.12" in problem.message


def test_link_that_passes_one_major_off_as_another_is_refused(working):
    path = working.wheel_file("libcudart.so.12")
    path.unlink()
    path.symlink_to(native.library(working.home, "libcudart.so.11.0"))
    assert "is really libcudart.so.11.0" in refusal(working).message
