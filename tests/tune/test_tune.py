"""`ortboot tune`, on a stand-in whose faults and delays are set."""

import json

import numpy
from onnx import helper
from support import models
from support.process import codes


def tune(machine, *words, status=0, **env):
    done = machine.cli("tune", "model.onnx", "--json", *words, **env)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def by_name(report):
    return {result["name"]: result for result in report["results"]}


def test_gpu_wins_and_its_call_runs_and_nothing_is_stored(working):
    models.save(models.absolute(rows="rows"), working)
    numpy.savez(working.home / "real.npz", numpy.ones((2, 64)))
    before = {*working.home.iterdir(), working.home / "driver.log"}
    done = working.cli("tune", "model.onnx", "--inputs=real.npz", "--device=1", FAKE_RUN="cpu:slow")
    assert done.returncode == 0 and set(working.home.iterdir()) == before, done.stderr
    assert "round 3 of 3: GPU" in done.stderr and "Also tried    x [3, 64]" in done.stdout

    _, _, call = done.stdout.partition("ms, against")[2].partition("\n\n")
    assert "Once warm, the best is [GPU]" in done.stdout
    device = "session.get_provider_options()['CUDAExecutionProvider']['device_id']"
    assert working.run(f"{call}\ntell({device})") == "1"


def test_precision_is_tried_if_the_results_differ(working):
    models.save(models.absolute(), working)
    report = tune(working, FAKE_RUN="cpu:slow gpu:wrong use_tf32=0:")
    assert report["best"]["provider_options"] == {"use_tf32": False}
    assert not by_name(report)["GPU"]["ok"] and 0.09 < by_name(report)["GPU"]["distance"] < 0.11


def test_crash_of_every_candidate_is_a_problem(working):
    models.save(models.absolute(), working)
    report = tune(working, status=1, FAKE_RUN="gpu:abort")
    assert (report["ok"], report["best"], codes(report)) == (False, None, ["crashed"])
    assert by_name(report)["CPU"]["ok"] and "SIGABRT" in report["problems"][0]["message"]


def test_random_output_is_not_held_against_the_gpu(working):
    nodes = [helper.make_node("RandomNormalLike", ["x"], ["y"])]
    models.save(models.build(nodes, {"x": (64,)}, {"y": (64,)}), working)
    report = tune(working, FAKE_RUN="cpu:slow")
    assert report["best"]["name"] == "GPU" and "are not compared" in report["notes"][0]


def test_free_dimension_is_a_wrong_call_even_with_no_gpu(working):
    models.save(models.absolute(rows="rows"), working)
    done = working.cli("tune", "model.onnx", "--json", FAKE_GPUS=0)
    assert (done.returncode, done.stdout) == (2, "") and "input x [rows, 64]" in done.stderr


def test_problem_of_the_machine_comes_with_its_fix(working):
    report = tune(working, status=1, CUDA_VISIBLE_DEVICES="")
    assert report["problems"][0]["fix"] == ["unset CUDA_VISIBLE_DEVICES"]
    assert (report["results"], report["best"]) == ([], None)


def test_problem_of_the_model(working):
    done = working.cli("tune", "absent.onnx")
    assert done.returncode == 1 and "[bad-model] The model 'absent.onnx' does not" in done.stdout


def test_inputs_that_the_model_refuses(working):
    nodes = [helper.make_node("Reshape", ["x", "shape"], ["y"])]
    model = models.build(nodes, {"x": ("n",)}, {"y": None}, {"shape": numpy.array([2, -1])})
    models.save(model, working)
    [problem] = tune(working, "--shape=3", status=1)["problems"]
    assert problem["message"].startswith("The model fails on the CPU with these inputs.")
