"""Proving a GPU in a child process, so that this one neither crashes nor starts CUDA."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Iterable, NamedTuple

from ortboot._cuda import liveness
from ortboot._data.libraries import family_of
from ortboot._data.statuses import DEVICE_UNAVAILABLE
from ortboot._errors import Failure, Problem, log
from ortboot._libraries.plan import LibraryRequest
from ortboot._ort import smoke
from ortboot._ort.stderr import with_logged_reason
from ortboot._process import child, choice, libraries, restart, sessions, state
from ortboot._process.device import Refusal, SmokeRun
from ortboot._process.interrupts import undisturbed
from ortboot._process.jobs import time_limit
from ortboot._system import modules, ort_install

if TYPE_CHECKING:
    from ortboot._gpu.devices import Device
    from ortboot._process.state import Process

EXCLUSIVE_GPU = "checking in this process, as the child found the GPU in exclusive use"


class SmokeTask(NamedTuple):
    libraries: LibraryRequest
    device_id: int


def require_available(process: Process, device_id: int) -> None:
    """Raises the reason why the smoke model does not run there."""
    time_limit()  # a bad one is reported whether or not this call needs it
    device, request = process.device(device_id), LibraryRequest()
    problems = undisturbed(process, lambda: problems_of_this_process(process, device_id))
    if problems:
        raise Failure(problems[0])
    with device.asking:
        if device.has_passed(conv=True, here=False):
            return
        packages = undisturbed(process, lambda: modules.metadata_folders(process.host()))
        if device.refusal and device.refusal.packages == packages:
            raise Failure(device.refusal.problem)
        # This is not remembered, as a preload with search_paths may yet cure it.
        task = _task(process, request, device_id)
        try:
            if undisturbed(process, process.driver.is_in_use) or not _passes(process, task):
                sessions.prove(process, request, device_id, sess_options=None)
        except Failure as failure:
            if not failure.problem.transient:
                device.refusal = Refusal(failure.problem, packages)
            raise


def problems_of_this_process(process: Process, device_id: int) -> list[Problem]:
    """What keeps this process from the GPU, and would not keep a child."""
    driver = process.driver
    if not driver.is_forked():
        process.driver_jobs.wait()
    lost = liveness.problem(driver, device_id)
    if lost:
        return [lost]
    if not modules.imported_version("onnxruntime"):
        return []
    return list(restart.problems(process, ort_install.installed(process.host())))


def prove_in_child(process: Process, request: LibraryRequest, device: Device) -> None:
    """Raises the child's problem. Where no child can tell, it is left to the usual checks."""
    if choice.settled(process, device) is None:  # the files' problems come before the driver's
        undisturbed(process, lambda: _require_sound_files(process, request))
    device_id = choice.number_of(process, device)
    if not process.device(device_id).has_passed(conv=request.cudnn, here=False):
        _passes(process, _task(process, request, device_id))


def cpu_works_in_child(process: Process, request: LibraryRequest) -> bool:
    """Whether what a CPU session loads is safe to load. True if no child can tell."""
    request = undisturbed(process, lambda: with_the_same_libraries(process, request))
    outcome = child.run(_run_smoke_model_on_cpu, request)
    return outcome is None or outcome.crash is None


def with_the_same_libraries(process: Process, request: LibraryRequest) -> LibraryRequest:
    """For a child, which is to look first where this process got its NVIDIA libraries."""
    paths = [path for path in process.loader.loaded() if family_of(os.path.basename(path))]
    folders = tuple(dict.fromkeys(os.path.dirname(path) for path in paths))
    return request._replace(search_paths=folders + request.search_paths)


def found_the_gpu_taken(problems: Iterable[Problem]) -> bool:
    """A GPU in exclusive mode serves one process, which may well be the child's parent."""
    return any(problem.driver_status == DEVICE_UNAVAILABLE for problem in problems)


def _task(process: Process, request: LibraryRequest, device_id: int) -> SmokeTask:
    """Raises a problem of the files, which takes no child to find."""

    def prepare() -> SmokeTask:
        _require_sound_files(process, request)
        return SmokeTask(with_the_same_libraries(process, request), device_id)

    return undisturbed(process, prepare)


def _require_sound_files(process: Process, request: LibraryRequest) -> None:
    problems = libraries.loaded_or_resolved(process, request).problems
    if problems:
        raise Failure(problems[0])


def _passes(process: Process, task: SmokeTask) -> bool:
    """False if no child can be had or the GPU may be ours alone. Raises any other failure."""
    outcome = child.run(_run_smoke_model, task)
    if outcome is None:
        return False
    if outcome.crash:
        process.child_has_crashed |= outcome.crash.code == "crashed"
        raise Failure(outcome.crash)
    failure = outcome.result
    if failure is None:
        run = SmokeRun(conv=task.libraries.cudnn, here=False)
        process.device(task.device_id).smoke_runs.append(run)
        return True
    if found_the_gpu_taken([failure.problem]):
        log(EXCLUSIVE_GPU)
        return False
    raise Failure(with_logged_reason(failure.problem, outcome.stderr), failure.target)


def _run_smoke_model(task: SmokeTask, send: child.Send[Failure | None]) -> Failure | None:
    send(f"running the smoke model on GPU {task.device_id}", None)
    try:
        sessions.prove(state.current(), task.libraries, task.device_id, sess_options=None)
    except Failure as failure:
        return failure
    return None


def _run_smoke_model_on_cpu(request: LibraryRequest, send: child.Send[None]) -> None:
    send("running the smoke model on the CPU", None)
    try:
        smoke.run_on_cpu(sessions.import_for_the_cpu(state.current(), request))
    except Failure:
        pass  # which the parent can safely meet for itself
