"""The inputs that a model takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ortboot._session.protocols import Session

UNNAMED_DIMENSION = "?"


class Input(NamedTuple):
    name: str
    type: str  # in ONNX's words, as "tensor(float)"
    shape: tuple[int | str, ...]  # a free dimension by its name; empty too if the rank is unknown

    @property
    def is_free(self) -> bool:
        return any(isinstance(size, str) for size in self.shape)

    def __str__(self) -> str:
        return f"{self.name} [{', '.join(map(str, self.shape))}]"


def inputs_of(session: Session) -> tuple[Input, ...]:
    return tuple(
        Input(each.name, each.type, tuple(map(_dimension, each.shape)))
        for each in session.get_inputs()
    )


def _dimension(size: int | str | None) -> int | str:
    if size is None or size == "" or (isinstance(size, int) and size < 0):
        return UNNAMED_DIMENSION
    return size
