"""Getting ahead of the checks: the driver, the libraries and their first use, side by side."""

from __future__ import annotations

import functools
import sys
import time

from ortboot._cuda.primer import Primer, is_worth_priming
from ortboot._errors import Failure
from ortboot._gpu.target import this_python
from ortboot._libraries.plan import LibraryRequest, Resolution
from ortboot._ort import providers
from ortboot._process import libraries
from ortboot._process.jobs import Job, time_limit
from ortboot._process.state import Process
from ortboot._system import limits

# NumPy 2 or 1 imports this once its core, with its BLAS, has been loaded.
AFTER_NUMPYS_CORE = ("numpy._core.numeric", "numpy.core.numeric")
PATIENCE_WITH_NUMPY, BETWEEN_LOOKS = 0.2, 0.005  # seconds


def start(
    process: Process, request: LibraryRequest, device_id: int | None, *, numpy_is_next: bool
) -> Resolution:
    """Choose the libraries and, if nothing is wrong with them, start the background jobs.

    With no `device_id`, the GPU has yet to be chosen, and none is touched.
    """
    with process.lock:
        resolution = libraries.loaded_or_resolved(process, request)
        is_checked = device_id is not None and request in process.device(device_id).checked
        if resolution.problems or is_checked:
            return resolution
        # The driver would take all the addresses that are left, and NumPy's import would exit.
        if limits.describe_memory_limits():
            return resolution

        driver, driver_job, gpu_is_idle = process.driver, None, False
        if _driver_is_worth_starting(process, resolution):
            gpu_is_idle = not driver.is_in_use()  # or else priming could upset others' work
            driver_job = process.driver_jobs.start(
                _job_name(device_id), lambda: driver.start_early(device_id)
            )
        if request not in process.loaded:
            wait = _let_numpy_go_first if numpy_is_next else None
            libraries.load_in_background(process, resolution, wait)
        if driver_job and gpu_is_idle and device_id is not None:
            _start_primers(process, resolution, device_id, driver_job)
        return resolution


def warm_up(process: Process, device_id: int | None) -> None:
    time_limit()  # a bad one is reported now, not by whoever waits for the jobs
    start(process, LibraryRequest(), device_id, numpy_is_next=False)
    # Whoever creates a session from now on must find every library, not half of them.
    if "onnxruntime" in sys.modules or limits.describe_memory_limits():
        libraries.preload(process, LibraryRequest(), despite_problems=True)
    elif not any(isinstance(finder, _ImportGate) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportGate(process))


def load_beside_numpy(process: Process, request: LibraryRequest) -> None:
    """For a caller that is about to import ONNX Runtime, but must leave the GPU alone."""
    with process.lock:
        resolution = libraries.loaded_or_resolved(process, request)
        if resolution.problems or request in process.loaded or limits.describe_memory_limits():
            return
        libraries.load_in_background(process, resolution, _let_numpy_go_first)
    providers.import_numpy()


def wait_for_driver(process: Process, device_id: int) -> None:
    process.driver_jobs.wait(_job_name(device_id))


def _let_numpy_go_first() -> None:
    """The system loads one library at a time, and NumPy's would queue behind each of ours."""
    deadline = time.monotonic() + PATIENCE_WITH_NUMPY
    while time.monotonic() < deadline and not any(map(sys.modules.get, AFTER_NUMPYS_CORE)):
        time.sleep(BETWEEN_LOOKS)


def _job_name(device_id: int | None) -> str:
    return "any GPU" if device_id is None else f"GPU {device_id}"


def _driver_is_worth_starting(process: Process, resolution: Resolution) -> bool:
    # Asked here and not in the job: behind an import, each of its system calls would wait 5 ms.
    if process.driver.is_forked():
        return False
    try:
        process.driver_jobs.require_none_hung()
        target = this_python(resolution.host)._replace(driver=process.open_driver())
    except Failure:
        return False  # the checks will meet it again
    return target.driver_runs(resolution.ort.cuda)


def _start_primers(
    process: Process, resolution: Resolution, device_id: int, driver_job: Job[None]
) -> None:
    library_job = process.background_load

    def prime(primer: Primer) -> None:
        loaded = library_job.result_if_any() if library_job else resolution
        driver_job.wait()
        if loaded and _is_safe_to_call(loaded, resolution):
            primer.prime()

    for file in filter(is_worth_priming, resolution.files):
        primer = Primer(process.driver, device_id, file)
        process.primers.append(primer)
        work = functools.partial(prime, primer)
        process.driver_jobs.start(f"first use of {file.name}", work, is_a_start=False)


def _is_safe_to_call(loaded: Resolution, planned: Resolution) -> bool:
    """A call into a cuDNN that is not whole and sound can abort the process."""
    return loaded.files == planned.files and not loaded.problems and not loaded.waived


class _ImportGate:
    """Finds no module, but holds back those that would load the same libraries."""

    def __init__(self, process: Process) -> None:
        self._process = process

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("onnxruntime", "torch"):
            libraries.wait_for_background_load(self._process)
