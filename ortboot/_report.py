"""What `diagnose` found, as data and as one screen of text."""

from __future__ import annotations

import copy
import os
import platform
import sys
from typing import Any, Iterator, Mapping

from . import __version__, _catalog
from ._errors import OrtbootError

SCHEMA_VERSION = 1
# Facts that pass into the JSON as they are, each with its value when a check was never reached.
FACTS: dict[str, object] = {
    "onnxruntime": None,
    "driver": None,
    "gpus": [],
    "smoke": "skipped",
    "placement": None,
    "notes": [],
    "searched": [],
    "rejected": [],
}
RED, GREEN, BOLD = "31", "32", "1"


class Report:
    """`ok` is true if the smoke model ran on the GPU and `problems` is empty."""

    def __init__(
        self, device_id: int, facts: Mapping[str, Any], problems: tuple[OrtbootError, ...]
    ) -> None:
        self.problems = problems
        self.ok: bool = facts.get("smoke") == "gpu" and not problems
        versions = facts.get("versions", {})
        self._data: dict[str, Any] = {
            "schema_version": SCHEMA_VERSION,
            "ok": self.ok,
            "ortboot": __version__,
            "python": {"version": platform.python_version(), "path": sys.executable},
            "device_id": device_id,
            **{name: facts.get(name, default) for name, default in FACTS.items()},
            "libraries": [
                {**library, "version": versions.get(library["name"])}
                for library in facts.get("libraries", ())
            ],
            "problems": [{"code": p.code, "message": p.message, "fix": [*p.fix]} for p in problems],
        }

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._data)

    def __str__(self) -> str:
        return render(self)

    def __repr__(self) -> str:
        return f"<Report ok={self.ok} problems={[problem.code for problem in self.problems]}>"


def render(report: Report, verbose: bool = False, colour: bool = False) -> str:
    def paint(style: str, text: str) -> str:
        return f"\033[{style}m{text}\033[0m" if colour else text

    data = report.to_dict()
    lines, previous = [], ""
    for label, text in _rows(data, verbose):
        lines.append(f"{'' if label == previous else label:<14}{text}".rstrip())
        previous = label

    given: set[str] = set()
    for problem in report.problems:
        lines += ["", f"{paint(RED, f'[{problem.code}]')} {problem.message}"]
        if problem.fix and given.issuperset(problem.fix):
            lines.append("Fix: as above.")
        elif problem.fix:
            lines += ["Fix:", *(f"  {paint(BOLD, command)}" for command in problem.fix)]
        given.update(problem.fix)

    if report.ok:
        verdict = paint(GREEN, f"ONNX Runtime works on GPU {data['device_id']}.")
    elif data["smoke"] == "gpu":
        verdict = paint(RED, "The GPU works, but the model does not load.")
    elif data["smoke"] == "cpu":
        verdict = "ONNX Runtime works on the CPU. It cannot use the GPU, for the reasons above."
    else:
        verdict = paint(RED, "ONNX Runtime cannot use the GPU.")
    return "\n".join([*lines, "", verdict])


def _rows(data: Mapping[str, Any], verbose: bool) -> Iterator[tuple[str, str]]:
    ort, driver = data["onnxruntime"], data["driver"]
    yield "Python", f"{data['python']['version']}  {data['python']['path']}"
    build = ort and (f"for CUDA {ort['cuda']}" if ort["cuda"] else "without CUDA")
    yield (
        "ONNX Runtime",
        f"{ort['version']} {build}  {ort['path']}".lstrip() if ort else "not found",
    )
    if driver:
        release = f"{driver['version']}, " if driver["version"] else ""
        yield "Driver", f"{release}up to CUDA {driver['cuda'] or '?'}  {driver['path']}"
    else:
        yield "Driver", "not found"
    for gpu in data["gpus"]:
        text = f"{gpu['name']}, compute capability {gpu['compute_capability']}"
        if gpu["total_memory"]:
            text += (
                f", {gpu['free_memory'] / 2**30:.1f} of {gpu['total_memory'] / 2**30:.1f} GiB free"
            )
        yield f"GPU {gpu['id']}", text

    # Parts come from the folder of their family's last member, which stands for them.
    families = {
        (
            _catalog.family_of(lib["name"]),
            _catalog.major_of(lib["name"]),
            verbose and lib["name"],
        ): lib
        for lib in data["libraries"]
    }
    site = os.path.dirname(ort["path"]) + os.sep if ort and not verbose else "\0"
    width = max((len(library["name"]) for library in families.values()), default=0)
    for library in families.values():
        folder = os.path.dirname(library["path"])
        folder = folder[len(site) :] if folder.startswith(site) else folder
        version = library["version"] or "-"
        yield "Libraries", f"{library['name']:<{width}}  {version:<8} {library['source']}: {folder}"

    results = {"gpu": f"passed on GPU {data['device_id']}", "cpu": "passed on the CPU"}
    yield "Smoke model", results.get(data["smoke"], data["smoke"])
    if data["placement"]:
        for side in ("gpu", "cpu"):
            nodes = data["placement"][side]
            listing = ", ".join(f"{operator} {count}" for operator, count in nodes.items())
            yield (
                "Model",
                f"{sum(nodes.values())} nodes on the {side.upper()}{listing and ': '}{listing}",
            )
        yield (
            "Model",
            "{to_cpu} copies to the CPU, {to_gpu} to the GPU".format(**data["placement"]["copies"]),
        )
    for note in data["notes"]:
        yield "Notes", note
    if verbose:
        yield from (("Looked in", f"{row['path']} ({row['source']})") for row in data["searched"])
        yield from (("Turned down", f"{row['path']} {row['reason']}") for row in data["rejected"])
