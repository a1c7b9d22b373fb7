"""Running every check and noting what it shows. Any step may crash, so this is for a child."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
import sys
from typing import TYPE_CHECKING, Any, Callable, Iterable, NamedTuple

from ortboot._cuda.versions import version_of
from ortboot._data.providers import CPU
from ortboot._doctor import model as models
from ortboot._doctor import placement
from ortboot._doctor.findings import (
    DriverFacts,
    Facts,
    Findings,
    GpuFacts,
    LibraryFacts,
    OrtFacts,
    PythonFacts,
    RejectedCopy,
    SearchedFolder,
)
from ortboot._errors import Failure, Problem, is_waived, waiver_note
from ortboot._libraries.plan import LibraryRequest, Resolution
from ortboot._libraries.search import Search
from ortboot._ort import smoke
from ortboot._process import causes, checks, child, libraries, sessions, state
from ortboot._process.checks import Check, Examination
from ortboot._system.loader_path import driver_release

if TYPE_CHECKING:
    from ortboot._ort.protocols import Providers


class Question(NamedTuple):
    device_id: int
    model: str | bytes | None
    providers: Providers  # for the model's session
    libraries: LibraryRequest
    # Why "auto" or a UUID led to no GPU. The first then stands in for it, but runs no model.
    no_such_gpu: Problem | None = None


def nothing_yet(question: Question) -> Findings:
    python = PythonFacts(platform.python_version(), sys.executable)
    return Findings(Facts(python, None if question.no_such_gpu else question.device_id))


def examine(question: Question, send: child.Send[Findings]) -> Findings:
    send(checks.FILES.doing, nothing_yet(question))
    process = state.current()
    try:
        process.settle()
    except Failure as hang:
        return nothing_yet(question)._replace(problems=(hang.problem,))
    resolution = libraries.resolve(process, question.libraries)
    return _Doctor(Examination(process, resolution, question.device_id), question, send).run()


def examine_the_cpu(question: Question, send: child.Send[Findings]) -> Findings:
    """Do what `fallback="cpu"` would."""
    findings, process = nothing_yet(question), state.current()
    request = question.libraries
    try:
        send(checks.IMPORT.doing, findings)
        ort = sessions.import_for_the_cpu(process, request)
        send("running the smoke model on the CPU", findings)
        process.gate.alongside_others(lambda: smoke.run_on_cpu(ort))
        findings = Findings(dataclasses.replace(findings.facts, smoke="cpu"))
        if question.model is not None:
            send("loading the model on the CPU", findings)
            sessions.on_cpu(process, request, question.model, sess_options=None)
    except Failure as failure:
        return findings._replace(problems=(failure.problem,))
    return findings


class _Doctor:
    def __init__(self, exam: Examination, question: Question, send: child.Send[Findings]) -> None:
        self._exam, self._question, self._send = exam, question, send
        self._facts = _with_installation(nothing_yet(question).facts, exam.resolution)
        self._problems = list(exam.resolution.problems)

    def run(self) -> Findings:
        # A first look at the machine, so that a crash in ONNX Runtime does not lose its faults.
        for check in checks.OF_THE_MACHINE:
            self._check(check)
            self._describe_machine()
        self._attempt("asking for the GPUs' free memory", self._describe_memory)

        for check in checks.ALL:
            is_sound = not self._problems and not self._question.no_such_gpu
            if is_sound or not check.only_if_sound:
                self._check(check)
        self._attempt("loading the model", self._place_model)
        return self._findings()

    def _check(self, check: Check) -> None:
        if check is checks.SMOKE_MODEL:
            self._note(smoke="failed")  # unless it gets to the end
        self._attempt(check.doing, lambda: self._add(check.run(self._exam)))
        if check is checks.LOAD:
            self._attempt("asking the libraries for their versions", self._describe_libraries)
        elif check is checks.SMOKE_MODEL and not self._problems:
            self._note(smoke="gpu")

    def _attempt(self, doing: str, step: Callable[[], None]) -> None:
        self._send(doing, self._findings())
        try:
            step()
        except Failure as failure:
            self._add([causes.in_context(failure.problem, self._exam)])

    def _add(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            if is_waived(problem, os.environ):
                self._add_notes([waiver_note(problem)])
            elif problem not in self._problems:
                self._problems.append(problem)

    def _add_notes(self, notes: Iterable[str]) -> None:
        self._note(notes=tuple(dict.fromkeys([*self._facts.notes, *notes])))

    def _note(self, **facts: Any) -> None:
        self._facts = dataclasses.replace(self._facts, **facts)

    def _findings(self) -> Findings:
        return Findings(self._facts, tuple(self._problems), self._exam.target)

    def _describe_machine(self) -> None:
        driver = self._exam.target.driver
        if driver:
            cuda = "{}.{}".format(*driver.cuda) if driver.cuda else None
            self._note(driver=DriverFacts(driver_release(driver.path), cuda, driver.path))
        gpus = [
            GpuFacts(gpu.id, gpu.name, gpu.capability, uuid=gpu.uuid or None)
            for gpu in self._exam.gpus
        ]
        self._note(gpus=tuple(gpus))

    def _describe_memory(self) -> None:
        gpus = []
        for gpu in self._facts.gpus:
            free, total = self._exam.process.driver.memory(gpu.id) or (None, None)
            gpus.append(dataclasses.replace(gpu, free_memory=free, total_memory=total))
        self._note(gpus=tuple(gpus))

    def _describe_libraries(self) -> None:
        plan = self._exam.resolution.plan
        self._add_notes(plan.notes)
        if any("cudnn" in problem.culprits for problem in self._problems):
            return  # a call into a faulty cuDNN can abort the process
        versions = {name: version_of(name, path) for name, path, _ in plan.libraries}
        described = [
            dataclasses.replace(library, version=versions.get(library.name))
            for library in self._facts.libraries
        ]
        self._note(libraries=tuple(described))

    def _place_model(self) -> None:
        """With no working GPU, this only shows whether the model loads."""
        ort, model = self._exam.ort, self._question.model
        if ort is None or model is None:
            return
        process, on_gpu = self._exam.process, self._facts.smoke == "gpu"
        providers = self._question.providers if on_gpu else {CPU: {}}
        load = functools.partial(placement.load, ort, model, providers)
        loaded = sessions.build(process, ort, model, None, load, on_gpu=on_gpu)
        if not on_gpu:
            return
        self._note(placement=placement.summarise(loaded.placed))

        self._send("finding out why nodes are on the CPU", self._findings())
        device = self._exam.device_id
        explain = functools.partial(models.explain, ort, model, providers, device, loaded)
        found = sessions.build(process, ort, model, None, explain, on_gpu=True)
        self._note(cpu_operators=found.cpu_operators)
        self._add_notes(found.notes)


def _with_installation(facts: Facts, resolution: Resolution) -> Facts:
    ort, plan = resolution.ort, resolution.plan
    sources: dict[str, str] = {}
    if ort.provider:
        for folder in Search(resolution.host, ort, resolution.request.search_paths).folders():
            sources.setdefault(folder.path, folder.source)
    return dataclasses.replace(
        facts,
        onnxruntime=OrtFacts(ort.version, ort.cuda or None, ort.folder) if ort.folder else None,
        libraries=tuple(LibraryFacts(*library) for library in plan.libraries),
        rejected=tuple(RejectedCopy(*rejection) for rejection in plan.rejected),
        searched=tuple(SearchedFolder(path, source) for path, source in sources.items()),
        notes=plan.notes,
    )
