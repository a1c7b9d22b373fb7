"""Taking a fix's steps, with no shell. If one fails, the project's files are put back."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from typing import IO, Callable, Iterator, NamedTuple

from ortboot._errors import Run, SetVariable
from ortboot._fix import disk as files
from ortboot._fix.steps import Download, Fix, Step, Write

PATIENCE = 10  # seconds for an interrupted installer to clean up
ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


class Outcome(NamedTuple):
    done: tuple[Step, ...]
    failure: str = ""  # why the next step was not
    was_interrupted: bool = False
    restored: tuple[str, ...] = ()


class _StepFailed(Exception):
    pass


def apply(fix: Fix, announce: Callable[[Step], None], progress: IO[str]) -> Outcome:
    written = [step.path for step in fix.steps if isinstance(step, Write)]
    try:
        snapshot = files.Snapshot([*fix.project_files, *written])
    except OSError as cause:
        return Outcome((), str(cause))
    done: list[Step] = []
    with _signals_interrupt_once(), contextlib.ExitStack() as clean_up:
        runner = _Runner(fix, progress, clean_up)
        try:
            for step in fix.steps:
                announce(step)
                runner.take(step)
                done.append(step)
            snapshot.keep_line_ends(fix.project_files)
        except (_StepFailed, OSError, KeyboardInterrupt) as cause:
            was_interrupted = isinstance(cause, KeyboardInterrupt)
            failure = "it was interrupted" if was_interrupted else str(cause)
            return Outcome(tuple(done), failure, was_interrupted, tuple(snapshot.restore()))
    return Outcome(tuple(done))


class _Runner:
    def __init__(self, fix: Fix, progress: IO[str], clean_up: contextlib.ExitStack) -> None:
        self._progress, self._clean_up = progress, clean_up
        self._env = dict(os.environ)
        for variable in fix.variables:
            self.take(variable)

    def take(self, step: Step) -> None:
        if isinstance(step, Run):
            self._run(step.words)
        elif isinstance(step, Download):
            self._download(step)
        elif isinstance(step, SetVariable) and step.value:
            self._env[step.name] = step.value
        elif isinstance(step, SetVariable):
            self._env.pop(step.name, None)
        elif step.before is not None and files.read(step.path) != step.before:
            raise _StepFailed(f"{step.path} has changed since the plan was made")
        else:
            files.write(step.path, step.content)

    def _download(self, step: Download) -> None:
        # Not in the usual place for such folders, which is often too small for CUDA.
        beside = step.beside if os.access(step.beside, os.W_OK) else None
        folder = self._clean_up.enter_context(tempfile.TemporaryDirectory("", "ortboot-", beside))
        self._run((*step.words, folder))
        for variable in step.to_install_from(folder):
            self.take(variable)

    def _run(self, words: tuple[str, ...]) -> None:
        process = subprocess.Popen(words, env=self._env, stdout=self._progress)
        try:
            status = process.wait()
        except KeyboardInterrupt:
            _stop(process)  # or it could write the project's files after they are put back
            raise
        if status != 0:
            raise _StepFailed(f"a command ended with status {status}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Gently first: pip undoes a half-made install on Ctrl-C, which it may have had already."""
    interrupt = signal.SIGTERM if os.name == "nt" else signal.SIGINT
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
    process.send_signal(interrupt)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(PATIENCE)
    process.kill()
    process.wait()


@contextlib.contextmanager
def _signals_interrupt_once() -> Iterator[None]:
    """A closed terminal counts as Ctrl-C, and a second Ctrl-C does not cut the clean-up short."""
    numbers = [getattr(signal, name) for name in ENDING_SIGNALS if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    usual = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
