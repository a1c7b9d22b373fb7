"""torch's cuDNN is preferred, unless torch is not yet imported and the machine cannot run it."""

import pytest
from support import native
from support.in_process import libraries_of, resolve

import ortboot
from ortboot._gpu.target import Driver, Gpu, Target
from ortboot._libraries import torch_libraries

# Each machine as variables for the stand-in driver, and as a target.
DRIVER_535, V100 = {"FAKE_VERSION": 12020}, {"FAKE_ARCH": 70}
NEW = Target("linux", "x86_64", (3, 12), driver=Driver((13, 0)), gpu=Gpu(0, "A100", 80))
WITH_DRIVER_535 = NEW._replace(driver=Driver((12, 2)))
WITH_V100 = NEW._replace(gpu=Gpu(0, "V100", 70))


def beside_torch(world, cuda=13, side_copy=True):
    """Install an ONNX Runtime that runs on a V100, and a torch whose cuDNN does not."""
    world.add_ort(12, targets=(70, 80)).add_wheels(12).add_wheels(cuda).add_driver()
    world.add_torch(f"{cuda}.0")
    native.cudnn(world.site / "nvidia/cudnn/lib", cuda, targets=(75, 80))
    if side_copy:
        add_side_copy(world)
    return world


def add_side_copy(world):
    """Install a cuDNN that runs on a V100, where `ortboot fix` would put it."""
    native.cudnn(world.prefix / "ortboot-libs/nvidia/cudnn/lib", 12, targets=(70, 80))


def chosen_for(world, target):
    return libraries_of(torch_libraries.skip_unusable(resolve(world), target))


def uses_side_copy(libraries):
    path, _ = libraries["libcudnn.so.9"]
    return "ortboot-libs" in path.parts


@pytest.mark.parametrize(
    "cuda, target, is_passed_over",
    [
        (13, NEW, False),
        (13, WITH_DRIVER_535, True),
        (13, WITH_V100, True),
        (12, NEW, False),
        (12, WITH_V100, True),
    ],
)
def test_which_copy_wins(world, cuda, target, is_passed_over):
    libraries = chosen_for(beside_torch(world, cuda), target)
    assert uses_side_copy(libraries) == is_passed_over
    takes_cuda_13 = any("cu13" in path.parts for path, _ in libraries.values())
    assert takes_cuda_13 == (cuda == 13 and not is_passed_over)


@pytest.mark.parametrize("cuda, machine, is_passed_over", [(13, {}, False), (12, V100, True)])
def test_preload_asks_the_driver_which_gpu_there_is(world, cuda, machine, is_passed_over):
    assert uses_side_copy(beside_torch(world, cuda).preload(**machine)) == is_passed_over


@pytest.mark.parametrize("machine", [DRIVER_535, V100])
def test_session_works_and_a_note_says_why(world, machine):
    def program():
        ortboot.create_session("model.onnx")
        return ortboot.preload().notes

    assert "torch's libraries give way" in " ".join(beside_torch(world).run(program, **machine))


@pytest.mark.parametrize(
    "machine, flags, code",
    [
        (DRIVER_535, ["--driver", "535"], "library-mismatch"),
        (V100, ["--gpu", "V100"], "gpu-unsupported"),
    ],
)
def test_with_no_other_copy_the_fix_installs_a_side_copy(world, machine, flags, code):
    beside_torch(world, side_copy=False).record("torch", "2.11", ["nvidia-cudnn-cu13==9.19.0"])
    world.record("nvidia-cudnn-cu13", "9.19.0")
    error = world.error(lambda: ortboot.create_session("model.onnx"), **machine)
    assert error["code"] == code and "ortboot-libs 'nvidia-cudnn-cu12" in error["fix"][-1]
    assert world.cli("check", *flags).returncode == 1
    add_side_copy(world)
    assert world.cli("check", *flags).returncode == 0


def test_imported_torch_keeps_its_libraries_and_the_error_says_to_preload_first(world):
    def program():
        import torch  # noqa: F401

        ortboot.create_session("model.onnx")

    error = beside_torch(world).error(program, **DRIVER_535)
    assert (error["code"], error["fix"]) == ("driver-too-old", [])
    assert "Call ortboot.preload() before importing torch" in error["text"]


def test_cudnn_that_has_overwritten_torchs_is_judged_as_it_is(world):
    beside_torch(world, side_copy=False)
    native.cudnn(world.site / "nvidia/cudnn/lib", 12)
    assert "libcublasLt.so.13" not in chosen_for(world, WITH_DRIVER_535)


def test_driver_is_not_started_where_no_gpu_could_change_the_choice(world):
    beside_torch(world, 12, side_copy=False).preload(**V100)
    native.cudnn(world.site / "nvidia/cudnn/lib", 12, targets=(70, 80))
    add_side_copy(world)
    world.preload(**V100)
    assert world.driver_calls() == []
