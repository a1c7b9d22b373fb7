"""Catching and reading stderr, which is often the only place where ONNX Runtime gives a reason."""

from __future__ import annotations

import ctypes
import re
import sys
import tempfile
from typing import IO

MFD_CLOEXEC = 1  # https://man7.org/linux/man-pages/man2/memfd_create.2.html
LOG_ENTRY = re.compile(r"\[([VIWEF]):onnxruntime")  # The letter is the severity.
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
LINES_QUOTED = 8
# A message starts with C++ signatures and ends with the cause, so only its middle is ever cut.
MAX_QUOTED_LENGTH = 4000


def scratch_file() -> IO[bytes]:
    """Open a nameless file. On Linux it is in memory, as no folder may be writable."""
    # Pythons that were built for old systems lack os.memfd_create, even where the C library has it.
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    create = getattr(libc, "memfd_create", None)
    descriptor = create(b"ortboot", MFD_CLOEXEC) if create else -1
    return open(descriptor, "w+b") if descriptor >= 0 else tempfile.TemporaryFile()


def read_log(file: IO[bytes]) -> str:
    """Return all that has been written to a file that took the place of stderr, as plain text."""
    file.seek(0)
    data = file.read().replace(b"\0", b"")  # On Windows, ONNX Runtime writes its lines in UTF-16.
    return COLOUR.sub("", data.decode(errors="replace")).replace("\r", "")


def last_lines(log: str) -> list[str]:
    """Return the end of a log, without verbose entries and short enough to quote as evidence."""
    lines = [line for line in log.splitlines() if line.strip() and _severity(line) != "V"]
    return [_shorten(line) for line in lines[-LINES_QUOTED:]]


def last_errors(log: str) -> list[str]:
    """Return the last of ONNX Runtime's error entries, with the lines that continue them."""
    lines, severity = [], ""
    for line in log.splitlines():
        severity = _severity(line) or severity
        if severity == "E":
            lines.append(line)
    return last_lines("\n".join(lines))


def _severity(line: str) -> str:
    entry = LOG_ENTRY.search(line)
    return entry[1] if entry else ""


def _shorten(line: str) -> str:
    half = MAX_QUOTED_LENGTH // 2
    return line if len(line) <= MAX_QUOTED_LENGTH else f"{line[:half]} [...] {line[-half:]}"
