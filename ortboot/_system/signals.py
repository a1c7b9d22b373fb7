"""Keeping the caller's signal handlers out of work that must not be cut short.

Python runs a handler in the main thread, between any two steps of whatever that thread is doing.
Inside `os.path.exists`, a handler's TimeoutError is swallowed and a file seems to be absent. Inside
ONNX Runtime's import, Ctrl-C turns into an ImportError, and NumPy cannot be imported a second time.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Callable, Iterator

from ortboot._errors import raised_in

if TYPE_CHECKING:
    from types import FrameType

    Handler = Callable[[int, FrameType | None], object]

SIGACTION_BYTES = 512  # The structure is only copied, so any size that holds it will do.
_sigaction = None if sys.platform == "win32" else ctypes.PyDLL(None).sigaction


@contextmanager
def defer_signals() -> Iterator[None]:
    """Hold back Python's signal handlers during a block, and run them when it ends.

    Ctrl-C cannot end the block, so it must not wait for the driver, a child process or a lock.
    """
    handlers: dict[int, Handler] = {}
    received: dict[int, FrameType | None] = {}
    deferring_process: int | None = os.getpid()

    def receive(number: int, frame: FrameType | None) -> None:
        # This function can outlive the block, as in a child that another thread has forked.
        if os.getpid() == deferring_process:
            received[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in range(1, signal.NSIG):
            handler = signal.getsignal(number)
            if callable(handler):
                handlers[number] = handler
                if not _set_handler(number, receive):
                    break
        yield
    finally:
        # The stack makes every call, last first, even if a handler raises.
        with ExitStack() as calls:
            deferring_process = None
            for number in reversed(received):
                calls.callback(handlers[number], number, received[number])
            for number, handler in handlers.items():
                if signal.getsignal(number) is receive:
                    calls.callback(_set_handler, number, handler)


def _set_handler(number: int, handler: Handler) -> bool:
    """Replace Python's handler for a signal. Return False in a thread that runs no handlers.

    `signal.signal` also discards the flags and any handler that native code has set for the
    signal, so those are saved and put back.
    """
    native_action = ctypes.create_string_buffer(SIGACTION_BYTES)
    if _sigaction:
        _sigaction(number, None, native_action)
    try:
        signal.signal(number, handler)
    except ValueError as error:
        if not raised_in(error, "signal"):
            raise
        return False
    finally:
        if _sigaction:
            _sigaction(number, native_action, None)
    return True
