"""`diagnose`: every finding at once."""

from __future__ import annotations

import os
import tempfile
from typing import Any

from ortboot._api.explain import ExplainFailures, errors_for
from ortboot._doctor.examine import Question
from ortboot._doctor.gather import gather
from ortboot._doctor.report import Report
from ortboot._ort.model import as_source
from ortboot._ort.options import device_number
from ortboot._problem import root_cause_first
from ortboot._process import child, state


def diagnose(model: Any = None, device_id: int = 0) -> Report:
    """Check the installation, the driver, the GPU and, if given, where a model's nodes run.

    Whatever can crash or hang is run in a child process, so this one stays safe to fork.
    """
    return make_report(model, device_id)


def make_report(
    model: object, device_id: object, *, try_cpu: bool = False, tick: child.Tick | None = None
) -> Report:
    with ExplainFailures():
        device = device_number(device_id)
        source = None if model is None else as_source(model)
        if isinstance(source, bytes):
            with tempfile.TemporaryDirectory(prefix="ortboot-") as folder:
                path = os.path.join(folder, "model.onnx")
                with open(path, "wb") as file:
                    file.write(source)
                return make_report(path, device, try_cpu=try_cpu, tick=tick)

        findings = gather(state.current(), Question(device, source, try_cpu), tick)
        problems = errors_for(root_cause_first(findings.problems), findings.target)
        return Report(**vars(findings.facts), problems=problems)
