"""Both ends of a child process, in which a crash or a hang can be survived and reported.

The parent passes a function and its argument. The child answers in messages, each one whole, so
that a death loses nothing that it had found.
"""

from __future__ import annotations

import base64
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Any, Callable, Generic, NamedTuple, TypeVar

from ortboot._log import log
from ortboot._ort.failures import decode_log, last_lines
from ortboot._problem import Problem, bad_option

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
DEFAULT_TIMEOUT = 300  # compiling PTX for a GPU newer than the build can take minutes
POLL_INTERVAL = 0.01
PATIENCE_AFTER_KILL = 5  # stuck in the driver, a child may outlast even that
PATIENCE_WITH_PIPE = 2


class Message(NamedTuple):
    doing: str | None  # None once the function has returned
    result: Any


class Outcome(Generic[T]):
    def __init__(self, result: T | None, crash: Problem | None, stderr: str) -> None:
        self.result = result  # what the function returned; after a crash, the last that it sent
        self.crash = crash
        self.stderr = stderr


def run(
    function: Callable[[A, Send[T]], T], argument: A, tick: Tick | None = None
) -> Outcome[T] | None:
    """Call a module's function in a child. None, with the reason logged, if there can be none."""
    limit = _timeout()
    try:
        child = _spawn(_encode((function, argument)))
    except OSError as cause:
        log(f"checking in this process, as no child can be started: {cause}")
        return None

    # The child's end is awaited, not its pipes': a process that it started may keep them open.
    assert child.stdout and child.stderr
    stdout, stderr = _PipeReader(child.stdout), _PipeReader(child.stderr)
    try:
        in_time = _ends_within(child, limit, tick)
    finally:
        child.kill()
        _ends_within(child, PATIENCE_AFTER_KILL)

    last, log_text = _last_message(stdout.result()), decode_log(stderr.result())
    if last.doing is None:
        return Outcome(last.result, None, log_text)
    if in_time:
        summary = f"A child process died ({_ending(child.returncode)}) while {last.doing}."
        crash = Problem("crashed", summary)
    else:
        summary = f"A child process did not finish within {limit:g} s while {last.doing}."
        crash = Problem("crashed", summary, ("ORTBOOT_TIMEOUT sets the limit, in seconds.",))
    return Outcome(last.result, crash.with_evidence(*last_lines(log_text)), log_text)


def serve() -> None:
    """The child's main function."""
    channel = os.fdopen(os.dup(STDOUT), "wb")
    os.dup2(STDERR, STDOUT)  # whatever else is printed belongs in the log

    def send(doing: str | None, result: object) -> None:
        channel.write(b"\n" + MARK + _encode(Message(doing, result)) + b"\n")
        channel.flush()

    function, argument = _decode(sys.argv[1].encode())
    send(None, function(argument, send))
    sys.stderr.flush()
    os._exit(0)  # taking CUDA down in good order only costs time


def _spawn(call: bytes) -> subprocess.Popen[bytes]:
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
        [sys.executable, "-c", BOOTSTRAP, call.decode(), *path],
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


class _PipeReader:
    """Keeps a pipe empty, so that the child never blocks on it."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._chunks: list[bytes] = []
        self._thread = threading.Thread(
            target=self._read, args=[pipe], name="ortboot pipe", daemon=True
        )
        self._thread.start()

    def result(self) -> bytes:
        self._thread.join(PATIENCE_WITH_PIPE)
        return b"".join(self._chunks)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read(io.DEFAULT_BUFFER_SIZE):
                self._chunks.append(chunk)


def _encode(value: object) -> bytes:
    return base64.b64encode(pickle.dumps(value))


def _decode(text: bytes) -> Any:
    return pickle.loads(base64.b64decode(text))


def _last_message(stdout: bytes) -> Message:
    *whole_lines, _unfinished = stdout.split(b"\n")
    for line in reversed(whole_lines):
        if line.startswith(MARK):
            message: Message = _decode(line[len(MARK) :])
            return message
    return Message("starting", None)


def _ends_within(child: subprocess.Popen[bytes], limit: float, tick: Tick | None = None) -> bool:
    started = time.monotonic()
    while child.poll() is None:
        waited = time.monotonic() - started
        if waited >= limit:
            return False
        if tick:
            tick(waited)
        time.sleep(POLL_INTERVAL)
    return True


def _timeout() -> float:
    text = os.environ.get("ORTBOOT_TIMEOUT") or str(DEFAULT_TIMEOUT)
    if not text.replace(".", "", 1).isdecimal() or float(text) == 0:
        raise bad_option(f"ORTBOOT_TIMEOUT must be a number of seconds above 0, not {text!r}.")
    return float(text)


def _ending(status: int) -> str:
    if -status in list(signal.Signals):
        return signal.Signals(-status).name
    if status > LARGEST_PLAIN_STATUS:
        return f"exit status {status:#x}"
    return f"exit status {status}"
