"""Make seeded sequences of calls on sessions, and print what came of each as JSON.

    python sequences.py WAY PROVIDER MODEL SEQUENCES

The way "plain" uses ONNX Runtime alone, and every other way has to print the same. The model takes
a matrix x of floats, and its first output is y.
"""

import copy
import functools
import gc
import json
import pickle
import random
import sys
import threading
import warnings
import weakref

import numpy

import ortboot

WAY, PROVIDER, MODEL, SEQUENCES = sys.argv[1:]
ortboot.preload(strict=False)
import onnxruntime  # noqa: E402

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
DEVICE = "cuda" if PROVIDER == CUDA else "cpu"
STEPS = 40
CLASS = onnxruntime.InferenceSession
METHODS = [name for name in dir(CLASS) if name[0] != "_" and callable(getattr(CLASS, name))]
# The first two differ on purpose. The stand-in libraries leave the last one uninitialised.
IGNORED_KEYS = ("cudnn_conv_algo_search", "enable_cuda_graph", "CUDA_VERSION")


def new_options():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # run_async needs a pool.
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def new_session():
    if WAY == "plain" or WAY.startswith("patch"):
        return CLASS(MODEL, new_options(), list(dict.fromkeys([PROVIDER, CPU])))
    options = {"enable_cuda_graph": True} if WAY == "graphs" else None
    return ortboot.create_session(
        MODEL, DEVICE, provider_options=options, sess_options=new_options()
    )


def comparable(value):
    """Return a result in a form that is equal in both processes if the result is."""
    if isinstance(value, onnxruntime.OrtValue):
        value = value.numpy()
    if isinstance(value, numpy.ndarray):
        return [value.dtype.name, value.shape, value.flags.writeable, value.ravel()[:64].tolist()]
    if isinstance(value, dict):
        return {key: comparable(each) for key, each in value.items() if key not in IGNORED_KEYS}
    if isinstance(value, (list, tuple)):
        return [comparable(each) for each in value]
    if isinstance(value, (str, int, float, type(None))):
        return value
    return [type(value).__name__, str(getattr(value, "name", ""))]


