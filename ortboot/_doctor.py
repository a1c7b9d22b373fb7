"""`diagnose`: every finding at once."""

from __future__ import annotations

import os
import tempfile
from typing import Any, Callable

from . import _child, _driver, _errors, _model, _options, _probe
from ._report import Report


def diagnose(model: Any = None, device_id: int = 0) -> Report:
    """Check the installation, the driver, the GPU and, if given, where a model's nodes run.

    Whatever can crash or hang is run in a child process, so this one stays safe to fork.
    """
    return examine(model, device_id)


def examine(
    model: Any, device_id: int, fallback: bool = False, tick: Callable[[float], None] | None = None
) -> Report:
    device_id = _options.device_number(device_id)
    source = None if model is None else _model.as_source(model)
    if isinstance(source, bytes):
        with tempfile.TemporaryDirectory(prefix="ortboot-") as folder:
            path = os.path.join(folder, "model.onnx")
            with open(path, "wb") as file:
                file.write(source)
            return examine(path, device_id, fallback, tick)

    arguments: dict[str, Any] = {"device_id": device_id, "model": source, "fallback": fallback}
    outcome = _child.run("examine", {**arguments, "search_paths": _child.loaded_folders()}, tick)
    if outcome and outcome.facts.get("busy") and _driver.is_in_use():
        _errors.log("checking in this process, as the child found the GPU in exclusive use")
        outcome = None
    if outcome is None:
        outcome = _child.Outcome({}, None, "")
        _probe.examine(outcome.facts.update, search_paths=[], **arguments)
    problems = [
        _child.revive(problem, outcome.log) for problem in outcome.facts.get("problems", ())
    ]
    problems += filter(None, [outcome.crash])
    return Report(device_id, outcome.facts, _errors.root_cause_first(problems))
