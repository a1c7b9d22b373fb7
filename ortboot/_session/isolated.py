"""Validating a GPU in a child process, so that this one neither crashes nor starts CUDA."""

from __future__ import annotations

import os
from typing import Iterable

from ortboot._data.libraries import family_of
from ortboot._data.statuses import DEVICE_UNAVAILABLE
from ortboot._errors import Failure, Problem, log
from ortboot._gpu import devices, driver
from ortboot._gpu.devices import DeviceChoice
from ortboot._libraries import load, restart
from ortboot._libraries.plan import LibraryRequest
from ortboot._ort.request import SessionRequest
from ortboot._session import checks, smoke, state
from ortboot._system import child, loader, modules, ort_install
from ortboot._system.threads import timeout_seconds

EXCLUSIVE_GPU = "checking in this process, as the child found the GPU in exclusive use"


def validate(request: SessionRequest) -> None:
    """Run the smoke model in a child, unless it has passed, and raise the child's problem.

    Where no child can tell, this does nothing, and the usual checks decide.
    """
    if devices.known_number(request.device or 0) is None:
        _require_sound_files(request.libraries)  # Their problems come before the driver's.
    device_id = devices.number_of(request.device or 0)
    record = state.record_of(device_id)
    if not record.has_passed(with_cudnn=request.libraries.cudnn, in_this_process=False):
        _require_sound_files(request.libraries)
        _validate_in_child(request.libraries, device_id)


def require_available(device_id: int) -> None:
    """Raise the reason why the smoke model does not run on a GPU. A lasting one is remembered."""
    timeout_seconds()  # A wrong value is reported whether or not this call needs it.
    _require_working_import_hooks()
    problems = problems_of_this_process(device_id)
    if problems:
        raise Failure(problems[0])

    record, libraries = state.record_of(device_id), LibraryRequest()
    with record.lock:
        if record.has_passed(with_cudnn=True, in_this_process=False):
            return
        packages = modules.metadata_folders(loader.this_host())
        if record.refusal and record.refusal.packages == packages:
            raise Failure(record.refusal.problem)
        # This is not remembered, because a preload with search_paths may yet cure it.
        _require_sound_files(libraries)
        try:
            if driver.is_in_use() or not _validate_in_child(libraries, device_id):
                checks.check_gpu(SessionRequest(device_id, libraries))
        except Failure as failure:
            if not failure.problem.transient:
                record.refusal = state.Unavailability(failure.problem, packages)
            raise


def require_files_and_driver(libraries: LibraryRequest, device: DeviceChoice | None) -> None:
    """Raise the first problem of the files, the driver or a GPU, without running a model.

    This is much quicker than `require_available`. With no device, any one of the GPUs will do.
    """
    _require_sound_files(libraries)
    devices.call_in_child_unless_started(
        _check_driver, (with_the_same_libraries(libraries), device)
    )


def problems_of_this_process(device_id: int) -> list[Problem]:
    """Report what keeps this process from the GPU, but would not keep a child from it."""
    if not driver.is_forked():
        devices.wait_until_idle()
    problems = driver.liveness_problems(device_id)
    if problems or not modules.imported_version("onnxruntime"):
        return problems
    return restart.problems(ort_install.installed(loader.this_host()))


def cpu_is_safe(libraries: LibraryRequest) -> bool:
    """Return False if a child dies of running the smoke model on the CPU."""
    doing = "running the smoke model on the CPU"
    try:
        child.call(_validate_cpu, with_the_same_libraries(libraries), doing=doing)
    except child.Died:
        return False
    except (Failure, child.Unavailable):
        pass  # This process can safely meet any other failure for itself.
    return True


def with_the_same_libraries(libraries: LibraryRequest) -> LibraryRequest:
    """Return a request that has a child look first where this process got its libraries."""
    paths = [path for path in loader.loaded_paths() if family_of(os.path.basename(path))]
    folders = tuple(dict.fromkeys(os.path.dirname(path) for path in paths))
    return libraries._replace(search_paths=folders + libraries.search_paths)


def gpu_was_taken(problems: Iterable[Problem]) -> bool:
    """Return whether a child met a GPU in exclusive mode, which this very process may hold."""
    return any(problem.driver_status == DEVICE_UNAVAILABLE for problem in problems)


def _require_sound_files(libraries: LibraryRequest) -> None:
    problems = load.loaded_or_resolved(libraries).problems
    if problems:
        raise Failure(problems[0])


def _require_working_import_hooks() -> None:
    """Turn an exception from another package's import hook into a reason to answer no."""
    try:
        modules.locate("onnxruntime")
    except Exception as error:
        summary = f"An import hook fails when it is asked for onnxruntime: {error!r}"
        raise Failure(Problem("ort-incompatible", summary)) from error


def _validate_in_child(libraries: LibraryRequest, device_id: int) -> bool:
    """Return True if the smoke model passes, and False if no child can tell. Raise if it fails."""
    request = SessionRequest(device_id, with_the_same_libraries(libraries))
    try:
        child.call(_validate_gpu, request, doing=f"running the smoke model on GPU {device_id}")
    except child.Unavailable:
        return False
    except Failure as failure:
        state.child_has_crashed |= failure.problem.code == "crashed"
        if not gpu_was_taken([failure.problem]):
            raise
        log(EXCLUSIVE_GPU)
        return False
    state.record_of(device_id).passed_in_child.add(libraries.cudnn)
    return True


def _check_driver(question: tuple[LibraryRequest, DeviceChoice | None]) -> None:
    libraries, device = question
    checks.check_driver(load.loaded_or_resolved(libraries), device)


def _validate_gpu(request: SessionRequest) -> None:
    try:
        checks.check_gpu(request)
    except Failure as failure:
        raise Failure(child.with_logged_reason(failure.problem), failure.target) from None


def _validate_cpu(libraries: LibraryRequest) -> None:
    checks.import_for_cpu(libraries)
    smoke.validate_on_cpu()