class Steps:
    """Each public method is a kind of step. A session's method that has none is called bare."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._sessions, self._kept_runs, self._kept_values = [new_session()], [], []
        self._bindings, self._flushed = {}, []

    def take(self, name):
        session = self._random.choice(self._sessions)
        if hasattr(self, name):
            return getattr(self, name)(session)
        return getattr(session, name)()

    def run(self, session):
        names = self._random.choice([None, [], ["y"], ("y", "y"), ["absent"]])
        feed = self._random.choice([self._feed, self._feed, self._feed, self._odd_feed])()
        if self._random.random() < 0.2:
            return session.run(input_feed=feed, output_names=names, run_options=self._run_options())
        return session.run(names, feed)

    def run_repeatedly(self, session):
        rows = self._random.choice([1, 2, 3])
        return [session.run(None, self._feed(rows)) for _ in range(4)]

    def run_large_then_small(self, session):
        return [session.run(None, self._feed(rows))[0] for rows in (4096, *[1] * 22)][-3:]

    def run_async(self, session):
        results, is_done = [], threading.Event()

        def callback(outputs, _user_data, error):
            results.append([numpy.array(outputs[0]) if outputs else None, bool(error)])
            is_done.set()

        feed = self._feed()
        session.run_async(None, feed, callback, None)
        assert is_done.wait(30)
        # The pool's thread lets go of the callback later, and must be given the GIL for that.
        threading.Event().wait(0.02)
        return results

    def run_with_ort_values(self, session):
        return session.run_with_ort_values(["y"], {"x": self._value(session)})

    def run_with_ortvaluevector(self, session):
        native = onnxruntime.capi._pybind_state
        feeds, fetches, value = (
            native.OrtValueVector(),
            native.OrtValueVector(),
            self._value(session),
        )
        feeds.push_back(value._get_c_value())
        cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
        session.run_with_ortvaluevector(
            onnxruntime.RunOptions(), ["x"], feeds, ["y"], fetches, [cpu]
        )
        return fetches[0].numpy()

    def io_binding(self, session):
        """Make a new binding, which the next calls of `run_with_iobinding` use."""
        binding = self._random.choice([CLASS.io_binding, onnxruntime.IOBinding, None, None])
        binding = binding(session) if binding else session.io_binding()
        value = self._value(session, rows=2)
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y", self._random.choice([self._device_of(session)] * 3 + ["cpu"]))
        self._bindings[id(session)] = binding, value
        return isinstance(binding, onnxruntime.IOBinding)

    def run_with_iobinding(self, session):
        if id(session) not in self._bindings:
            self.io_binding(session)
        (binding, value), results = self._bindings[id(session)], []
        for _ in range(5):
            change = self._random.choice(["in place"] * 6 + ["value", "address", "host", "output"])
            if change == "in place":
                value.update_inplace(self._feed(2)["x"])
            elif change == "host":
                binding.bind_cpu_input("x", self._feed(2)["x"])
            elif change == "output":
                binding.bind_output("y", self._device_of(session))
            else:
                value = self._value(session, rows=2)
                self._bindings[id(session)] = binding, value
                place = value.device_name(), 0, numpy.float32, value.shape(), value.data_ptr()
                if change == "value":
                    binding.bind_ortvalue_input("x", value)
                else:
                    binding.bind_input("x", *place)
            session.run_with_iobinding(binding)
            results.append(comparable(binding.copy_outputs_to_cpu()))
        return results

    def create_ortvalue_from_shape_and_type(self, session):
        value = session.create_ortvalue_from_shape_and_type(
            [2, 8], numpy.float32, self._device_of(session), 0
        )
        value.update_inplace(self._feed(2)["x"])
        self._kept_values.append(value)

    def read_kept_values(self, _session):
        return self._kept_values

    def set_providers(self, session):
        self._bindings.pop(id(session), None)
        session.set_providers(self._random.choice([[CPU], list(dict.fromkeys([PROVIDER, CPU]))]))
        return [each.get_providers() for each in self._sessions]

    def set_ep_dynamic_options(self, session):
        return session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Default"})

    def set_tuning_results(self, session):
        return session.set_tuning_results([])

    def keep_run(self, session):
        self._kept_runs.append(session.run)

    def call_kept_runs(self, _session):
        return [run(None, self._feed()) for run in self._kept_runs]

    def copy(self, session):
        self._sessions.append(copy.copy(session))

    def deep_copy(self, session):
        return self._random.choice([copy.deepcopy, pickle.dumps])(session)

    def subclass(self, session):
        class Doubling(type(session)):
            def run(self, *arguments, **keywords):
                return [2 * each for each in super().run(*arguments, **keywords)]

        self._sessions.append(Doubling(MODEL, new_options(), session.get_providers()))

    def wrap_the_class(self, session):
        owner = self._random.choice(CLASS.__mro__[:2])
        own, was_there, seen = owner.run, "run" in vars(owner), []

        @functools.wraps(own)
        def wrapper(self, names, feed):
            seen.append(self is session)
            return [each + 1 for each in own(self, names, feed)]

        owner.run = wrapper
        try:
            return self.run_repeatedly(session), seen
        finally:
            del owner.run
            if was_there:
                owner.run = own

    def wrap_the_instance(self, session):
        own = session.run
        session.run = lambda *arguments: [-each for each in own(*arguments)]
        try:
            return self.run_repeatedly(session)
        finally:
            del session.run

    def run_from_a_finaliser(self, session):
        flushed, feed = self._flushed, self._feed(1)

        class Batcher:
            def __del__(self):
                flushed.append(self.session.run(None, feed))

        batcher = Batcher()
        batcher.session, batcher.cycle = copy.copy(session), batcher
        del batcher
        gc.collect(0)
        return flushed

    def delete_one(self, session):
        if len(self._sessions) > 1:
            self._sessions.remove(session)
            self._bindings.pop(id(session), None)

    def _feed(self, rows=None):
        rows = self._random.choice([0, 1, 2, 3]) if rows is None else rows
        values = numpy.random.default_rng(self._random.getrandbits(32)).integers(99, size=(rows, 8))
        return {"x": values.astype("float32")}

    def _odd_feed(self):
        x = self._feed(2)["x"]
        on_the_cpu = onnxruntime.OrtValue.ortvalue_from_numpy(x)
        values = [numpy.asfortranarray(x), x[::-1], x.tolist(), x.astype("int8"), x[0], on_the_cpu]
        return self._random.choice([{}, {"x": x, "more": x}, None, *({"x": v} for v in values)])

    def _run_options(self):
        options = onnxruntime.RunOptions()
        options.terminate = self._random.random() < 0.3
        return options

    def _value(self, session, rows=3):
        x = self._feed(rows)["x"]
        return onnxruntime.OrtValue.ortvalue_from_numpy(x, self._device_of(session), 0)

    def _device_of(self, session):
        return "cuda" if CUDA in session.get_providers() else "cpu"


def outcome_of(steps, name):
    try:
        return comparable(steps.take(name))
    except Exception as error:
        theirs = [kind for kind in type(error).__mro__ if not kind.__module__.startswith("ortboot")]
        return f"raises {theirs[0].__name__}"


def main():
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    gc.disable()
    if WAY.startswith("patch"):
        ortboot.patch(provider_options={"enable_cuda_graph": WAY == "patch with graphs"})
    own_steps = [name for name in vars(Steps) if name[0] != "_" and name not in ("take", *METHODS)]
    names, trace = [*METHODS, *own_steps], []
    for seed in range(int(SEQUENCES)):
        steps, order = Steps(seed), random.Random(-seed)
        runs = ["run", "run_repeatedly", "run_with_iobinding"] * 5
        for name in order.sample([*names, *runs], STEPS):
            trace.append([seed, name, outcome_of(steps, name)])
        natives = [weakref.ref(session._sess) for session in steps._sessions]
        del steps
        trace.append([seed, "delete", [native() is None for native in natives]])
    print("\nTOLD", json.dumps([METHODS, trace]))


main()
