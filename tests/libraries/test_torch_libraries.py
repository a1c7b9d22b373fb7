"""torch's cuDNN comes first, unless torch is unimported and the machine cannot run it."""

import pytest
from support import native

SESSION = "ortboot.create_session('model.onnx')"
DRIVER_535, V100 = {"FAKE_VERSION": 12020}, {"FAKE_ARCH": 70}


def beside_torch(world, cuda=13, aside=True):
    world.add_ort(12, targets=(70, 80)).add_wheels(12).add_wheels(cuda).add_driver()
    world.add_torch(f"{cuda}.0")
    native.cudnn(world.site / "nvidia/cudnn/lib", cuda, targets=(75, 80))
    if aside:
        native.cudnn(world.prefix / "ortboot-libs/nvidia/cudnn/lib", 12, targets=(70, 80))
    return world


def is_aside(libraries):
    return "ortboot-libs" in libraries["libcudnn.so.9"][0].parts


@pytest.mark.parametrize(
    "cuda, machine, gives_way",
    [(13, {}, False), (13, DRIVER_535, True), (13, V100, True), (12, V100, True), (12, {}, False)],
)
def test_which_copy_wins(world, cuda, machine, gives_way):
    libraries = beside_torch(world, cuda).preload(**machine)
    assert is_aside(libraries) == gives_way
    takes_cuda_13 = any("cu13" in path.parts for path, _ in libraries.values())
    assert takes_cuda_13 == (cuda == 13 and not gives_way)


@pytest.mark.parametrize("machine", [DRIVER_535, V100])
def test_session_works_and_a_note_says_why(world, machine):
    code = f"{SESSION}; tell(ortboot.preload().notes)"
    assert "torch's libraries give way" in " ".join(beside_torch(world).run(code, **machine))


@pytest.mark.parametrize(
    "machine, flags, code",
    [
        (DRIVER_535, ["--driver", "535"], "library-mismatch"),
        (V100, ["--gpu", "V100"], "gpu-unsupported"),
    ],
)
def test_with_no_other_copy_the_fix_puts_one_aside(world, machine, flags, code):
    beside_torch(world, aside=False).record("torch", "2.11", ["nvidia-cudnn-cu13==9.19.0"])
    world.record("nvidia-cudnn-cu13", "9.19.0")
    problem = world.error(SESSION, **machine)
    assert problem["code"] == code and "ortboot-libs 'nvidia-cudnn-cu12" in problem["fix"][-1]
    assert world.cli("check", *flags).returncode == 1
    native.cudnn(world.prefix / "ortboot-libs/nvidia/cudnn/lib", 12, targets=(70, 80))
    assert world.cli("check", *flags).returncode == 0


def test_imported_torch_keeps_its_claim_and_the_error_says_to_preload_first(world):
    problem = beside_torch(world).error(f"__import__('torch') and {SESSION}", **DRIVER_535)
    assert (problem["code"], problem["fix"]) == ("driver-too-old", [])
    assert "Call ortboot.preload() before importing torch" in problem["text"]


def test_cudnn_that_has_overwritten_torchs_is_judged_as_it_is(world):
    beside_torch(world, aside=False)
    native.cudnn(world.site / "nvidia/cudnn/lib", 12)
    assert "libcublasLt.so.13" not in world.preload(**DRIVER_535)


def test_driver_is_not_started_where_no_gpu_could_change_the_choice(world):
    beside_torch(world, 12, aside=False).preload(**V100)
    native.cudnn(world.site / "nvidia/cudnn/lib", 12, targets=(70, 80))
    native.cudnn(world.prefix / "ortboot-libs/nvidia/cudnn/lib", 12, targets=(70, 80))
    world.preload(**V100)
    assert world.driver_calls() == []
