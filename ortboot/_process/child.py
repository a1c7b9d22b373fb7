"""Both ends of a child process, in which a crash or a hang can be survived and reported.

The parent passes a function and its argument. The child answers in messages, each one whole, so
that a death loses nothing that it had found.
"""

from __future__ import annotations

import base64
import functools
import io
import math
import os
import pickle
import signal
import subprocess
import sys
import time
from typing import IO, Any, Callable, Generic, NamedTuple, TypeVar

from ortboot._errors import Problem, log, raised_in
from ortboot._ort import stderr as ort_log
from ortboot._process import lifeline
from ortboot._process.jobs import LIMIT_HINT, Job, time_limit
from ortboot._system import limits

A = TypeVar("A")
T = TypeVar("T")
Send = Callable[[str, T], None]  # takes what the child is about to do, and its result so far
Tick = Callable[[float], None]  # takes the seconds waited

# The path is set before any import, so that the working directory cannot shadow a module.
BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; from ortboot._process.child import serve; serve()"
)
MARK = b"ortboot-message "  # sets ours apart from what a sitecustomize may print
STDOUT, STDERR = 1, 2
LARGEST_PLAIN_STATUS = 255  # above it is a Windows NTSTATUS, which is known in hexadecimal

# In seconds.
TICK_INTERVAL = 0.1
PATIENCE_AFTER_KILL = 5  # stuck in the driver, a child may outlast even that
PATIENCE_WITH_PIPE = 2
# These come from the child's own code. Any other was sent to it, as for a lack of memory.
FAULTS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")


class Message(NamedTuple):
    doing: str | None  # None once the function has returned
    result: Any


class Outcome(Generic[T]):
    def __init__(self, result: T | None, crash: Problem | None, stderr: str) -> None:
        self.result = result  # what the function returned; after a crash, the last that it sent
        self.crash = crash
        self.stderr = stderr


def run(
    function: Callable[[A, Send[T]], T],
    argument: A,
    tick: Tick | None = None,
    at_most: float = math.inf,
) -> Outcome[T] | None:
    """Call a module's function in a child. None, with the reason logged, if there can be none."""
    limit, call = min(time_limit(), at_most), pickle.dumps((function, argument))
    try:
        child = _spawn()
    except OSError as cause:
        if not raised_in(cause, "ortboot", "subprocess"):
            raise
        shortage = limits.from_exception(cause)
        if shortage:  # which may pass, whereas CUDA once started here would stay
            return Outcome(None, shortage, "")
        log(f"checking in this process, as no child can be started: {cause}")
        return None

    try:
        assert child.stdin and child.stdout and child.stderr
        Job("child's input", functools.partial(_write, child.stdin, call)).start()
        stdout, stderr = _PipeReader(child.stdout), _PipeReader(child.stderr)
        # The child's end is awaited, not its pipes': a process that it started may keep them open.
        in_time = _ends_within(child, limit, tick)
    finally:
        child.kill()
        _ends_within(child, PATIENCE_AFTER_KILL)

    last, log_text = _last_message(stdout.result()), ort_log.decode(stderr.result())
    if last.doing is None:
        return Outcome(last.result, None, log_text)
    crash = _death(child.returncode, last.doing) if in_time else _hang(limit, last.doing)
    return Outcome(last.result, crash.with_evidence(*ort_log.last_lines(log_text)), log_text)


def serve() -> None:
    """The child's main function."""
    lifeline.end_with(int(sys.argv[1]))
    channel = os.fdopen(os.dup(STDOUT), "wb")
    os.dup2(STDERR, STDOUT)  # whatever else is printed belongs in the log

    def send(doing: str | None, result: object) -> None:
        channel.write(b"\n" + MARK + base64.b64encode(pickle.dumps(Message(doing, result))) + b"\n")
        channel.flush()

    send("starting", None)  # which fails if the parent has gone already
    function, argument = pickle.load(sys.stdin.buffer)
    send(None, function(argument, send))
    sys.stderr.flush()
    os._exit(0)  # taking CUDA down in good order only costs time


def _spawn() -> subprocess.Popen[bytes]:
    # In these, sys.executable is the application itself.
    if getattr(sys, "frozen", False) or "__compiled__" in globals():
        raise OSError("this is a frozen application")
    if "uwsgi" in sys.modules:
        raise OSError("this is uWSGI")
    if not os.path.basename(sys.executable or "").lower().startswith(("python", "pypy")):
        raise OSError(f"{sys.executable!r} is not a Python interpreter")

    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    path = [entry for entry in sys.path if isinstance(entry, str)] + [os.path.dirname(package)]
    # `ortboot run` would have the child load libraries before it has been told which.
    env = {name: value for name, value in os.environ.items() if name != "ORTBOOT_RUN"}
    return subprocess.Popen(
        [sys.executable, "-c", BOOTSTRAP, str(os.getpid()), *path],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        start_new_session=True,  # Ctrl-C is for the parent's handler to judge
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def _write(pipe: IO[bytes], data: bytes) -> None:
    with pipe:
        rest = memoryview(data)
        while rest:
            rest = rest[pipe.write(rest) :]


class _PipeReader:
    """Keeps a pipe empty, so that the child never blocks on it."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._chunks: list[bytes] = []
        self._job = Job("child's output", lambda: self._read(pipe)).start()

    def result(self) -> bytes:
        self._job.wait(PATIENCE_WITH_PIPE)
        return b"".join(self._chunks)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read(io.DEFAULT_BUFFER_SIZE):
                self._chunks.append(chunk)


def _last_message(stdout: bytes) -> Message:
    *whole_lines, _unfinished = stdout.split(b"\n")
    for line in reversed(whole_lines):
        if line.startswith(MARK):
            message: Message = pickle.loads(base64.b64decode(line[len(MARK) :]))
            return message
    return Message("starting", None)


def _ends_within(child: subprocess.Popen[bytes], limit: float, tick: Tick | None = None) -> bool:
    started, waiter = time.monotonic(), Job("child", child.wait).start()
    while not waiter.wait(TICK_INTERVAL):
        waited = time.monotonic() - started
        if waited >= limit:
            return False
        if tick:
            tick(waited)
    return True


def _death(status: int, doing: str) -> Problem:
    ending = _ending(status)
    was_sent_a_signal = status < 0 and ending not in FAULTS
    memory_limits = tuple(limits.describe_memory_limits())
    summary = f"A child process died ({ending}) while {doing}."
    return Problem("crashed", summary, memory_limits, transient=was_sent_a_signal)


def _hang(limit: float, doing: str) -> Problem:
    summary = f"A child process did not finish within {limit:g} s while {doing}."
    return Problem("crashed", summary, (LIMIT_HINT,), transient=True)


def _ending(status: int) -> str:
    if -status in list(signal.Signals):
        return signal.Signals(-status).name
    if status > LARGEST_PLAIN_STATUS:
        return f"exit status {status:#x}"
    return f"exit status {status}"
