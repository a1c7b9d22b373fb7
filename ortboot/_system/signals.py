"""Keeping Ctrl-C out of the few steps that must not be cut short.

Python raises KeyboardInterrupt between any two steps of the main thread. Inside ONNX Runtime's
import it turns into an ImportError, and NumPy cannot be imported a second time. Inside the start of
a thread or a child process, it leaves one running that nothing waits for.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Callable, Iterator

if TYPE_CHECKING:
    from types import FrameType

    Handler = Callable[[int, FrameType | None], object]

SIGACTION_BYTES = 512  # The structure is only copied, so any size that holds it will do.
_sigaction = None if sys.platform == "win32" else ctypes.PyDLL(None).sigaction


@contextmanager
def defer_signals() -> Iterator[None]:
    """Hold back Python's signal handlers during a block, and run them when it ends.

    Ctrl-C cannot end the block, so it must not wait for the driver, a child process or a lock.
    Handlers run only in the main thread, so in any other this does nothing.
    """
    if threading.get_ident() != threading.main_thread().ident:
        yield
        return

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
                _set_handler(number, receive)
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


def _set_handler(number: int, handler: Handler) -> None:
    """Replace Python's handler for a signal, and keep any flags or handler of native code."""
    native_action = ctypes.create_string_buffer(SIGACTION_BYTES)
    if _sigaction:
        _sigaction(number, None, native_action)
    try:
        signal.signal(number, handler)
    except ValueError:
        pass  # A subinterpreter has a main thread, but may set no handlers.
    finally:
        if _sigaction:
            _sigaction(number, native_action, None)


def is_from_handler(error: Exception) -> bool:
    """Return whether a signal handler has raised an exception, as it does for a timeout.

    This is for work that may fail in any package, where `raised_in` has no list to go by.
    """
    import traceback  # That is too slow an import for `preload`.

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(each, "func", each) for each in handlers]  # This unwraps a partial.
    codes = {getattr(each, "__code__", None) for each in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
