"""A tuning as JSON."""

from __future__ import annotations

import dataclasses
import math

from ortboot._output import json_heading, problems_to_json
from ortboot._tune import advice
from ortboot._tune.course import Task, Tuning
from ortboot._tune.results import Figure, Result


def of_tuning(tuning: Tuning) -> dict[str, object]:
    best, feeds = tuning.best, tuning.workload.feeds if tuning.workload else ()
    operators = tuning.report.cpu_operators if tuning.report else ()
    return {
        **json_heading(ok=best is not None),
        "device_id": tuning.task.device_id,
        "shapes": [{name: list(array.shape) for name, array in feed.items()} for feed in feeds],
        "results": [_of_result(result, tuning.task) for result in tuning.results],
        "best": _of_result(best, tuning.task) if best else None,
        "decided_by": f"{tuning.measure}_ms" if best else None,
        "message": advice.verdict(tuning) if best else None,
        "notes": advice.notes(tuning),
        "cpu_operators": [dataclasses.asdict(operator) for operator in operators],
        "problems": problems_to_json(tuning.problems),
    }


def _of_result(result: Result, task: Task) -> dict[str, object]:
    distance = result.distance
    return {
        "name": result.candidate.name,
        "device": "cpu" if result.candidate.options is None else "gpu",
        "provider_options": dict(result.candidate.options or {}),
        "first_run_ms": _of_figure(result.figure("first_run")),
        "new_shape_ms": _of_figure(result.figure("new_shape")),
        "steady_ms": _of_figure(result.figure("steady")),
        "distance": distance if distance is not None and math.isfinite(distance) else None,
        "ok": result.is_sound,
        "problems": problems_to_json([result.error] if result.error else []),
        "call": advice.call(result.candidate, task),
    }


def _of_figure(figure: Figure | None) -> dict[str, float] | None:
    return figure._asdict() if figure else None
