"""A report as one screen of text."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Callable, Iterable, Iterator

from ortboot._data.libraries import family_of, major_of
from ortboot._errors import printable

if TYPE_CHECKING:
    from ortboot._doctor.findings import CpuOperator, DriverFacts, GpuFacts, OrtFacts
    from ortboot._doctor.placement import Placement
    from ortboot._doctor.report import Report
    from ortboot._errors import OrtbootError

    Paint = Callable[[str, str], str]

RED, GREEN, BOLD, RESET = "\033[31m", "\033[32m", "\033[1m", "\033[0m"  # ECMA-48's SGR
LABEL_WIDTH, VERSION_WIDTH = 14, 8
GIB = 2**30
OF_ONE_PROCESS = ("restart-needed", "forked", "context-lost", "driver-broken")


def render(report: Report, verbose: bool = False, colour: bool = False) -> str:
    paint = _in_colour if colour else _plain
    lines = [*labelled(_sections(report, verbose)), *problems(report.problems, paint)]
    return "\n".join([*lines, "", _verdict(report, paint)])


def labelled(sections: Iterable[tuple[str, list[str]]]) -> list[str]:
    lines = []
    for label, rows in sections:
        for row in rows:
            lines.append(f"{label:<{LABEL_WIDTH}}{printable(row)}".rstrip())
            label = ""  # only the first row has it
    return lines


def build_in_words(version: str, cuda: int | None, path: str) -> str:
    build = f"for CUDA {cuda}" if cuda else "without CUDA"
    return f"{version} {build}  {path}".lstrip()


def _in_colour(style: str, text: str) -> str:
    return f"{style}{text}{RESET}"


def _plain(style: str, text: str) -> str:
    return text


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
    return build_in_words(ort.version, ort.cuda, ort.path) if ort else "not found"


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


def problems(errors: Iterable[OrtbootError], paint: Paint = _plain) -> Iterator[str]:
    commands_shown: set[str] = set()
    for problem in errors:
        yield ""
        yield f"{paint(RED, f'[{problem.code}]')} {problem.message}"
        if not problem.fix:
            continue
        if commands_shown.issuperset(problem.fix):
            yield "Fix: as above."
        else:
            yield "Fix:"
            yield from (f"  {paint(BOLD, command)}" for command in problem.fix)
            commands_shown.update(problem.fix)


def _verdict(report: Report, paint: Paint) -> str:
    if report.ok and report.costly_operators:
        return f"ONNX Runtime works on GPU {report.device_id}. Costly nodes are on the CPU."
    if report.ok:
        return paint(GREEN, f"ONNX Runtime works on GPU {report.device_id}.")
    if report.smoke == "gpu":
        is_this_process = any(problem.code in OF_ONE_PROCESS for problem in report.problems)
        but = "this process cannot use it" if is_this_process else "the model does not load on it"
        return paint(RED, f"The GPU works, but {but}.")
    if report.smoke == "cpu":
        return "ONNX Runtime works on the CPU. It cannot use the GPU, for the reasons above."
    return paint(RED, "ONNX Runtime cannot use the GPU.")
