"""What a session gets unasked, and what it says, from released CUDA providers."""

import pytest
from onnx import helper
from support import models

pytestmark = pytest.mark.provider
newest = pytest.mark.parametrize("release", ["1.32.0"], indirect=True)
CUDA = "CUDAExecutionProvider"
WAYS = f"""
ortboot.patch()
import onnxruntime
def ours(model="model.onnx", sess_options=None, **options):
    return ortboot.create_session(model, sess_options=sess_options, provider_options=options)
def patched(model="model.onnx", sess_options=None, **options):
    return onnxruntime.InferenceSession(model, sess_options, [("{CUDA}", options)])
def moved(model="model.onnx", sess_options=None, **options):
    session = onnxruntime.InferenceSession(model, sess_options, ["CPUExecutionProvider"])
    session.set_providers([("{CUDA}", options)])
    return session
def warned(make, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make(*arguments)
    return [[each.category.__name__, os.path.basename(each.filename), str(each.message)]
            for each in caught]
"""


def test_search_is_heuristic_from_1_20_unless_the_caller_chose(provider, release):
    searches, helpers = provider.run(f"""{WAYS}
choices = [{{}}, {{"cudnn_conv_algo_search": "exhaustive"}}, {{"CUDNN_CONV_ALGO_SEARCH": 2}}]
tell([[[make(**options).get_provider_options()["{CUDA}"]["cudnn_conv_algo_search"]
        for options in choices] for make in (ours, patched, moved)],
      [ortboot.provider_options(), ortboot.providers()]])
""")
    default = "EXHAUSTIVE" if release == "1.15.1" else "HEURISTIC"
    assert searches == [[default, "EXHAUSTIVE", "DEFAULT"]] * 3
    assert helpers == [{"device_id": "0"}, [CUDA, "CPUExecutionProvider"]]


def test_healthy_session_prints_nothing(provider):
    models.save(models.with_shape_arithmetic(), provider)
    done = provider.command(provider.python, provider.script(WAYS + "ours(), patched(), moved()"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@newest
def test_caller_may_still_forbid_the_cpu(provider):
    half = models.save(models.half_on_the_cpu(), provider, "half.onnx")
    whole, refused = provider.run(f"""{WAYS}
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
tell([attempt(ours, "model.onnx", options), attempt(ours, {half!r}, options)])
""")
    assert whole is None and refused["code"] == "cpu-fallback"


@newest
@pytest.mark.parametrize("options", ["None", "onnxruntime.SessionOptions()"])
def test_one_warning_for_heavy_nodes_on_the_cpu(provider, options):
    models.save(models.pooling(opset=22), provider)
    results = provider.run(f"""{WAYS}
options = {options}
tell([warned(make, "model.onnx", options) for make in (ours, patched, ours)])
""")
    for [(category, file, message)] in results:
        assert (category, file) == ("SlowModelWarning", "script.py")
        assert "'model.onnx' has heavy nodes on the CPU (MaxPool 1)" in message


@newest
def test_light_nodes_are_warned_of_only_if_they_are_all(provider):
    determinant, absolute = (
        helper.make_node("Det", ["x"], ["y"]),
        helper.make_node("Abs", ["y"], ["z"]),
    )
    models.save(models.build([determinant], {"x": (4, 4)}, {"y": ()}), provider, "all.onnx")
    models.save(models.build([determinant, absolute], {"x": (4, 4)}, {"z": ()}), provider)
    [(_, _, message)], some = provider.run(WAYS + "tell([warned(ours, 'all.onnx'), warned(ours)])")
    assert "every node on the CPU" in message and some == []


@newest
def test_caller_may_turn_the_record_off(provider):
    models.save(models.pooling(opset=22), provider)
    assert provider.run(f"""{WAYS}
options, key = onnxruntime.SessionOptions(), "session.record_ep_graph_assignment_info"
options.add_session_config_entry(key, "0")
tell([warned(ours, "model.onnx", options), options.get_session_config_entry(key)])
""") == [[], "0"]


@pytest.mark.parametrize("release", ["1.20.2"], indirect=True)
def test_no_warning_where_onnx_runtime_keeps_no_record(provider):
    models.save(models.half_on_the_cpu(), provider)
    assert provider.run(WAYS + "tell(warned(ours))") == []


@newest
def test_fallback_is_not_also_called_slow(provider):
    code = "tell(warned(lambda: ortboot.create_session('model.onnx', 9, fallback='cpu')))"
    assert [category for category, _, _ in provider.run(WAYS + code)] == ["FallbackWarning"]
