"""The one order of checks, for `create_session`, `patch` and the doctor.

A check returns the problems that it foresees, and raises a Failure for one that it meets. A
session stops at the first. The doctor carries on, so a check passes over what it cannot judge.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Callable, Iterable, NamedTuple

from ortboot._cuda import liveness
from ortboot._data.libraries import DRIVER_NAMES
from ortboot._errors import Problem, log
from ortboot._gpu.target import Gpu, this_python
from ortboot._libraries import compatibility
from ortboot._libraries.plan import Resolution
from ortboot._ort import providers, smoke
from ortboot._process import head_start, libraries, restart
from ortboot._process.device import SmokeRun
from ortboot._process.state import Process

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, SessionOptions


class Examination:
    """One pass through the checks: what it is about, and what it has learnt so far."""

    def __init__(
        self,
        process: Process,
        resolution: Resolution,
        device_id: int,
        sess_options: SessionOptions | None = None,
    ) -> None:
        self.process = process
        self.device_id = device_id
        self.device = process.device(device_id)
        self.sess_options = sess_options
        self.resolution = resolution
        self.target = this_python(resolution.host)
        self.gpus: list[Gpu] = []
        self.ort: Ort | None = None


def _files(exam: Examination) -> Iterable[Problem]:
    return exam.resolution.problems


def _load(exam: Examination) -> Iterable[Problem]:
    exam.resolution = libraries.load(exam.process, exam.resolution)
    return exam.resolution.problems


def _import(exam: Examination) -> Iterable[Problem]:
    exam.ort = providers.import_ort(exam.resolution)
    return restart.problems(exam.process, exam.resolution.ort)


def _driver(exam: Examination) -> Iterable[Problem]:
    if exam.target.system not in DRIVER_NAMES:
        return ()
    head_start.wait_for_driver(exam.process, exam.device_id)
    exam.target = exam.target._replace(driver=exam.process.open_driver())
    return compatibility.driver_problems(exam.resolution, exam.target)


def _gpu(exam: Examination) -> Iterable[Problem]:
    if exam.target.driver is None:
        return ()
    exam.gpus = exam.process.driver_jobs.run("driver", exam.process.driver.start)
    if exam.device_id >= len(exam.gpus):
        return [compatibility.no_such_gpu(exam.device_id, exam.gpus, os.environ)]
    exam.target = exam.target.with_gpus(exam.gpus, exam.device_id)
    return compatibility.gpu_problems(exam.resolution, exam.target)


def _context(exam: Examination) -> Iterable[Problem]:
    driver, device_id = exam.process.driver, exam.device_id
    if exam.target.gpu is None:
        return ()
    if not driver.has_context(device_id):
        exam.process.driver_jobs.run(f"context {device_id}", lambda: driver.context(device_id))
    lost = liveness.problem(driver, device_id)
    return [lost] if lost else []


def _cuda_provider(exam: Examination) -> Iterable[Problem]:
    assert exam.ort is not None
    providers.require_cuda(exam.ort, exam.resolution.ort, exam.device_id)
    log(f"using {exam.target.gpu}")
    return ()


def _smoke_model(exam: Examination) -> Iterable[Problem]:
    device, conv = exam.device, exam.resolution.request.cudnn

    def run() -> None:
        assert exam.ort is not None
        if not device.has_passed(conv=conv, here=True):  # another thread may have got there first
            smoke.run_on_gpu(exam.ort, exam.device_id, conv, exam.sess_options)
            device.smoke_runs.append(SmokeRun(conv=conv, here=True))

    if not device.has_passed(conv=conv, here=True):
        exam.process.gate.alone(run)
    return ()


class Check(NamedTuple):
    doing: str  # completes "A child process died while"
    run: Callable[[Examination], Iterable[Problem]]
    only_if_sound: bool = False  # means nothing unless every check before it has passed


FILES = Check("reading the installed files", _files)
LOAD = Check("loading the libraries", _load)
IMPORT = Check("importing ONNX Runtime", _import)
DRIVER = Check("checking the driver", _driver)
GPU = Check("starting the driver", _gpu)
CONTEXT = Check("starting the GPU", _context)
CUDA_PROVIDER = Check("looking for the CUDA provider", _cuda_provider, only_if_sound=True)
SMOKE_MODEL = Check("running the smoke model", _smoke_model, only_if_sound=True)

OF_THE_MACHINE = (DRIVER, GPU, CONTEXT)  # these need no library loaded
BEFORE_ANY_GPU = (FILES, LOAD, IMPORT, DRIVER)  # these are the same for all
BEFORE_SMOKE_MODEL = (*BEFORE_ANY_GPU, GPU, CONTEXT, CUDA_PROVIDER)
ALL = (*BEFORE_SMOKE_MODEL, SMOKE_MODEL)
