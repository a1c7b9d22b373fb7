"""Writing a project's files so that they are never half written, and putting them back."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Iterable

from ortboot._fix.files import line_ends


def read(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except FileNotFoundError:
        return None


def write(path: str, content: bytes) -> None:
    real = Path(os.path.realpath(path))  # a link stays a link
    draft = real.with_name(f".{real.name}.ortboot")
    if real.exists() and not os.access(real, os.W_OK):  # which replacing it would get around
        raise PermissionError(f"{path} is read-only")
    real.parent.mkdir(exist_ok=True)
    try:
        draft.write_bytes(content)
        if real.exists():
            shutil.copymode(real, draft)
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


class Snapshot:
    """Files as they were before a fix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._contents = {path: read(path) for path in paths}
        folders = {os.path.dirname(path) for path in self._contents}
        self._new_folders = [folder for folder in folders if not os.path.exists(folder)]

    def keep_line_ends(self, paths: Iterable[str]) -> None:
        """`uv add`, for one, rewrites them all."""
        for path in paths:
            before, now = self._contents[path], read(path)
            if not before or not now:
                continue
            kept = line_ends.as_in(before, now)
            if kept != now:
                write(path, kept)

    def restore(self) -> list[str]:
        """Returns those that had changed."""
        changed = [path for path, before in self._contents.items() if read(path) != before]
        for path in changed:
            before = self._contents[path]
            if before is None:
                os.unlink(path)
            else:
                write(path, before)
        for folder in self._new_folders:
            if os.path.isdir(folder) and not os.listdir(folder):
                os.rmdir(folder)
        return changed
