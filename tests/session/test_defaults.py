"""What a session gets unasked, and what it says, from released CUDA providers."""

import os
import resource
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
from onnx import helper
from support import models
from support.inside import attempt
from support.running import save_as_ort, watch

import ortboot

pytestmark = pytest.mark.provider
newest = pytest.mark.parametrize("release", ["1.32.0"], indirect=True)
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def created(model="model.onnx", sess_options=None, **options):
    """Return a session from create_session."""
    return ortboot.create_session(model, sess_options=sess_options, provider_options=options)


def constructed(model="model.onnx", sess_options=None, **options):
    """Return a session from ONNX Runtime's own constructor, which the caller has patched."""
    import onnxruntime

    return onnxruntime.InferenceSession(model, sess_options, [(CUDA, options)])


def moved(model="model.onnx", sess_options=None, **options):
    """Return a session that a patched set_providers has moved from the CPU."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, sess_options, [CPU])
    session.set_providers([(CUDA, options)])
    return session


def warnings_of(function, *arguments, **keywords):
    """Call a function, and return the category, file and text of each of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **keywords)
    return [[each.category.__name__, each.filename, str(each.message)] for each in caught]


def test_search_is_heuristic_unless_the_caller_chose(provider):
    def program():
        ortboot.patch()
        choices = [{}, {"cudnn_conv_algo_search": "exhaustive"}, {"CUDNN_CONV_ALGO_SEARCH": 2}]
        searches = []
        for make in (created, constructed, moved):
            seen = [make(**options).get_provider_options()[CUDA] for options in choices]
            searches.append([options["cudnn_conv_algo_search"] for options in seen])
        return searches, [ortboot.provider_options(), ortboot.providers()]

    searches, helpers = provider.run(program)
    assert searches == [["HEURISTIC", "EXHAUSTIVE", "DEFAULT"]] * 3
    assert helpers == [{"device_id": "0"}, [CUDA, CPU]]


def test_healthy_session_prints_nothing(provider):
    def program():
        ortboot.patch()
        for make in (created, constructed, moved):
            make()
        sys.exit()  # A result would be printed.

    models.save(models.with_shape_arithmetic(), provider)
    done = provider.command(provider.python, provider.script(program))
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@newest
def test_caller_may_still_forbid_the_cpu(provider):
    half = models.save(models.half_on_the_cpu(), provider, "half.onnx")

    def program():
        ortboot.patch()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return attempt(created, "model.onnx", options), attempt(created, half, options)

    whole, refused = provider.run(program)
    assert whole is None and refused["code"] == "cpu-fallback"


@newest
def test_one_warning_for_heavy_nodes_on_the_cpu(provider):
    def program():
        ortboot.patch()
        import onnxruntime

        return [
            warnings_of(make, "model.onnx", options)
            for options in (None, onnxruntime.SessionOptions())
            for make in (created, constructed, created)
        ]

    models.save(models.pooling(opset=22), provider)
    for [(category, file, message)] in provider.run(program):
        assert (category, file) == ("SlowModelWarning", __file__)
        assert "'model.onnx' has heavy nodes on the CPU (MaxPool 1)" in message


@newest
def test_light_nodes_are_warned_of_only_if_they_are_all(provider):
    determinant = helper.make_node("Det", ["x"], ["y"])
    absolute = helper.make_node("Abs", ["y"], ["z"])
    models.save(models.build([determinant], {"x": (4, 4)}, {"y": ()}), provider, "all.onnx")
    models.save(models.build([determinant, absolute], {"x": (4, 4)}, {"z": ()}), provider)
    every, some = provider.run(lambda: [warnings_of(created, "all.onnx"), warnings_of(created)])
    [(_, _, message)] = every
    assert "every node on the CPU" in message and some == []


@newest
def test_ort_format_is_warned_of_as_onnx_is(provider):
    def program():
        paths = [save_as_ort(f"{name}.onnx") for name in ("det", "pool", "model")]
        paths.append(save_as_ort("copies.onnx", [CUDA, CPU]))
        ortboot.patch()
        found = [warnings_of(created, path) for path in paths]
        found.append(warnings_of(constructed, Path("pool.ort").read_bytes()))
        tempfile.tempdir = "absent"
        found.append(warnings_of(created, "pool.ort"))
        return [" ".join(message for _, _, message in each) for each in found]

    models.save(models.one_node("Det", {"x": ("FLOAT", (4, 4))}), provider, "det.onnx")
    models.save(models.with_shape_arithmetic(), provider)
    for name in ("pool.onnx", "copies.onnx"):
        models.save(models.pooling(opset=22), provider, name)
    det, pool, harmless, with_copies, from_bytes, without_a_folder = provider.run(program)
    assert "'det.ort' has every node on the CPU" in det
    assert all("(MaxPool 1)" in each for each in (pool, from_bytes, with_copies, without_a_folder))
    assert harmless == ""


