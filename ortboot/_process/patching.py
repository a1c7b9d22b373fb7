"""Replacing ONNX Runtime's functions, and putting them back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ortboot._process.state import Process

if TYPE_CHECKING:
    from ortboot._ort.redirection import ByModel, Overrides

Function = Callable[..., Any]


class PatchSettings(NamedTuple):
    overrides: Overrides
    override_cpu: bool | ByModel
    may_fall_back: bool
    search_paths: tuple[str, ...]


class Replacement(NamedTuple):
    owner: object  # a class or a module
    wrapper: Function
    original: Function


def replace(
    process: Process, owner: object, name: str, wrap: Callable[[Function], Function]
) -> None:
    with process.lock:
        if name not in process.replacements:
            original = getattr(owner, name)
            process.replacements[name] = Replacement(owner, wrap(original), original)
            setattr(owner, name, process.replacements[name].wrapper)


def undo(process: Process) -> None:
    with process.lock:
        process.patch = None
        for name, (owner, wrapper, original) in list(process.replacements.items()):
            # If someone has wrapped ours in turn, it stays, and passes calls through.
            if getattr(owner, name) is wrapper:
                del process.replacements[name]
                setattr(owner, name, original)
