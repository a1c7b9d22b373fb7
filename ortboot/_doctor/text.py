"""Laying out the doctor's report as one screen of text."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Iterable, Iterator

from ortboot._data.libraries import family_of, major_of
from ortboot._output import GREEN, RED, describe_build, labelled_lines, paint, problem_lines

if TYPE_CHECKING:
    from ortboot._doctor.report import CpuOperator, DriverInfo, GpuInfo, OrtInfo, Placement, Report

VERSION_WIDTH = 8
GIB = 2**30
# These can hold for the caller's process while a child finds that the GPU works.
CODES_OF_ONE_PROCESS = ("restart-needed", "forked", "context-lost", "driver-broken")


def render(report: Report, verbose: bool = False, colour: bool = False) -> str:
    """Return the text of a report: what was found, then each problem, then the verdict."""
    lines = [*labelled_lines(_sections(report, verbose)), *problem_lines(report.problems, colour)]
    return "\n".join([*lines, "", _verdict(report, colour)])


def _sections(report: Report, verbose: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield the label and the rows of each section. One with no rows is not shown."""
    yield "Python", [f"{report.python.version}  {report.python.path}"]
    yield "ONNX Runtime", [_describe_ort(report.onnxruntime)]
    yield "Driver", [_describe_driver(report.driver)]
    for gpu in report.gpus:
        uuid = [gpu.uuid] if verbose and gpu.uuid else []
        yield f"GPU {gpu.id}", [_describe_gpu(gpu), *uuid]
    yield "Libraries", _library_rows(report, verbose)
    passed = {"gpu": f"passed on GPU {report.device_id}", "cpu": "passed on the CPU"}
    yield "Smoke model", [passed.get(report.smoke, report.smoke)]
    if report.placement:
        yield "Model", _placement_rows(report.placement)
    yield "Costly", operator_rows(report.costly_operators)
    yield "Set apart", operator_rows(each for each in report.cpu_operators if not each.costly)
    yield "Notes", list(report.notes)
    if verbose:
        yield "Looked in", [f"{folder.path} ({folder.source})" for folder in report.searched]
        yield "Turned down", [f"{copy.path} {copy.reason}" for copy in report.rejected]


def _describe_ort(ort: OrtInfo | None) -> str:
    return describe_build(ort.version, ort.cuda, ort.path) if ort else "not found"


def _describe_driver(driver: DriverInfo | None) -> str:
    if driver is None:
        return "not found"
    release = f"{driver.version}, " if driver.version else ""
    return f"{release}up to CUDA {driver.cuda or '?'}  {driver.path}"


def _describe_gpu(gpu: GpuInfo) -> str:
    text = f"{gpu.name}, compute capability {gpu.compute_capability}"
    if gpu.free_memory is not None and gpu.total_memory:
        text += f", {gpu.free_memory / GIB:.1f} of {gpu.total_memory / GIB:.1f} GiB free"
    return text


def _library_rows(report: Report, verbose: bool) -> list[str]:
    """Return a row for each family of libraries or, if verbose, for each file."""
    shown, site = list(report.libraries), ""
    if not verbose:
        # A family comes whole from one folder, so its last member can stand for the others.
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


def _placement_rows(placement: Placement) -> list[str]:
    """Return a row for the nodes on the GPU, one for those on the CPU, and one for the copies."""
    rows = []
    for side, nodes in (("GPU", placement.gpu), ("CPU", placement.cpu)):
        row = f"{sum(nodes.values())} nodes on the {side}"
        if nodes:
            row += ": " + ", ".join(f"{operator} {count}" for operator, count in nodes.items())
        rows.append(row)
    copies = placement.copies
    return [*rows, f"{copies.to_cpu} copies to the CPU, {copies.to_gpu} to the GPU"]


def operator_rows(operators: Iterable[CpuOperator]) -> list[str]:
    """Return a row for each reason why operators are on the CPU, and one for its remedy."""
    by_reason: dict[tuple[str, str | None], list[str]] = {}
    for each in operators:
        counts = by_reason.setdefault((each.message, each.remedy), [])
        counts.append(f"{each.operator} {each.count}")
    rows = []
    for (message, remedy), counts in by_reason.items():
        rows.append(f"{', '.join(counts)}: {message}")
        if remedy:
            rows.append(f"  {remedy}")
    return rows


def _verdict(report: Report, colour: bool) -> str:
    """Return the last line, which says whether the GPU works."""
    if report.ok and report.costly_operators:
        return f"ONNX Runtime works on GPU {report.device_id}. Costly nodes are on the CPU."
    if report.ok and report.placement and not report.placement.gpu:
        return f"ONNX Runtime works on GPU {report.device_id}. It shows no node of the model there."
    if report.ok:
        return paint(f"ONNX Runtime works on GPU {report.device_id}.", GREEN, colour)
    if report.smoke == "gpu":
        is_this_process = any(problem.code in CODES_OF_ONE_PROCESS for problem in report.problems)
        but = "this process cannot use it" if is_this_process else "the model does not load on it"
        return paint(f"The GPU works, but {but}.", RED, colour)
    if report.smoke == "cpu":
        return "ONNX Runtime works on the CPU. It cannot use the GPU, for the reasons above."
    return paint("ONNX Runtime cannot use the GPU.", RED, colour)
