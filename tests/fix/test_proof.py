"""Each property that a plan must have, on installs that are only described."""

import pytest

from ortboot._fix.proof import Install, first_flaw

CPU, GPU = {"onnxruntime": "1.32.0"}, {"onnxruntime-gpu": "1.26.0"}
CUDNN, TORCHS = {"nvidia-cudnn-cu12": "9.1"}, {"nvidia-cudnn-cu13": "9.13"}
WHOLE = {**GPU, **CUDNN}
STACK = {"onnxruntime-gpu": "<1.27", "nvidia-cudnn-cu12": "==9.*"}


@pytest.mark.parametrize(
    "purpose, before, after, flaw",
    [
        ("target", CPU, WHOLE, ""),
        ("target", GPU, GPU, "not get nvidia-cudnn-cu12==9.*"),
        ("target", {}, {**WHOLE, "onnxruntime-gpu": "1.32.0"}, "not get onnxruntime-gpu<1.27"),
        ("gpu", {}, {}, ""),
        ("gpu", GPU, GPU, ""),
        ("gpu", CPU, GPU, "not get nvidia-cudnn-cu12==9.*"),
        ("gpu", CPU, {}, "lose its ONNX Runtime"),
        ("gpu", CPU, {**CPU, **WHOLE}, "get both onnxruntime and onnxruntime-gpu"),
        ("gpu", {**CPU, **GPU}, {**CPU, **WHOLE}, "get both onnxruntime and onnxruntime-gpu"),
        ("gpu", TORCHS, {**TORCHS, **WHOLE}, "get both nvidia-cudnn-cu12 and nvidia-cudnn-cu13"),
        ("opt-out", CPU, GPU, ""),
        ("cpu", CPU, GPU, ""),
        ("cpu", {**CPU, **TORCHS}, {**CPU, **TORCHS}, ""),
        ("cpu", CPU, WHOLE, "gain NVIDIA's libraries"),
        ("mixed", {**CPU, **GPU}, {**CPU, **WHOLE}, ""),
        ("mixed", CPU, {**CPU, **WHOLE}, "get both onnxruntime and onnxruntime-gpu"),
        ("unrelated", {**CPU, **GPU}, {**CPU, **GPU}, ""),
        ("unrelated", {"numpy": "2.4"}, {"numpy": "1.26"}, "resolve numpy otherwise"),
        ("unrelated", {}, CPU, "resolve onnxruntime otherwise"),
    ],
)
def test_one_install(purpose, before, after, flaw):
    found = first_flaw([Install("this", "Linux", purpose, before, after)], STACK)
    assert found.startswith(f"On Linux, this would {flaw}") if flaw else found == ""


@pytest.mark.parametrize(
    "other, is_flawed",
    [
        (Install("b", "Linux", "opt-out", CPU, CPU), True),
        (Install("b", "Linux", "opt-out", CPU, GPU), False),
        (Install("b", "Linux", "opt-out", TORCHS, TORCHS), True),
        (Install("b", "Linux", "unrelated", CPU, CPU), False),
        (Install("b", "Windows", "opt-out", CPU, CPU), False),
    ],
)
def test_going_from_one_install_to_another_swaps_no_wheels(other, is_flawed):
    found = first_flaw([Install("a", "Linux", "target", {**CPU, **GPU}, WHOLE), other], STACK)
    assert found.startswith("On Linux, going from a to b would swap") == is_flawed


def test_swap_that_the_project_had_already_is_its_own_choice():
    installs = [Install("a", "Linux", "target", GPU, WHOLE), Install("b", "Linux", "cpu", CPU, CPU)]
    assert first_flaw(installs, STACK) == ""
