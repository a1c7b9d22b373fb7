"""A problem is a value. Code that must stop raises it in a `Failure`, which callers never see."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable, Mapping, NamedTuple

from ortboot._text import printable

if TYPE_CHECKING:
    from ortboot._target import Target

ORT_CODES = ("ort-missing", "ort-cpu-only", "ort-conflict", "ort-incompatible")
LIBRARY_CODES = ("library-broken", "library-missing", "library-mismatch")
# Causes come before their effects, so that sorting by this puts the root cause first.
CODES = (
    "bad-option",
    "process-limit",
    *ORT_CODES,
    *LIBRARY_CODES,
    "restart-needed",
    "driver-missing",
    "driver-broken",
    "driver-too-old",
    "no-device",
    "bad-device-id",
    "gpu-unsupported",
    "forked",
    "context-lost",
    "out-of-memory",
    "smoke-failed",
    "crashed",
    "cpu-fallback",
    "session-failed",
    "bad-model",
)
CURED_BY_INSTALLING = (*ORT_CODES, *LIBRARY_CODES, "driver-too-old", "gpu-unsupported")


class Run(NamedTuple):
    """A step of a fix: a program and its arguments, quoted for no shell."""

    words: tuple[str, ...]


class SetVariable(NamedTuple):
    """A step of a fix: set an environment variable, or remove it if the value is empty."""

    name: str
    value: str


class Problem(NamedTuple):
    code: str
    summary: str
    evidence: tuple[str, ...] = ()
    steps: tuple[Run | SetVariable, ...] = ()  # the fix; `_fixes` adds those that install things
    culprits: tuple[
        str, ...
    ] = ()  # the families of libraries at fault, "numpy", "driver" or "host"
    predicted: bool = False  # from files or tables rather than seen, so it can be waived
    passing: bool = False  # a shortage, which a later try may not meet
    driver_status: int | None = None  # the CUresult that showed it
    loader_error: OSError | None = None  # for the error to chain, however late it is made
    referral: str = ""  # a sentence that sends the user to the doctor, who leaves it out

    @property
    def message(self) -> str:
        lines = [self.summary]
        for item in (*self.evidence, self.referral):
            lines += [line.expandtabs() for line in item.splitlines() if line]
        if self.predicted:
            variable = f"ORTBOOT_IGNORE={self.code}"
            lines.append(f"If this set-up is known to work, {variable} skips the check.")
        return "\n  ".join(map(printable, lines))

    def with_evidence(self, *more: str) -> Problem:
        return self._replace(evidence=(*self.evidence, *more))


class Failure(Exception):
    """A problem on its way up to `_api`, with what had been learnt of the GPU and the driver."""

    def __init__(self, problem: Problem, target: Target | None = None) -> None:
        super().__init__(problem, target)
        self.problem = problem
        self.target = target

    def __str__(self) -> str:
        return f"[{self.problem.code}] {self.problem.message}"


def bad_option(summary: str, *evidence: str) -> Failure:
    return Failure(Problem("bad-option", summary, evidence))


def restart_needed(*changes: str) -> Problem:
    summary = "The installation has been changed, but this process still runs the old files."
    return Problem(
        "restart-needed", summary, (*changes, "Restart Python, or the notebook's kernel.")
    )


def raised_in(exception: BaseException, *packages: str) -> bool:
    """Tells a library's exception from one that the caller's signal handler raised inside it."""
    innermost = exception.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    module = innermost.tb_frame.f_globals.get("__name__", "") if innermost else ""
    return module.partition(".")[0] in packages


def root_cause_first(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    return tuple(sorted(problems, key=lambda problem: CODES.index(problem.code)))


def ignored_codes(env: Mapping[str, str]) -> list[str]:
    return env.get("ORTBOOT_IGNORE", "").lower().replace(",", " ").split()


def is_waived(problem: Problem, env: Mapping[str, str]) -> bool:
    return problem.predicted and problem.code in ignored_codes(env)


def waiver_note(problem: Problem) -> str:
    return f"ORTBOOT_IGNORE waives [{problem.code}] {printable(problem.summary)}"
