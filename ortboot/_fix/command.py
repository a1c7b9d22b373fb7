"""The course of `ortboot fix`: examine, plan, ask, apply, and examine again."""

from __future__ import annotations

import importlib
import os
from contextlib import ExitStack
from typing import IO, Any, Callable, Literal, NamedTuple, Optional, Sequence

from ortboot._advice.installation import Installation, read_installation
from ortboot._advice.projects import folders_around
from ortboot._advice.stacks import remarks_on
from ortboot._errors import bad_option, printable
from ortboot._fix import report, undo
from ortboot._fix.files.declarations import by_hand
from ortboot._fix.plan import Job, Options, Plan, Refusal, Step, Unproved, Unresolved, Write
from ortboot._fix.verdict import Verdict, from_a_fresh_process, from_files
from ortboot._system import loader
from ortboot._system.ort_install import OrtInstall
from ortboot._system.signals import defer_signals

Confirm = Callable[[], Optional[bool]]  # It returns None if there is no one to ask.
Ending = Literal["works", "planned", "failed", "declined", "unasked", "interrupted"]
UNFINISHED = "A fix is unfinished here. The next `ortboot fix` takes it back first."
ENVIRONMENT_FILES = ("environment.yml", "environment.yaml")
NOT_EDITED = "{} is not edited, and would undo this. Run `ortboot fix` in each environment from it."
BY_HAND = (
    "No edit was proved safe. A section of its own for the GPU may be: see --extra and --group.\n"
    "To edit the project yourself, in the section that your GPU machines install"
)
WHAT_COMES_NEXT = (
    "Call `ortboot.preload()` before importing onnxruntime, or start the program with "
    "`ortboot run`."
)


class Result(NamedTuple):
    ending: Ending
    message: str
    verdict: Verdict  # This describes the installation as it is left.
    plan: Plan = Plan()
    done: tuple[Step, ...] = ()


def run(options: Options, confirm: Confirm | None, screen: IO[str]) -> Result:
    """Fix the installation. With no `confirm`, stop at the plan."""
    # A fix that was killed may have left too little to examine, so this reads no package.
    environment = read_installation(loader.this_host(), OrtInstall(), {})
    with undo.interrupt_once(), ExitStack() as stack:
        lock: Sequence[int] = ()
        if confirm and os.access(environment.home, os.W_OK):
            try:
                lock = stack.enter_context(undo.exclusive(environment.home))
                if undo.is_pending(environment):
                    print("An earlier fix was cut short.", _take_back(environment), file=screen)
                undo.finish(environment)
            except (Refusal, OSError) as cause:
                return Result("failed", printable(str(cause)), from_files(options))
        return _plan_and_apply(from_a_fresh_process(options), confirm, screen, lock)


def make_plan(job: Job) -> Plan:
    """Return the plan for the first draft that resolves. This may use the network."""
    installer, hindrance = _installer(job), job.installation.installer.hindrance
    # A project that is settled still leads with an edit if an earlier release has fixed it.
    if not job.options.upgrade and is_settled(job) and not next(installer.drafts(job)).needs_edits:
        stack = job.stacks[0]
        return Plan() if stack.cuda else Plan(remarks=tuple(remarks_on(stack, job.target)))

    failures: dict[str, str] = {}  # Several stacks may fail for one reason, which is given once.
    refusal = Refusal("No stack for the target resolves with all else that is required.")
    first_choice = None  # Even a refusal says what would have been installed.
    try:
        for draft in installer.drafts(job):
            first_choice = first_choice or draft
            if hindrance:
                raise Refusal(hindrance)
            try:
                plan: Plan = installer.resolve(draft, job)
            except Unresolved as error:
                ort = "".join(draft.wheels.specifiers[:1]) or "The project"
                verb = "is not safe here" if isinstance(error, Unproved) else "does not resolve"
                failures.setdefault(str(error), f"{ort} {verb}:\n{error}")
                if isinstance(error, Unproved):
                    refusal = by_hand(first_choice, job, BY_HAND)
                continue
            if not plan.changes and not any(isinstance(step, Write) for step in plan.steps):
                return Plan(remarks=tuple(failures.values()))
            remarks = [*failures.values(), *draft.remarks, *plan.remarks]
            remarks += remarks_on(draft.stack, job.target) + _on_environment_files(job)
            return plan._replace(requirements=draft.requirements, remarks=tuple(remarks))
        raise refusal
    except (Refusal, OSError) as cause:
        wanted = first_choice.requirements if first_choice else ()
        return Plan(requirements=wanted, remarks=tuple(failures.values()), obstacle=str(cause))


