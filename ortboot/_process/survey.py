"""Learning this machine's driver and GPUs without starting CUDA in this process."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from ortboot._errors import Failure
from ortboot._gpu.machine import driver_from_files, this_machine
from ortboot._gpu.target import DriverInfo, Gpu, Target, this_python
from ortboot._libraries import torch_libraries
from ortboot._libraries.plan import Resolution
from ortboot._process import state
from ortboot._system import loader_path

if TYPE_CHECKING:
    from ortboot._process.child import Send

PATIENCE = 20  # seconds; the files' word is better than an error that never comes


class Answer(NamedTuple):
    driver: DriverInfo | None = None
    gpus: tuple[Gpu, ...] = ()


def whole(process: state.Process) -> Target:
    """What the driver says, through a child. Where it says nothing, what the files do."""
    host = process.host()
    target = this_machine(host)
    if target.has_no_gpu or not loader_path.driver_file(host):
        return target
    driver, gpus = _answer(process)
    if driver and driver.cuda:
        release = target.driver.release if target.driver else ""
        target = target._replace(driver=driver._replace(release=release))
    return target.with_gpus(gpus)


def with_torch_giving_way(process: state.Process, usual: Resolution) -> Resolution:
    """Every start-up beside torch comes here, so the machine is asked no more than is needed."""
    target = this_python(usual.host)
    if usual.borrowed_torch_cuda > usual.ort.cuda:
        target = target._replace(driver=_driver_alone(process))
    if target.driver_runs(usual.borrowed_torch_cuda) and torch_libraries.choice_depends_on_gpu(
        usual
    ):
        target = whole(process)
    return torch_libraries.skip_unusable(usual, target)


def _driver_alone(process: state.Process) -> DriverInfo | None:
    host = process.host()
    path = loader_path.driver_file(host)
    if not path:
        return None
    try:
        return driver_from_files(path, host) or process.open_driver()  # WSL's has no number
    except Failure:
        return None  # the driver's own check will say so


def _answer(process: state.Process) -> Answer:
    from ortboot._process import child

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible not in process.drivers_answers:
        try:
            outcome = child.run(_ask, None, at_most=PATIENCE)
        except Failure:  # a bad ORTBOOT_TIMEOUT, which must not hide the problem at hand
            return Answer()
        process.drivers_answers[visible] = (outcome.result if outcome else None) or Answer()
    return process.drivers_answers[visible]


def _ask(_: None, send: Send[Answer]) -> Answer:
    process, answer = state.current(), Answer()
    try:
        answer = Answer(process.open_driver())
        send("starting the driver", answer)
        return answer._replace(gpus=tuple(process.driver.start()))
    except Failure:
        return answer
