"""Programs that treat a session as any Python object, and so must fare as on plain ONNX Runtime."""

import inspect
import os
import sys

import numpy
import pytest
from onnx import TensorProto, helper
from support import models
from support.running import free_mib, rows

import ortboot

pytestmark = pytest.mark.provider

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
WAYS = ("plain", "create_session", "graphs", "patch")


def make(model):
    """Return a session on CUDA, in the way that the variable WAY names."""
    way = os.environ["WAY"]
    if way in ("create_session", "graphs"):
        return ortboot.create_session(
            model, provider_options={"enable_cuda_graph": way == "graphs"}
        )
    ortboot.patch() if way == "patch" else ortboot.preload()
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=[CUDA, CPU])


def result_in_every_way(environment, program):
    plain, *ours = (environment.run(program, WAY=way) for way in WAYS)
    assert ours == [plain] * len(ours)
    return plain


def test_text_model_runs_only_on_the_callers_inputs(copying):
    def program():
        session, ids = make("model.onnx"), numpy.ones((8, 512), "int64")
        values = [ids, sys.modules["onnxruntime"].OrtValue.ortvalue_from_numpy(ids)]
        return [session.run(["y"], {"ids": each, "mask": each})[0].tolist() for each in values]

    nodes = [helper.make_node("Identity", [name], [f"{name}_again"]) for name in ("ids", "mask")]
    nodes.append(helper.make_node("Multinomial", ["p"], ["y"], seed=1.0, sample_size=8, dtype=7))
    inputs = dict.fromkeys(("ids", "mask"), ("texts", "tokens"))
    outputs = dict.fromkeys(("y", "ids_again", "mask_again"))
    model = models.build(nodes, inputs, outputs, {"p": numpy.zeros((1, 100), "float32")})
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.elem_type = TensorProto.INT64
    models.save(model, copying)
    first, second = result_in_every_way(copying, program)
    assert first != second


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_in_a_cycle, small_runs", [(False, 1), (True, 3), (False, 19)])
def test_last_batch_is_run_as_python_exits(copying, way, is_in_a_cycle, small_runs):
    """That run is due for a capture, a replay or a release."""

    def program():
        class Batcher:
            def __del__(self, write=os.write):
                write(1, b"flushed %d" % self.session.run(None, self.waiting)[0].item())

        sys.modules["__main__"].batcher = batcher = Batcher()
        batcher.session, batcher.waiting = make("model.onnx"), rows(1, value=7)
        batcher.cycle = batcher if is_in_a_cycle else None
        for count in (4096, *[1] * small_runs):
            batcher.session.run(None, rows(count))

    done = copying.command(copying.python, copying.script(program), WAY=way)
    assert done.returncode == 0 and done.stdout.endswith("flushed 7"), done.stderr


def test_kept_run_follows_set_providers_and_keeps_no_memory(copying):
    def program():
        ortboot.create_session("wide.onnx").run(None, rows(1))
        before, session = free_mib(), make("wide.onnx")
        run = session.run
        run(None, rows(2**14))
        session.set_providers([CPU])
        return run(None, rows(1))[0].item(), before - free_mib()

    assert result_in_every_way(copying, program) == [4097, 0]


def test_default_outputs_follow_the_sessions_own_list(copying):
    def program():
        session, feed = make("model.onnx"), {"a": rows(1)["x"], "b": rows(1, value=2)["x"]}
        before = [[each.item() for each in session.run(None, feed)] for _ in range(4)]
        session.get_outputs().sort(key=lambda each: each.name)
        return before, [[each.item() for each in session.run(None, feed)] for _ in range(4)]

    nodes = [helper.make_node("Flatten", [x], [y]) for x, y in ("az", "by")]
    model = models.build(nodes, dict.fromkeys("ab", (1, 1)), dict.fromkeys("zy", (1, 1)))
    model.graph.output.append(model.graph.output[0])
    models.save(model, copying)
    assert result_in_every_way(copying, program) == [[[1, 2, 1]] * 4, [[2, 1, 1]] * 4]


def test_feed_may_be_a_dict_whose_keys_are_a_list(copying):
    def program():
        class Feed(dict):
            def keys(self):
                return list(self)

        session = make("model.onnx")
        return [session.run(None, Feed(rows(1, value=value)))[0].item() for value in range(4)]

    assert result_in_every_way(copying, program) == [0, 1, 2, 3]


def test_wrapper_on_the_class_gets_keywords_as_keywords(copying):
    def program():
        session, plain_class = make("model.onnx"), sys.modules["onnxruntime"].InferenceSession
        plain_class.run = lambda _, *given, **named: [len(given), *named]
        return session.run(None, run_options=None, input_feed=rows(1))

    assert result_in_every_way(copying, program) == [1, "run_options", "input_feed"]


@pytest.mark.parametrize("way", WAYS)
def test_providers_can_be_set_as_python_exits(copying, way):
    def program():
        class Mover:
            def __del__(self, write=os.write, cuda=CUDA):
                self.session.set_providers([cuda])
                write(1, self.session.get_providers()[0].encode())

        sys.modules["__main__"].mover = mover = Mover()
        mover.session = make("model.onnx")

    done = copying.command(copying.python, copying.script(program), WAY=way)
    assert done.returncode == 0 and done.stdout.endswith(CUDA), done.stderr


def test_methods_show_orts_parameters(copying):
    def program():
        session = make("model.onnx")
        names = [name for name in dir(session) if name[0] != "_"]
        return {name: str(inspect.signature(getattr(session, name))) for name in names}

    assert "input_feed" in result_in_every_way(copying, program)["run"]


def test_under_patch_a_wrapper_on_the_class_is_called_once(copying):
    def program():
        make("model.onnx")
        plain_class = sys.modules["onnxruntime"].InferenceSession
        own = plain_class.run
        plain_class.run = lambda *given: [2 * each for each in own(*given)]

        class Theirs(plain_class):
            def run(self, *given):
                return super().run(*given)

        sessions = Theirs("model.onnx", providers=[CUDA]), ortboot.create_session("model.onnx")
        return [session.run(None, rows(1))[0].item() for session in sessions]

    assert result_in_every_way(copying, program) == [2, 2]
