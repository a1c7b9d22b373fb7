"""All of the package's threads and locks.

Background jobs only get ahead of work that the caller then repeats in order, finding it done
or meeting the same error itself. So they hand nothing back. They must not import, log or take
a lock, because `fork` and `import` wait for them while holding Python's own locks.
"""

from __future__ import annotations

import os
import sys
import threading
from typing import IO, Callable, TypeVar

T = TypeVar("T")
LIBRARIES = "libraries"
FORK_PATIENCE = 30  # seconds; a driver that hangs must not take fork() with it


class _State:
    def __init__(self) -> None:
        self.loading = threading.RLock()
        self.jobs: dict[str, threading.Thread] = {}
        self.gpu = threading.Condition()
        self.builders = 0


_state = _State()


def driver(device_id: int) -> str:
    """The name of the job that starts a GPU."""
    return f"GPU {device_id}"


def loading() -> threading.RLock:
    """Held from choosing libraries until they are loaded or a job has been started for that."""
    return _state.loading


def start(name: str, job: Callable[[], object]) -> None:
    """Run a job in the background, unless one of that name is running. Hold `loading()`."""

    def run() -> None:
        try:
            job()
        except Exception:
            pass  # the caller will meet it again

    if name in _state.jobs and _state.jobs[name].is_alive():
        return
    # Not a daemon: the interpreter must not unload CUDA under a thread that is inside it.
    thread = threading.Thread(target=run, name=f"ortboot {name}", daemon=False)
    try:
        thread.start()
    except RuntimeError:  # at shutdown, or at a limit on threads
        run()
    else:
        _state.jobs[name] = thread


def wait(name: str = "", timeout: float | None = None) -> None:
    """Wait for the job of that name, or for all."""
    for key, thread in list(_state.jobs.items()):
        if name in ("", key):
            thread.join(timeout)


def collect(pipe: IO[bytes]) -> Callable[[], bytes]:
    """Keep a child's pipe empty. Once the child has ended, the result gives what it wrote."""
    chunks: list[bytes] = []

    def read() -> None:
        with pipe:
            while chunk := pipe.read(1 << 16):
                chunks.append(chunk)

    def result() -> bytes:
        thread.join(2)
        return b"".join(chunks)

    thread = threading.Thread(target=read, name="ortboot pipe", daemon=True)
    thread.start()
    return result


def hold_imports() -> None:
    """From now on, those who would load the same libraries first wait for that job."""
    if _ImportGate not in sys.meta_path:
        sys.meta_path.insert(0, _ImportGate)


class _ImportGate:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in ("onnxruntime", "torch"):
            wait(LIBRARIES)


# A first Conv may capture a CUDA stream, and a session created meanwhile fails with error 900.
# So sessions are built side by side, but the smoke model runs alone.
def alongside_others(build: Callable[[], T]) -> T:
    state = _state
    with state.gpu:
        state.builders += 1
    try:
        return build()
    finally:
        with state.gpu:
            state.builders -= 1
            state.gpu.notify_all()


def alone(run: Callable[[], T]) -> T:
    state = _state
    with state.gpu:
        state.gpu.wait_for(lambda: not state.builders)
        return run()


def _reset() -> None:
    global _state
    _state = _State()  # the threads that held its locks do not exist in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: wait(timeout=FORK_PATIENCE), after_in_child=_reset)
