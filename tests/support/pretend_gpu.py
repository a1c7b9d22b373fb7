"""This takes the place of onnxruntime.capi._pybind_state, to make the CPU wheel act as a GPU wheel.

ONNX Runtime's own Python layer, with its fallbacks, stays real, and so does the loading of the
provider. The arithmetic is done on the CPU. FAKE_ORT names a way to misbehave. For
options, placement and error text, use stub_cuda.py, where those are real too.
"""

import ctypes as _ctypes
import os as _os
import sys as _sys
import time as _time
from types import SimpleNamespace as _Namespace

from . import onnxruntime_pybind11_state as _real
from .onnxruntime_pybind11_state import *  # noqa: F403

_FILES = {"TensorrtExecutionProvider": "tensorrt", "CUDAExecutionProvider": "cuda"}
_add_entry = _real.SessionOptions.add_session_config_entry
requests = []  # the providers and options of every session
running = []  # one item for each run in progress


def _fault():
    return _os.environ.get("FAKE_ORT", "")


def _path(provider):
    name = f"libonnxruntime_providers_{_FILES[provider]}.so"
    return _os.path.join(_os.path.dirname(__file__), name)


def _add_unless_against_cpu(options, key, value):
    if key != "session.disable_cpu_ep_fallback" or _fault() == "nodes-on-cpu":
        _add_entry(options, key, value)


def _starts(provider):
    try:
        _ctypes.CDLL(_path(provider))
    except OSError as cause:
        print(f"[E:onnxruntime:Default] Failed to load library: {cause}", file=_sys.stderr)
        return False
    status = _ctypes.CDLL("libcuda.so.1").cuInit(0)
    if status:
        raise RuntimeError(f"CUDA failure {status}: from the stand-in")
    if _fault().startswith("raise:"):
        raise RuntimeError(_fault()[len("raise:") :])
    if _fault().startswith("log:"):
        print(
            f"\033[1;31m[E:onnxruntime:Default] {_fault()[len('log:') :]}\033[m", file=_sys.stderr
        )
        return False
    if _fault() == "capture" and running:
        print("[E:onnxruntime:Default] CUDA failure 900", file=_sys.stderr)
        return False
    if _fault() == f"drop-{_FILES[provider]}":
        print("[E:onnxruntime:Default] the stand-in's reason", file=_sys.stderr)
        return False
    return True


def get_available_providers():
    offered = [name for name in _FILES if _os.path.exists(_path(name)) and _fault() != "cpu-build"]
    return [*offered, "CPUExecutionProvider"]


def register_tensorrt_plugins_as_custom_ops(session_options, provider_options):
    pass


class InferenceSession:
    def __init__(self, *arguments):
        self._cpu = _real.InferenceSession(*arguments)

    def __getattr__(self, name):
        return getattr(self._cpu, name)

    def initialize_session(self, providers, options, *more):
        requests.append(dict(zip(providers, options)))
        asked = [(name, given) for name, given in zip(providers, options) if name in _FILES]
        self._gpu = {name: {"device_id": "0", **given} for name, given in asked if _starts(name)}
        if _fault() == "forget-options":
            for given in self._gpu.values():
                given.update(device_id="0", gpu_mem_limit=str(2**64 - 1))
        self._cpu.initialize_session([], [], *more)

    @property
    def input_meminfos(self):
        return [_Namespace(name="Cuda" if self._gpu else "Cpu") for _ in self._cpu.inputs_meta]

    @property
    def output_meminfos(self):
        return [_Namespace(name="Cuda" if self._gpu else "Cpu") for _ in self._cpu.outputs_meta]

    def get_providers(self):
        return [*self._gpu, "CPUExecutionProvider"]

    def get_provider_options(self):
        return {**self._gpu, "CPUExecutionProvider": {}}

    def get_provider_graph_assignment_info(self):
        parts = self._cpu.get_provider_graph_assignment_info()
        name = self.get_providers()[-1 if _fault() == "assigned-to-cpu" else 0]
        return [_Namespace(ep_name=name, get_nodes=part.get_nodes) for part in parts]

    def _fault_in_run(self):
        """Return how this run misbehaves.

        FAKE_RUN="cpu:slow gpu:wrong use_tf32=0:" gives faults to the sessions of a device or an
        option. The last entry that matches counts, and none applies to the smoke model.
        """
        fault = _fault() if self._gpu else ""
        options = self._gpu.get("CUDAExecutionProvider", {}).items()
        marks = ["gpu" if self._gpu else "cpu", *(f"{name}={value}" for name, value in options)]
        for entry in _os.environ.get("FAKE_RUN", "").split():
            mark, _, its_fault = entry.partition(":")
            if mark in marks and self._cpu.model_meta.graph_name != "ortboot-smoke":
                fault = its_fault
        return fault

    def run(self, *arguments):
        fault = self._fault_in_run()
        if fault == "abort":
            print("Could not load library libcudnn_cnn_infer.so.8", file=_sys.stderr, flush=True)
            _os.abort()
        if fault == "killed":
            _os.kill(_os.getpid(), 9)
        running.append(self)
        _time.sleep({"hang": 600, "capture": 0.2, "slow": 0.05}.get(fault, 0))
        running.pop()
        factor = {"wrong": 1.1, "nan": float("nan")}.get(fault, 1)
        return [output * factor for output in self._cpu.run(*arguments)]


_real.SessionOptions.add_session_config_entry = _add_unless_against_cpu
if _fault() == "crash-on-import":
    _ctypes.string_at(0)
if _fault() == "start-daemon":
    _os.spawnlp(_os.P_NOWAIT, "sleep", "sleep", "20")
if _fault() == "executable-stack":
    raise ImportError(
        f"{_real.__file__}: cannot enable executable stack as shared object requires: "
        "Invalid argument",
        path=_real.__file__,
    )
if _fault() == "old-glibc":
    raise ImportError("/lib/libm.so.6: version `GLIBC_2.29' not found")