def is_loaded_as_onnx(make, *arguments):
    """Return whether the session that a function makes has had its .ort model converted."""
    messages, _ = watch()
    make(*arguments)
    return any("loaded as ONNX" in message for message in messages)


def test_ort_format_is_loaded_as_onnx_only_if_it_lacks_copies(provider):
    def program():
        paths = [save_as_ort(f"{name}.onnx") for name in ("half", "model")]
        paths.append(save_as_ort("copies.onnx", [CUDA, CPU]))
        ortboot.patch()
        assert created("half.ort")._model_path == "half.ort"
        found = [is_loaded_as_onnx(make, path) for make in (created, constructed) for path in paths]
        return [*found, is_loaded_as_onnx(moved, "half.ort")]

    models.save(models.with_shape_arithmetic(), provider)
    for name in ("half.onnx", "copies.onnx"):
        models.save(models.half_on_the_cpu(), provider, name)
    assert provider.run(program) == [True, False, False] * 2 + [True]


@newest
def test_ort_format_is_tried_whatever_stands_in_the_way(provider):
    def program():
        Path(save_as_ort("model.onnx")).rename("model.bin")
        content = Path("model.bin").read_bytes()
        import onnxruntime

        options, key = onnxruntime.SessionOptions(), "session.load_model_format"
        options.add_session_config_entry(key, "ORT")
        found = [is_loaded_as_onnx(created, model, options) for model in ("model.bin", content)]
        assert (options.get_session_config_entry(key), options.optimized_model_filepath) == (
            "ORT",
            "",
        )

        on_cpu = ortboot.create_session(content, "cpu")
        found.append(is_loaded_as_onnx(on_cpu.set_providers, [CUDA, CPU]))
        tempfile.tempdir = "absent"
        found.append(is_loaded_as_onnx(created, content))
        os.environ["STUB_FAIL"] = "cudaDeviceSynchronize 900 1"
        return [*found, is_loaded_as_onnx(created, content)]

    models.save(models.half_on_the_cpu(), provider)
    assert provider.run(program) == [True] * 5


@newest
def test_ort_format_that_cannot_be_tried_is_refused(provider):
    def program():
        path = save_as_ort("model.onnx")
        Path("half.ort").write_bytes(Path(path).read_bytes()[:200])
        assert attempt(created, "half.ort")["code"] == "bad-model"

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))  # No file can grow.
        error = attempt(created, path)
        os.environ["ORTBOOT_IGNORE"] = "session-failed"
        return error, [text for _, _, text in warnings_of(created, path)]

    models.save(models.half_on_the_cpu(), provider)
    error, [waiver] = provider.run(program)
    assert error["code"] == "session-failed" and "Use the .onnx file" in error["text"]
    assert waiver.startswith("ORTBOOT_IGNORE waives")


@newest
def test_caller_may_turn_the_record_off(provider):
    def program():
        ortboot.patch()
        import onnxruntime

        options, key = onnxruntime.SessionOptions(), "session.record_ep_graph_assignment_info"
        options.add_session_config_entry(key, "0")
        return warnings_of(created, "model.onnx", options), options.get_session_config_entry(key)

    models.save(models.pooling(opset=22), provider)
    assert provider.run(program) == [[], "0"]


@pytest.mark.parametrize("release", ["1.20.2"], indirect=True)
def test_no_warning_where_onnx_runtime_keeps_no_record(provider):
    models.save(models.half_on_the_cpu(), provider)
    assert provider.run(lambda: warnings_of(created)) == []


@newest
def test_fallback_is_not_also_called_slow(provider):
    def program():
        ortboot.patch()
        return warnings_of(ortboot.create_session, "model.onnx", 9, fallback="cpu")

    assert [category for category, _, _ in provider.run(program)] == ["FallbackWarning"]
