"""Ending a child process with its parent, even if it is stuck and the parent is killed."""

from __future__ import annotations

import ctypes
import signal
import sys

PR_SET_PDEATHSIG = 1  # https://man7.org/linux/man-pages/man2/pr_set_pdeathsig.2const.html
# https://learn.microsoft.com/en-us/windows/win32/api/winbase/nf-winbase-registerwaitforsingleobject
SYNCHRONIZE, INFINITE, WT_EXECUTEONLYONCE = 0x100000, 0xFFFFFFFF, 8


def end_with(parent_id: int) -> None:
    """The system does it. A thread of ours could not, as ONNX Runtime may be holding the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    elif sys.platform == "win32":
        from ctypes import wintypes

        kernel32 = ctypes.WinDLL("kernel32")
        kernel32.OpenProcess.restype = kernel32.GetCurrentProcess.restype = wintypes.HANDLE
        parent = wintypes.HANDLE(kernel32.OpenProcess(SYNCHRONIZE, False, parent_id))
        # The callback is given the argument after it, and so becomes TerminateProcess(this).
        kernel32.RegisterWaitForSingleObject(
            ctypes.byref(wintypes.HANDLE()),
            parent,
            kernel32.TerminateProcess,
            wintypes.HANDLE(kernel32.GetCurrentProcess()),
            wintypes.ULONG(INFINITE),
            WT_EXECUTEONLYONCE,
        )
