"""Explaining an unfit ONNX Runtime that Python imports from outside the environment.

If it comes before the environment's site-packages on sys.path, no install can take its place.
If it comes after, as the base Python's does with --system-site-packages, an install is the cure.
"""

from __future__ import annotations

import os
import site
from typing import NamedTuple, Sequence

from ortboot._errors import Problem, SetVariable
from ortboot._system import ort_install
from ortboot._system.host import (
    ORTBOOT_FOLDER,
    Host,
    absolute_path,
    is_same_path,
    lasting_prefix,
    path_entries,
)
from ortboot._system.ort_install import OrtInstall


class Origin(NamedTuple):
    """How a folder got on sys.path, and how to keep its ONNX Runtime from being imported.

    Attributes:
        description: The rest of a sentence that starts with the folder.
        remedy: A sentence that says what to do.
        steps: The commands for that, if there are any that change no file.
    """

    description: str
    remedy: str
    steps: tuple[SetVariable, ...] = ()


def explain(problem: Problem, ort: OrtInstall, host: Host) -> Problem:
    """Add to a problem of ONNX Runtime's files what its place on sys.path has to do with it."""
    destination = install_folder(host)
    position, own_position = _position(ort.site, host), _position(destination, host)
    if position is None or own_position is None:
        return problem
    hidden = _first_gpu_build(host.python_path[position + 1 :], ort, host)
    if hidden and not ort.provider:
        problem = problem.with_evidence(f"It hides {hidden} in {hidden.folder}.")
    if position == own_position:
        return problem

    origin = _origin(host.python_path[position], host)
    problem = problem.with_evidence(f"{ort.site} {origin.description}.")
    if position > own_position:
        return problem.with_evidence("A build that is installed into this environment comes first.")

    # The TensorRT RTX plugin works with a build that has no CUDA, so its users have no conflict.
    if hidden and problem.code == "ort-cpu-only" and not ort.rtx_cudart:
        summary = f"{ort}, which has no CUDA, is imported in place of the GPU build."
        problem = problem._replace(code="ort-conflict", summary=summary)
    problem = problem.with_evidence(
        f"It comes before {destination}, so no install into that can help.",
        origin.remedy if hidden else f"{origin.remedy} Then run `ortboot fix`.",
    )
    # Hiding a folder that holds ortboot itself would only bring another error.
    steps = () if _is_among(os.path.dirname(ORTBOOT_FOLDER), [ort.site]) else origin.steps
    return problem._replace(steps=steps, culprits=("shadow",))


def install_folder(host: Host) -> str:
    """Return the entry of sys.path into which an install would go, or "" if there is none."""
    if not host.prefixes:
        return ""
    own = _site_folders(lasting_prefix(host))
    folder = next((entry for entry in host.python_path if _is_among(entry, own)), "")
    marks = (os.path.join(host.prefixes[0], mark) for mark in ("pyvenv.cfg", "conda-meta"))
    is_environment = any(map(os.path.exists, marks))
    if not is_environment and host.user_site in host.python_path and not os.access(folder, os.W_OK):
        return host.user_site  # pip turns to this when it may not write to Python's own folder.
    return folder


def _site_folders(prefix: str) -> list[str]:
    """Return the site-packages folders of a prefix, as this Python's distributor lays them out."""
    # On Windows, the list also has the prefix itself.
    return [folder for folder in site.getsitepackages([prefix]) if folder.endswith("-packages")]


def _first_gpu_build(entries: Sequence[str], ort: OrtInstall, host: Host) -> OrtInstall | None:
    """Return the first ONNX Runtime with CUDA in these entries of sys.path, other than `ort`."""
    for entry in entries:
        folder = os.path.join(entry, "onnxruntime")
        if os.path.isdir(folder) and not _is_among(folder, [ort.folder]):
            other = ort_install.read(host, folder)
            if other.provider and other.extension:
                return other
    return None


def _origin(folder: str, host: Host) -> Origin:
    """Find out how an entry that is not the environment's own got on sys.path."""
    entries = path_entries(host.env, "PYTHONPATH")
    others = [entry for entry in entries if not _is_among(absolute_path(entry), [folder])]
    # Python drops repeated entries, and only then puts the program's folder in front.
    if others != entries and host.python_path.count(folder) == 1:
        # `ortboot run` adds a folder of its own, which does not belong in the user's shell.
        kept = [entry for entry in others if not entry.startswith(ORTBOOT_FOLDER + os.sep)]
        return Origin(
            "is on PYTHONPATH",
            "Take that folder off PYTHONPATH, or remove ONNX Runtime from it.",
            (SetVariable("PYTHONPATH", os.pathsep.join(kept)),),
        )
    if _is_among(folder, [host.user_site]):
        return Origin(
            "is the user's site folder, where `pip install --user` puts packages",
            "Have Python ignore that folder with PYTHONNOUSERSITE=1, or uninstall it from there.",
            (SetVariable("PYTHONNOUSERSITE", "1"),),
        )
    move = "Move the onnxruntime folder out of it"
    if _is_among(folder, [absolute_path(os.curdir)]):
        return Origin("is the working directory", f"{move}, or run the program from elsewhere.")
    if _is_among(folder, _site_folders(host.prefixes[-1])):
        return Origin("is one of the system's site folders", f"{move}.")
    if lasting_prefix(host) != host.prefixes[0]:
        return Origin("was added by `uv run --with`", "Add those packages to the project instead.")
    if folder == host.python_path[0]:
        return Origin("is the program's own folder, or the program put it on sys.path", f"{move}.")
    return Origin(
        "was put on sys.path by the program or by a .pth file", f"{move}, or take it off sys.path."
    )


def _position(folder: str, host: Host) -> int | None:
    """Return the index of the first entry of sys.path that leads to a folder, or None."""
    matches = (index for index, entry in enumerate(host.python_path) if _is_among(folder, [entry]))
    return next(matches, None)


def _is_among(folder: str, others: Sequence[str]) -> bool:
    """Return whether a folder is one of some others, however their paths are spelt."""
    return bool(folder) and any(is_same_path(folder, other) for other in others if other)
