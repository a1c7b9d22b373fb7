"""Streams, CUDA graphs and the advice on slow models, on a real GPU. Nothing here judges a time."""

import json
import re

import pytest
from support import machine, models

pytestmark = pytest.mark.gpu
TENSORS_FROM_TORCH = """
import numpy, torch
x, y = torch.zeros(1, 64, device="cuda"), torch.zeros(1, 64, device="cuda")
def wrong_results(session):
    binding, wrong = session.io_binding(), 0
    binding.bind_input("x", "cuda", 0, numpy.float32, (1, 64), x.data_ptr())
    binding.bind_output("y", "cuda", 0, numpy.float32, (1, 64), y.data_ptr())
    session.run_with_iobinding(binding)
    for value in range(1, 11):
        torch.cuda._sleep(10**8)  # cycles, so that x is written long after the call below
        x.fill_(-value)
        session.run_with_iobinding(binding)
        wrong += y[0, 0].item() != value
    return wrong
def on(stream):
    return ortboot.create_session("model.onnx", provider_options={"user_compute_stream": stream})
"""
MATCHES_A_PLAIN_SESSION = """
import numpy
plain, distances = ortboot.create_session({model!r}), []
for seed in range(4):
    feed = {{"x": numpy.random.default_rng(seed).random(plain.get_inputs()[0].shape, "float32")}}
    [ours], [theirs] = run(feed), plain.run(None, feed)
    distances.append(float(abs(ours - theirs).max() / abs(theirs).max()))
tell(distances)
"""


def test_torchs_streams_are_shared(gpu):
    models.save(models.absolute(), gpu)
    alone, *shared = gpu.run(f"""{TENSORS_FROM_TORCH}
sessions = [ortboot.create_session("model.onnx"), on(0), on(torch.cuda.current_stream())]
counts = list(map(wrong_results, sessions))
with torch.cuda.stream(torch.cuda.Stream()):
    tell([*counts, wrong_results(on(torch.cuda.current_stream()))])
""")
    assert alone > 0 and shared == [0, 0, 0]


def test_cupys_stream_outlives_its_name(gpu):
    pytest.importorskip("cupy")
    models.save(models.absolute(), gpu)
    assert (
        gpu.run("""
        import cupy, gc, numpy
        options = {"user_compute_stream": cupy.cuda.Stream(non_blocking=True)}
        session = ortboot.create_session("model.onnx", provider_options=options)
        del options; gc.collect()
        [y] = session.run(None, {"x": numpy.full((1, 64), -2, "float32")})
        del session
        tell(y.sum().item())
    """)
        == 128
    )


def test_cuda_graph_recipe(gpu):
    page = (machine.REPO / "docs" / "recipes.md").read_text(encoding="utf-8")
    [recipe] = re.findall(r"^# graph.py\n(.*?)^```", page, re.M | re.S)
    model = models.save(models.pooling(opset=17), gpu)
    assert max(gpu.run(recipe + MATCHES_A_PLAIN_SESSION.format(model=model))) < 1e-5


def test_healthy_sessions_print_nothing(gpu, exported):
    paths = [
        *map(exported, ("resnet50", "encoder")),
        models.save(models.with_shape_arithmetic(), gpu),
    ]
    done = gpu.command(gpu.python, gpu.script(f"list(map(ortboot.create_session, {paths}))"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_opset_22(gpu):
    report = gpu.doctor(models.save(models.pooling(opset=22), gpu))
    [costly] = [each for each in report["cpu_operators"] if each["costly"]]
    assert (costly["operator"], costly["cause"], costly["newest_opset"]) == ("MaxPool", "opset", 21)
    assert gpu.cli("doctor", "--strict", "model.onnx").returncode == 1
    assert gpu.cli("doctor", "--strict", models.save(models.pooling(opset=21), gpu)).returncode == 0


def test_quantised_encoder(gpu, exported):
    path = exported("encoder-int8")
    costly = [each for each in gpu.doctor(path)["cpu_operators"] if each["costly"]]
    assert {each["cause"] for each in costly} == {"quantisation"}
    done = gpu.command(gpu.python, gpu.script(f"ortboot.create_session({path!r})"))
    assert done.stderr.count("SlowModelWarning") == 1


def test_free_width(gpu, exported):
    report = gpu.doctor(exported("mobilenet-wide"))
    assert report["ok"] and not any(each["costly"] for each in report["cpu_operators"])
    assert any("free dimensions, from x [1, 3, 48, width]" in note for note in report["notes"])


def test_every_call_that_tune_prints_works(gpu):
    free = models.save(models.pooling(opset=17, width="width"), gpu, "free.onnx")
    model = models.save(models.pooling(opset=17), gpu)
    gpu.wrapper = ()
    results = json.loads(gpu.cli("tune", free, "--shape=1,32,64,64", "--json").stdout)["results"]
    assert len(results) == 7 and all(result["ok"] for result in results), results
    for result in results:
        plain_run = "def run(feed): return session.run(None, feed)\n"
        code = plain_run + result["call"] + MATCHES_A_PLAIN_SESSION.format(model=model)
        assert max(gpu.run(code)) < 0.01, result["name"]
