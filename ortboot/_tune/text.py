"""A tuning as one screen of text."""

from __future__ import annotations

from typing import Iterator, Sequence

from ortboot._doctor import text as doctor
from ortboot._output import labelled_lines, problem_lines
from ortboot._tune import advice
from ortboot._tune.advice import milliseconds
from ortboot._tune.course import PROCESSES, Tuning
from ortboot._tune.inputs import Feed
from ortboot._tune.results import Figure, Result

HEADINGS = ("", "First run", "New shape", "Steady", "Distance")
LEGEND = (
    f"Milliseconds: median (least-most) of {PROCESSES} processes. Distance: from the CPU's results."
)


def render(tuning: Tuning) -> str:
    lines = labelled_lines(_sections(tuning))
    if tuning.results:
        lines += ["", *_table([HEADINGS, *map(_row, tuning.results)]), LEGEND]
    for result in tuning.results:
        if result.error and result.error not in tuning.problems:
            lines += ["", f"{result.candidate.name}: [{result.error.code}] {result.error.message}"]
    lines += problem_lines(tuning.problems)
    if tuning.best is None:
        return "\n".join([*lines, "", "The GPU cannot be compared with the CPU."])
    conclusion = [advice.verdict(tuning), *advice.notes(tuning)]
    return "\n".join([*lines, "", *conclusion, "", advice.call(tuning.best.candidate, tuning.task)])


def _sections(tuning: Tuning) -> Iterator[tuple[str, list[str]]]:
    yield "Model", [tuning.task.model]
    report = tuning.report
    if report and report.ok and report.onnxruntime:
        yield "ONNX Runtime", [report.onnxruntime.version]
        yield (
            f"GPU {report.device_id}",
            [gpu.name for gpu in report.gpus if gpu.id == report.device_id],
        )
        yield "Costly", doctor.with_remedies(report.costly_operators)
    if tuning.workload:
        yield "Inputs", list(dict.fromkeys(map(_shapes, tuning.workload.feeds)))
        yield "Also tried", list(map(_shapes, tuning.workload.made_up))


def _shapes(feed: Feed) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())


def _row(result: Result) -> Sequence[str]:
    if result.error:
        return result.candidate.name, "failed", "", "", ""
    remark = ", other results" if result.gives_other_results else ""
    figures = result.figure("first_run"), result.figure("new_shape"), result.figure("steady")
    return (result.candidate.name, *map(_figure, figures), f"{result.distance:.1g}{remark}")


def _figure(figure: Figure | None) -> str:
    if figure is None:
        return "-"
    median, least, most = map(milliseconds, figure)
    return f"{median} ({least}-{most})"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
