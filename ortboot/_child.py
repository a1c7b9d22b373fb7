"""Running checks in a child process, where a crash or a hang can be reported."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from typing import Any, Callable, Mapping, NamedTuple

from . import _catalog, _host, _startup
from ._errors import OrtbootError, bad_option, error, log
from ._preload import Survey

DEFAULT_TIMEOUT = 300  # seconds; compiling PTX for a GPU newer than the build can take minutes
# The path is set before any import, so that the working directory cannot shadow a module.
BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from ortboot._probe import serve; serve()"
MARK = "ortboot-facts "


class Outcome(NamedTuple):
    facts: dict[str, Any]  # all that the child reported, even if it then died
    crash: OrtbootError | None
    log: str


def why_not() -> str:
    """Why no child can be started, or "". Elsewhere sys.executable is the application itself."""
    if getattr(sys, "frozen", False) or "__compiled__" in globals():
        return "this is a frozen application"
    if "uwsgi" in sys.modules:
        return "this is uWSGI"
    if not os.path.basename(sys.executable or "").lower().startswith(("python", "pypy")):
        return f"{sys.executable!r} is not a Python interpreter"
    return ""


def run(
    task: str, arguments: Mapping[str, object], tick: Callable[[float], None] | None = None
) -> Outcome | None:
    """Run a task of _probe in a child. None, with the reason logged, if there can be no child."""
    limit, reason = _timeout(), why_not()
    path = [entry for entry in sys.path if isinstance(entry, str)]
    path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # `ortboot run` would have the child load libraries before it has been told which.
    env = {name: value for name, value in os.environ.items() if name != "ORTBOOT_RUN"}
    try:
        if reason:
            raise OSError(reason)
        child = subprocess.Popen(
            [sys.executable, "-c", BOOTSTRAP, json.dumps([task, arguments]), *path],
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except OSError as cause:
        log(f"checking in this process, as no child can be started: {cause}")
        return None

    # The child's end is awaited, not its pipes': a process that it started may keep them open.
    readers = [_startup.collect(pipe) for pipe in (child.stdout, child.stderr) if pipe]
    try:
        hung = not _ends_within(child, limit, tick)
    finally:
        child.kill()
        _ends_within(child, 5)  # stuck in the driver, it may outlast even that
    out, err = (read() for read in readers)

    facts: dict[str, Any] = {}
    for line in out.decode(errors="replace").split("\n")[:-1]:
        if line.startswith(MARK):
            facts.update(json.loads(line[len(MARK) :]))
    text = err.decode(errors="replace").replace("\0", "")  # ORT logs in UTF-16 on Windows
    if facts.get("doing") == "":
        return Outcome(facts, None, text)
    how = f"did not finish within {limit:g} s" if hung else f"died ({_ending(child.returncode)})"
    hint = "ORTBOOT_TIMEOUT sets the limit, in seconds." if hung else ""
    summary = f"A child process {how} while {facts.get('doing', 'starting')}."
    return Outcome(facts, error("crashed", summary, hint, tail(text)), text)


def validate(found: Survey, device_id: int) -> bool:
    """Run the smoke model in a child and raise its error. False if this process has to."""
    wish = found.wish._replace(search_paths=(*loaded_folders(), *found.wish.search_paths))
    outcome = run("smoke", {"device_id": device_id, "wish": wish})
    if outcome is None:
        return False
    if outcome.facts.get("busy"):
        log("checking in this process, as the child found the GPU in exclusive use")
        return False
    if outcome.crash:
        raise outcome.crash
    for problem in outcome.facts["problems"]:
        raise revive(problem, outcome.log)
    return True


def loaded_folders() -> list[str]:
    """Where this process got its NVIDIA libraries, so that a child can take the same."""
    paths = (path for path in _host.current().loaded if _catalog.family_of(os.path.basename(path)))
    return list(dict.fromkeys(map(os.path.dirname, paths)))


def revive(problem: Mapping[str, Any], stderr: str) -> OrtbootError:
    # When ORT drops a provider, only its log says why.
    errors = [line for line in stderr.splitlines() if "[E:onnxruntime" in line]
    said = tail("\n".join(errors)) if problem["code"] == "cpu-fallback" else ""
    return error(problem["code"], problem["message"], said, fix=problem["fix"])


def tail(text: str) -> str:
    lines = [line for line in text.splitlines() if line.strip() and "[V:onnxruntime" not in line]
    return "\n".join(line[:500] for line in lines[-8:])


def _ends_within(
    child: subprocess.Popen[bytes], limit: float, tick: Callable[[float], None] | None = None
) -> bool:
    started = time.monotonic()
    while child.poll() is None:
        waited = time.monotonic() - started
        if waited >= limit:
            return False
        if tick:
            tick(waited)
        time.sleep(0.01)
    return True


def _timeout() -> float:
    text = os.environ.get("ORTBOOT_TIMEOUT") or str(DEFAULT_TIMEOUT)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise bad_option(f"ORTBOOT_TIMEOUT must be a number of seconds above 0, not {text!r}.")
    return float(text)


def _ending(status: int | None) -> str:
    if status is not None and -status in list(signal.Signals):
        return signal.Signals(-status).name
    return f"exit status {status:#x}" if status and status > 255 else f"exit status {status}"
