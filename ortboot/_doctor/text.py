"""A report as one screen of text."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Iterable, Iterator

from ortboot._data.libraries import family_of, major_of
from ortboot._output import GREEN, RED, describe_build, labelled_lines, paint, problem_lines

if TYPE_CHECKING:
    from ortboot._doctor.findings import CpuOperator, DriverFacts, GpuFacts, OrtFacts
    from ortboot._doctor.placement import Placement
    from ortboot._doctor.report import Report

VERSION_WIDTH = 8
GIB = 2**30
OF_ONE_PROCESS = ("restart-needed", "forked", "context-lost", "driver-broken")


def render(report: Report, verbose: bool = False, colour: bool = False) -> str:
    lines = [*labelled_lines(_sections(report, verbose)), *problem_lines(report.problems, colour)]
    return "\n".join([*lines, "", _verdict(report, colour)])


def _sections(report: Report, verbose: bool) -> Iterator[tuple[str, list[str]]]:
    yield "Python", [f"{report.python.version}  {report.python.path}"]
    yield "ONNX Runtime", [_onnxruntime(report.onnxruntime)]
    yield "Driver", [_driver(report.driver)]
    for gpu in report.gpus:
        yield f"GPU {gpu.id}", [_gpu(gpu), gpu.uuid] if verbose and gpu.uuid else [_gpu(gpu)]
    yield "Libraries", _libraries(report, verbose)
    passed = {"gpu": f"passed on GPU {report.device_id}", "cpu": "passed on the CPU"}
    yield "Smoke model", [passed.get(report.smoke, report.smoke)]
    if report.placement:
        yield "Model", _placement(report.placement)
    yield "Costly", with_remedies(report.costly_operators)
    yield "Set apart", with_remedies(each for each in report.cpu_operators if not each.costly)
    yield "Notes", list(report.notes)
    if verbose:
        yield "Looked in", [f"{folder.path} ({folder.source})" for folder in report.searched]
        yield "Turned down", [f"{copy.path} {copy.reason}" for copy in report.rejected]


def _onnxruntime(ort: OrtFacts | None) -> str:
    return describe_build(ort.version, ort.cuda, ort.path) if ort else "not found"


def _driver(driver: DriverFacts | None) -> str:
    if driver is None:
        return "not found"
    release = f"{driver.version}, " if driver.version else ""
    return f"{release}up to CUDA {driver.cuda or '?'}  {driver.path}"


def _gpu(gpu: GpuFacts) -> str:
    text = f"{gpu.name}, compute capability {gpu.compute_capability}"
    if gpu.free_memory is not None and gpu.total_memory:
        text += f", {gpu.free_memory / GIB:.1f} of {gpu.total_memory / GIB:.1f} GiB free"
    return text


def _libraries(report: Report, verbose: bool) -> list[str]:
    shown, site = list(report.libraries), ""
    if not verbose:
        # Parts come from the folder of their family's last member, which stands for them.
        by_family = {(family_of(each.name), major_of(each.name)): each for each in shown}
        shown = list(by_family.values())
        if report.onnxruntime:
            site = os.path.dirname(report.onnxruntime.path) + os.sep

    width = max((len(library.name) for library in shown), default=0)
    rows = []
    for library in shown:
        folder, version = os.path.dirname(library.path), library.version or "-"
        if folder.startswith(site):
            folder = folder[len(site) :]
        rows.append(
            f"{library.name:<{width}}  {version:<{VERSION_WIDTH}} {library.source}: {folder}"
        )
    return rows


def _placement(placement: Placement) -> list[str]:
    rows = []
    for side, nodes in (("GPU", placement.gpu), ("CPU", placement.cpu)):
        row = f"{sum(nodes.values())} nodes on the {side}"
        if nodes:
            row += ": " + ", ".join(f"{operator} {count}" for operator, count in nodes.items())
        rows.append(row)
    copies = placement.copies
    return [*rows, f"{copies.to_cpu} copies to the CPU, {copies.to_gpu} to the GPU"]


def with_remedies(operators: Iterable[CpuOperator]) -> list[str]:
    """Operators that are on the CPU for the same reason share their rows."""
    by_reason: dict[tuple[str, str | None], list[str]] = {}
    for each in operators:
        by_reason.setdefault((each.message, each.remedy), []).append(
            f"{each.operator} {each.count}"
        )
    rows = []
    for (message, remedy), counts in by_reason.items():
        rows.append(f"{', '.join(counts)}: {message}")
        if remedy:
            rows.append(f"  {remedy}")
    return rows


def _verdict(report: Report, colour: bool) -> str:
    if report.ok and report.costly_operators:
        return f"ONNX Runtime works on GPU {report.device_id}. Costly nodes are on the CPU."
    if report.ok:
        return paint(f"ONNX Runtime works on GPU {report.device_id}.", GREEN, colour)
    if report.smoke == "gpu":
        is_this_process = any(problem.code in OF_ONE_PROCESS for problem in report.problems)
        but = "this process cannot use it" if is_this_process else "the model does not load on it"
        return paint(f"The GPU works, but {but}.", RED, colour)
    if report.smoke == "cpu":
        return "ONNX Runtime works on the CPU. It cannot use the GPU, for the reasons above."
    return paint("ONNX Runtime cannot use the GPU.", RED, colour)
