"""`resolve` and `preload`: from the installed ONNX Runtime to libraries in this process."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortboot._api.explain import ExplainFailures, errors_for
from ortboot._errors import Failure
from ortboot._libraries.plan import LibraryRequest, Plan, Resolution
from ortboot._process import libraries, state

if TYPE_CHECKING:
    from ortboot._libraries.plan import Paths


def resolve(*, search_paths: Paths = (), cudnn: bool = True, tensorrt: bool = False) -> Plan:
    """Work out which libraries `preload()` would load. Reads files and changes nothing."""
    with ExplainFailures():
        request = LibraryRequest.from_arguments(search_paths, cudnn, tensorrt)
        return _plan_of(libraries.resolve(state.current(), request))


def preload(
    *, search_paths: Paths = (), cudnn: bool = True, tensorrt: bool = False, strict: bool = True
) -> Plan:
    """Load the NVIDIA libraries that the installed ONNX Runtime needs.

    Needs no GPU, imports neither ONNX Runtime nor torch, and is safe before `fork`. Raises the
    first problem; with `strict=False`, loads what it can and returns the problems in the plan.
    """
    with ExplainFailures():
        request = LibraryRequest.from_arguments(search_paths, cudnn, tensorrt)
    with ExplainFailures(request):
        resolution = libraries.preload(state.current(), request, despite_problems=not strict)
        if strict and resolution.blocking_problems:
            raise Failure(resolution.blocking_problems[0])
        return _plan_of(resolution)


def _plan_of(resolution: Resolution) -> Plan:
    if not resolution.blocking_problems:
        return resolution.plan
    return resolution.plan._replace(
        problems=errors_for(resolution.blocking_problems, resolution.request)
    )
