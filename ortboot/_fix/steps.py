"""What a fix consists of."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Union

from ortboot._errors import Run, SetVariable


class Write(NamedTuple):
    """A step that no command can take."""

    path: str
    content: bytes
    before: bytes | None = None  # what an edit was made from
    purpose: str = ""  # of a file that is not text


class Download(NamedTuple):
    """Fetch all that is to be installed, so that a failure comes before anything is removed."""

    words: tuple[str, ...]  # a command, less the temporary folder that ends it
    beside: str  # where to make that folder
    is_cached: bool = False  # by the installer, which then needs no pointing to the folder

    def to_install_from(self, folder: str) -> tuple[SetVariable, ...]:
        if self.is_cached:
            return ()
        return SetVariable("PIP_NO_INDEX", "1"), SetVariable(
            "PIP_FIND_LINKS", Path(folder).as_uri()
        )


Step = Union[Run, SetVariable, Write, Download]


class Unreadable(Exception):
    """A project's file that no fix can be planned from. The message names it."""


class Fix(NamedTuple):
    """The one plan for a whole installation. With no steps and no obstacle, it needs none."""

    summary: str = ""
    steps: tuple[Step, ...] = ()
    requirements: tuple[str, ...] = ()  # what the steps install
    remarks: tuple[str, ...] = ()
    obstacle: str = ""  # why ortboot will not take the steps, or why there are none

    # For whoever takes the steps.
    variables: tuple[SetVariable, ...] = ()  # which hold the installer to this environment
    project_files: tuple[str, ...] = ()  # which its commands may change

    @property
    def explanation(self) -> tuple[str, ...]:
        return (self.obstacle, *self.remarks) if self.obstacle else self.remarks
