"""Deferring Python's signal handlers."""

import faulthandler
import os
import signal
import sys
import threading

import pytest

from ortboot._system import limits, threads
from ortboot._system.signals import defer_signals

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1 and SIGUSR2")


@pytest.fixture
def calls():
    """Return the list of signals that have been handled. The handler of SIGUSR1 then raises."""
    handled = []

    def handler(number, frame):
        handled.append(number)
        if number == signal.SIGUSR1:
            raise SystemExit

    before = {each: signal.signal(each, handler) for each in (signal.SIGUSR1, signal.SIGUSR2)}
    yield handled
    for number, original in before.items():
        signal.signal(number, original)


def test_every_handler_runs_in_order_when_the_outermost_block_ends(calls):
    handler = signal.getsignal(signal.SIGUSR1)
    with pytest.raises(SystemExit), defer_signals():
        with defer_signals():
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR2)
        inside = list(calls)
    assert (inside, calls) == ([], [signal.SIGUSR1, signal.SIGUSR2])
    assert signal.getsignal(signal.SIGUSR1) is signal.getsignal(signal.SIGUSR2) is handler


def test_handler_that_the_block_installs_is_kept(calls):
    with defer_signals():
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGUSR2) == signal.SIG_IGN


def test_native_handler_in_front_of_pythons_is_kept(calls, tmp_path):
    with open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGUSR2, file, all_threads=False, chain=True)
        try:
            with defer_signals():
                pass
            signal.raise_signal(signal.SIGUSR2)
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert "test_native_handler" in (tmp_path / "stack").read_text() and calls == [signal.SIGUSR2]


def test_block_in_another_thread_defers_nothing(calls):
    is_inside, may_leave = threading.Event(), threading.Event()

    def block():
        with defer_signals():
            is_inside.set()
            may_leave.wait()

    thread = threading.Thread(target=block)
    thread.start()
    assert is_inside.wait(60)
    signal.raise_signal(signal.SIGUSR2)
    handled = list(calls)
    may_leave.set()
    thread.join()
    assert handled == [signal.SIGUSR2]


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_child_that_is_forked_during_a_block_handles_its_signals(calls):
    with defer_signals():
        child = os.fork()
        if not child:
            signal.raise_signal(signal.SIGUSR2)
            os._exit(0 if calls else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_task_without_a_thread_does_not_keep_an_interrupt_for_its_result(monkeypatch):
    monkeypatch.setattr(limits, "can_allocate", lambda size: False)
    with pytest.raises(KeyboardInterrupt):
        threads.Task("test", signal.raise_signal, signal.SIGINT)
    assert isinstance(threads.Task("test", int, "no number").error, ValueError)
