"""Replacing ONNX Runtime's functions, and putting them back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterable, NamedTuple

from ortboot._process.state import Process

if TYPE_CHECKING:
    from ortboot._ort.redirection import ByModel, Overrides

Function = Callable[..., Any]


class PatchSettings(NamedTuple):
    overrides: Overrides
    override_cpu: bool | ByModel
    may_fall_back: bool
    search_paths: tuple[str, ...]


class Hook(NamedTuple):
    owner: object  # a class or a module
    name: str
    wrap: Callable[[Function], Function]


class Replacement(NamedTuple):
    owner: object
    wrapper: Function
    original: Function


def apply(process: Process, settings: PatchSettings, hooks: Iterable[Hook]) -> None:
    with process.lock:
        process.patch = settings
        for owner, name, wrap in hooks:
            if name not in process.replacements:
                original = getattr(owner, name)
                wrapper = wrap(original)
                process.replacements[name] = Replacement(owner, wrapper, original)
                setattr(owner, name, wrapper)


def undo(process: Process) -> None:
    with process.lock:
        process.patch = None
        for name, (owner, wrapper, original) in list(process.replacements.items()):
            # If someone has wrapped ours in turn, it stays, and passes calls through.
            if getattr(owner, name) is wrapper:
                del process.replacements[name]
                setattr(owner, name, original)
