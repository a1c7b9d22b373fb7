"""Proving a GPU in a child process, so that this one neither crashes nor starts CUDA."""

from __future__ import annotations

import os
from typing import Iterable, NamedTuple

from ortboot._cuda.driver_problems import DEVICE_UNAVAILABLE
from ortboot._facts.libraries import family_of
from ortboot._log import log
from ortboot._ort.failures import with_logged_reason
from ortboot._plan.resolution import LibraryRequest
from ortboot._problem import Failure, Problem
from ortboot._process import child, libraries, sessions, state
from ortboot._process.device import SmokeRun
from ortboot._process.state import Process

EXCLUSIVE_GPU = "checking in this process, as the child found the GPU in exclusive use"


class SmokeTask(NamedTuple):
    libraries: LibraryRequest
    device_id: int


def is_available(process: Process, device_id: int) -> bool:
    """Raises the problem when it is first found, and returns False from then on."""
    if process.driver.is_forked():
        return False
    device, request = process.device(device_id), LibraryRequest()
    with device.asking:
        if device.has_passed(conv=True, here=False):
            return True
        if device.has_failed():
            return False
        # This is not remembered, as a preload with search_paths may yet cure it.
        _require_sound_files(process, request)
        here = process.driver.is_in_use()
        try:
            if here or not _passes_in_child(process, request, device_id):
                sessions.prove(process, request, device_id, sess_options=None)
        except Failure:
            device.smoke_runs.append(SmokeRun(passed=False, conv=True, here=here))
            raise
        return True


def prove_in_child(process: Process, request: LibraryRequest, device_id: int) -> None:
    """Raises the child's problem. Where no child can tell, it is left to the usual checks."""
    if not process.device(device_id).has_passed(conv=request.cudnn, here=False):
        _require_sound_files(process, request)
        _passes_in_child(process, request, device_id)


def loaded_folders(process: Process) -> tuple[str, ...]:
    """Where this process got its NVIDIA libraries, so that a child can take the same."""
    paths = [path for path in process.loader.loaded() if family_of(os.path.basename(path))]
    return tuple(dict.fromkeys(os.path.dirname(path) for path in paths))


def found_the_gpu_taken(problems: Iterable[Problem]) -> bool:
    """A GPU in exclusive mode serves one process, which may well be the child's parent."""
    return any(problem.driver_status == DEVICE_UNAVAILABLE for problem in problems)


def _require_sound_files(process: Process, request: LibraryRequest) -> None:
    problems = libraries.loaded_or_resolved(process, request).problems
    if problems:
        raise Failure(problems[0])


def _passes_in_child(process: Process, request: LibraryRequest, device_id: int) -> bool:
    """False if no child can be had or the GPU is ours alone. Raises any other failure."""
    search_paths = loaded_folders(process) + request.search_paths
    task = SmokeTask(request._replace(search_paths=search_paths), device_id)
    outcome = child.run(_run_smoke_model, task)
    if outcome is None:
        return False
    if outcome.crash:
        raise Failure(outcome.crash)
    failure = outcome.result
    if failure is None:
        run = SmokeRun(passed=True, conv=request.cudnn, here=False)
        process.device(device_id).smoke_runs.append(run)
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
