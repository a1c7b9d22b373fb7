"""Replacing InferenceSession's methods, and putting them back.

The class is changed rather than its name rebound, so as to reach subclasses and earlier imports.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

from ortboot._process.state import Process

Method = Callable[..., None]
METHODS = ("__init__", "set_providers")


class PatchSettings(NamedTuple):
    device_id: int | None
    override_cpu: bool


class Replacement(NamedTuple):
    owner: type
    wrapper: Method
    original: Method | None  # None if the class only inherited the method


def apply(
    process: Process, settings: PatchSettings, owner: type, wrap: Callable[[str, Method], Method]
) -> None:
    with process.lock:
        process.patch = settings
        for name in METHODS:
            if name not in process.replacements:
                wrapper = wrap(name, getattr(owner, name))
                process.replacements[name] = Replacement(owner, wrapper, vars(owner).get(name))
                setattr(owner, name, wrapper)


def undo(process: Process) -> None:
    with process.lock:
        process.patch = None
        for name, (owner, wrapper, original) in list(process.replacements.items()):
            if vars(owner).get(name) is not wrapper:
                continue  # someone has wrapped ours in turn; it stays, and passes calls through
            del process.replacements[name]
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
