"""`ortboot check`, and that every path has the same advice."""

import json
import os
import shlex
import sys

import pytest
from support import native
from support.inside import attempt, mapped, override
from support.process import codes

import ortboot


def check(world, *words, **env):
    done = world.cli("check", "--json", *words, **env)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1) and not done.stderr
    return report


def show_in_files(world, driver, *gpus):
    """Describe the driver in its file name, and the GPUs in the kernel's files."""
    library = world.home / "driver" / "libcuda.so.1"
    library.symlink_to(library.rename(library.with_name(f"libcuda.so.{driver}")))
    for number, name in enumerate(gpus):
        world.write(
            f"/proc/driver/nvidia/gpus/{number}/information", f"Model: \t\t {name}\nIRQ: 1\n"
        )


def test_good_image_passes_with_no_driver_and_one_with_no_cudnn_does_not(world):
    world.add_ort(13).add_wheels(13)
    assert world.cli("check").stdout.endswith("\nThe installation passes.\n")
    assert codes(check(world, "--tensorrt")) == ["library-missing"]
    world.wheel_file("libcudnn.so.9").unlink()
    assert codes(check(world)) == ["library-missing"]


def test_cpu_build_never_passes(world):
    [problem] = check(world.add_cpu_ort())["problems"]
    assert (problem["code"], problem["fix"]) == ("ort-cpu-only", [])
    assert "--gpu" in problem["message"]


def test_cu13_image_for_a_t4_on_driver_535(world):
    done = world.add_ort(13).add_wheels(13).cli("check", "--gpu", "T4", "--driver", "535")
    assert done.returncode == 1 and "T4 (7.5) with driver 535 (CUDA 12.2)" in done.stdout
    assert "supports CUDA 12.2, but this ONNX Runtime is built for CUDA 13" in done.stdout
    assert "'onnxruntime-gpu>=1.19,<1." in done.stdout
    waived = check(world, "--driver", "535", ORTBOOT_IGNORE="driver-too-old")
    assert waived["ok"] and "ORTBOOT_IGNORE waives" in waived["notes"][-1]


def test_each_gpu_is_judged_and_this_machines_is_not(working):
    show_in_files(working, "470.82.01", "Tesla K80")
    report = check(working, "--gpu", "a100", "--gpu", "Tesla V100", "--gpu", "sm_75")
    [problem] = report["problems"]
    assert problem["code"] == "gpu-unsupported" and "Tesla V100" in problem["message"]
    assert report["target"]["driver"] is None and len(report["target"]["gpus"]) == 3


def test_it_reads_files_only(working):
    show_in_files(working, "535.104.05", "Tesla T4")

    def program():
        from ortboot._cli import main

        assert main(["check"]) == 0
        slow = {"numpy", "onnxruntime", "tomlkit"} & set(sys.modules)
        return [*slow, *(path for path in mapped() if "libcu" in path)]

    assert working.run(program) == [] and working.driver_calls() == []


@pytest.mark.parametrize(
    "words, said",
    [
        (["--gpu", "RTX 4099"], "RTX 4090"),
        (["--gpu", "535"], "compute capability"),
        (["--gpu", "\x1b[2J" * 9999], r"'\x1b[2J"),
        (["--driver", "12.2"], "such as 535"),
    ],
    ids=range(4),
)
def test_wrong_call(world, words, said):
    done = world.cli("check", *words)
    assert done.returncode == 2 and said in done.stderr and len(done.stderr) < 1000


def test_both_wheels_with_the_gpu_one_on_top_is_a_note(working):
    working.record("onnxruntime-gpu", "1.23.2")
    record = working.record("onnxruntime", "1.20.0") / "RECORD"
    working.write(record, "onnxruntime/capi/onnxruntime_pybind11_state.so,sha256=x,1\n")
    report = check(working)
    [note] = (each for each in report["notes"] if "onnxruntime is installed beneath" in each)
    assert report["ok"] and note in working.doctor()["notes"]
    assert report["notes"][-1].startswith("A later install could undo this.")


def test_every_path_has_the_same_advice(world):
    """The exception is for a missing library, and comes before anyone has seen the GPU."""
    world.add_ort(13).add_wheels(13).add_driver().add_pip()
    world.wheel_file("libcurand.so.10").unlink()
    show_in_files(world, "580.95.05", "Tesla V100-SXM2-16GB")
    v100 = {"FAKE_ARCH": 70, "FAKE_GPUS": 1}
    planned = json.loads(world.cli("fix", "--dry-run", "--json", **v100).stdout)
    plan = planned["problems"][0]["fix"]
    assert shlex.split(plan[0])[4:] == planned["requirements"]
    assert "onnxruntime-gpu>=1.19,<1." in plan[0] and "nvidia-cudnn-cu12>=9,<9.11" in plan[0]
    assert world.error(lambda: ortboot.preload(), **v100)["fix"] == plan
    assert world.error(lambda: ortboot.create_session("model.onnx"), **v100)["fix"] == plan
    for report in (world.doctor(**v100), check(world), planned):
        assert codes(report) == ["library-missing", "gpu-unsupported"]
        assert [problem["fix"] for problem in report["problems"]] == [plan, plan]


def test_driver_with_no_number_in_its_name_is_asked_in_a_child(world):
    """The driver's file has no version in its name on WSL."""
    pid, problem = world.add_driver().run(
        lambda: [os.getpid(), attempt(ortboot.preload)], FAKE_VERSION=12040
    )
    assert "onnxruntime-gpu>=1.19,<1." in problem["fix"][0]
    assert [pid == caller for caller, _, _ in world.driver_calls()] == [False]


def test_driver_that_hangs_does_not_hold_back_the_error(world):
    hung = {"FAKE_VERSION": 12040, "FAKE_DELAY_MS": 600_000, "ORTBOOT_TIMEOUT": 3}
    problem = world.add_driver().error(lambda: ortboot.preload(), **hung)
    assert "nvidia-cublas-cu12" in problem["fix"][0]


def test_plan_leaves_out_what_the_callers_own_folders_hold(world):
    world.add_ort().add_driver()
    native.cuda(lambda _: world.home / "given")
    problem = world.error(lambda: ortboot.create_session("model.onnx", search_paths="given"))
    [command] = problem["fix"]
    assert command.endswith(" install 'nvidia-cudnn-cu12==9.*' 'nvidia-nvjitlink-cu12==12.*'")


def test_fault_in_planning_does_not_hide_the_error(world):
    world.add_driver()

    def preload_with_a_broken_planner():
        from ortboot._advice import assessment

        override(assessment, stacks_for=None)
        ortboot.preload()

    problem = world.error(preload_with_a_broken_planner)
    assert (problem["code"], problem["fix"]) == ("ort-missing", [])
