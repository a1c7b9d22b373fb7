"""The course of `ortboot fix`: examine, show the plan, ask, apply it and examine again."""

from __future__ import annotations

from typing import IO, Any, Callable, Literal, NamedTuple, Optional

from ortboot._errors import printable
from ortboot._fix import data, text
from ortboot._fix.apply import apply
from ortboot._fix.steps import Fix, Step
from ortboot._fix.verdict import Question, Verdict
from ortboot._fix.verify import from_a_fresh_process
from ortboot._system import loader
from ortboot._system.shell import Shell, detect_shell

Consent = Callable[[], Optional[bool]]  # gives None if there is no one to ask
Ending = Literal["works", "planned", "failed", "declined", "unasked", "interrupted"]


class Result(NamedTuple):
    ending: Ending
    message: str
    verdict: Verdict  # the latest
    fix: Fix
    done: tuple[Step, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        shell = _shell()
        return {
            **data.of_verdict(self.verdict, ok=self.ending == "works"),
            "message": self.message,
            "remarks": list(self.fix.explanation),
            "requirements": list(self.fix.requirements),
            "steps": data.of_steps(self.fix.steps, shell),
            "steps_done": len(data.of_steps(self.done, shell)),
        }


def run(question: Question, consent: Consent | None, screen: IO[str]) -> Result:
    """With no `consent` to ask for, it stops at the plan."""
    result = _run(question, consent, screen)
    print(f"\n{result.message}", file=screen, flush=True)
    return result


def _run(question: Question, consent: Consent | None, screen: IO[str]) -> Result:
    verdict = from_a_fresh_process(question)
    fix = verdict.fix
    print(text.findings(verdict, with_commands=not fix.steps), file=screen, flush=True)
    if fix.steps:
        print(text.plan(fix, _shell()), file=screen, flush=True)
    for remark in fix.explanation:
        if not any(printable(remark) in problem.message for problem in verdict.problems):
            print(f"\n{printable(remark)}", file=screen, flush=True)

    if fix.obstacle:
        return Result("failed", "Nothing was changed, for the reason above.", verdict, fix)
    if not fix.steps and verdict.problems:
        return Result("failed", "Nothing was changed, as no install would cure this.", verdict, fix)
    if not fix.steps:
        return Result("works", "There is nothing to do.", verdict, fix)
    if consent is None:
        return Result("planned", "Nothing was changed, as this is a dry run.", verdict, fix)
    answer = consent()
    if answer is None:
        message = "Nothing was changed, as there is no terminal to ask on. --yes applies the plan."
        return Result("unasked", message, verdict, fix)
    if not answer:
        return Result("declined", "Nothing was changed.", verdict, fix)
    return _apply_and_examine(question, verdict, screen)


def _apply_and_examine(question: Question, before: Verdict, screen: IO[str]) -> Result:
    fix, shell = before.fix, _shell()

    def announce(step: Step) -> None:
        print(f"\n> {text.in_a_line(step, shell)}", file=screen, flush=True)

    outcome = apply(fix, announce, screen)
    if outcome.failure:
        ending: Ending = "interrupted" if outcome.was_interrupted else "failed"
        return Result(ending, text.failure(fix, outcome, shell), before, fix, outcome.done)

    after = from_a_fresh_process(question)
    print(f"\n{text.findings(after, with_commands=True)}", file=screen, flush=True)
    if after.problems or after.fix.steps:
        message = "Every step was taken, but the installation is still not right."
        return Result("failed", message, after, fix, outcome.done)
    has_a_gpu_here = not (after.target.is_described or after.target.has_no_gpu)
    message = "Fixed. `ortboot doctor` tries it on the GPU." if has_a_gpu_here else "Fixed."
    return Result("works", message, after, fix, outcome.done)


def _shell() -> Shell:
    return detect_shell(loader.this_host())