def is_settled(job: Job) -> bool:
    """Return whether some stack is installed already, and would outlast the next install."""
    try:
        return any(draft.is_done for draft in _installer(job).drafts(job))
    except (Refusal, OSError):
        return False


def _plan_and_apply(
    verdict: Verdict, confirm: Confirm | None, screen: IO[str], lock: Sequence[int]
) -> Result:
    _, installation, stacks, options = verdict.job
    if (options.extra or options.group) and not installation.project:
        raise bad_option("--extra and --group are for a project of uv, Poetry or pixi.")
    if options.requirement_files and "pip" not in installation.installer.kind:
        raise bad_option(f"-r is for pip, but {installation.installer.kind} installs here.")
    print(report.findings(verdict, with_commands=not stacks), file=screen, flush=True)
    if undo.is_pending(installation):
        return Result("failed", UNFINISHED, verdict)
    plan = make_plan(verdict.job) if stacks else Plan(obstacle=verdict.obstacle)
    print(report.plan_text(plan, verdict), file=screen, flush=True)

    if plan.obstacle:
        return Result("failed", "Nothing was changed, for the reason above.", verdict, plan)
    if not plan.steps and verdict.problems:
        return Result("failed", "Nothing was changed, as no install would cure this.", verdict)
    if not plan.steps:
        return Result("works", "There is nothing to do.", verdict, plan)
    if confirm is None:
        return Result("planned", "Nothing was changed, as this is a dry run.", verdict, plan)
    answer = confirm()
    if answer is None:
        message = "Nothing was changed, as there is no terminal to ask on. --yes applies the plan."
        return Result("unasked", message, verdict, plan)
    if not answer:
        return Result("declined", "Nothing was changed.", verdict, plan)
    return _apply(plan, verdict, screen, lock)


def _apply(plan: Plan, before: Verdict, screen: IO[str], lock: Sequence[int]) -> Result:
    """Take the steps and check the result. Unless it is right, take them back."""
    installation = before.job.installation
    done: list[Step] = []
    try:
        undo.prepare(plan, installation)
        for step in plan.steps:
            print(f"\n> {report.in_a_line(step)}", file=screen, flush=True)
            undo.take(step, done, screen, lock)
            done.append(step)
        after = from_a_fresh_process(before.job.options._replace(upgrade=False))
        print(f"\n{report.findings(after, with_commands=False)}", file=screen, flush=True)
        if after.problems:
            raise Refusal("every step was taken, but the installation is still not right")
        if not is_settled(after.job):
            raise Refusal("every step was taken, but the next install would undo them")
    except BaseException as cause:
        state = _take_back(installation)
        if isinstance(cause, KeyboardInterrupt):
            message = f"The fix was interrupted. {state}"
            return Result("interrupted", message, before, plan, tuple(done))
        if isinstance(cause, (Refusal, OSError)):
            message = f"The fix stopped: {printable(str(cause))}. {state}"
            return Result("failed", message, before, plan, tuple(done))
        raise
    undo.finish(installation)
    message = f"Fixed. {WHAT_COMES_NEXT}" if after.job.installation.ort.cuda else "Fixed."
    return Result("works", message, after, plan, tuple(done))


def _take_back(installation: Installation) -> str:
    """Undo whatever a fix has done so far, and say how things stand."""
    try:
        with defer_signals():
            edited = undo.roll_back(installation) if undo.is_pending(installation) else []
            undo.finish(installation)
    except (Refusal, OSError) as cause:
        return printable(f"It could not be taken back: {cause}. {UNFINISHED}")
    left = f", except {', '.join(edited)}, which someone has edited meanwhile" if edited else ""
    return printable(f"The environment and the project's files are as they were{left}.")


def _on_environment_files(job: Job) -> list[str]:
    """Return a remark on the file from which conda would make the next environment."""
    folders = folders_around(job.installation.prefix) if job.installation.conda_packages else []
    paths = (os.path.join(folder, name) for folder in folders for name in ENVIRONMENT_FILES)
    return [NOT_EDITED.format(path) for path in filter(os.path.isfile, paths)][:1]


def _installer(job: Job) -> Any:
    """Import only the module that is needed, as those for projects are slow to import."""
    name = job.installation.installer.kind.split()[-1]
    return importlib.import_module(f"ortboot._fix.installers.{name}")
