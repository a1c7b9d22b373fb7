"""The ways to name a GPU, and which of the visible ones a name stands for."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Mapping, Sequence, Union

from ortboot._errors import Failure, Problem
from ortboot._gpu.target import Gpu

if TYPE_CHECKING:
    from uuid import UUID

    import torch

    DeviceId = Union[int, str, UUID, torch.device]  # what callers may pass

Device = Union[int, str]  # CUDA's number for it; or AUTO or a UUID, which only the driver can place
AUTO = "auto"

NUMBERED = r"cuda:\s*([0-9]{1,9})"
# As in CUDA_VISIBLE_DEVICES, the start of a UUID will do. torch gives one whole, with no prefix.
PREFIXED_UUID = r"(gpu|mig)-([0-9a-f][0-9a-f-]{0,35})"
BARE_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


def named_by(text: str) -> Device | None:
    """`text` is stripped and in lower case. None if it is no name, as a plain number is not."""
    if text == AUTO:
        return AUTO
    if match := re.fullmatch(NUMBERED, text):
        return int(match[1])
    if match := re.fullmatch(PREFIXED_UUID, text):
        return f"{match[1].upper()}-{match[2]}"
    return f"GPU-{text}" if re.fullmatch(BARE_UUID, text) else None


def with_most_memory(free: Mapping[int, int]) -> int:
    """Takes each GPU's free memory by its number. The lowest number wins a tie."""
    return max(sorted(free), key=free.__getitem__)


def with_uuid(uuid: str, visible: Sequence[Gpu], env: Mapping[str, str]) -> int:
    matches = [gpu for gpu in visible if _digits(gpu.uuid).startswith(_digits(uuid))]
    if len(matches) == 1:
        return matches[0].id
    how_many = "More than one GPU" if matches else "No GPU"
    summary = f"{how_many} that this process sees has a UUID that starts with {uuid}."
    evidence = [f"{gpu} is {gpu.uuid}." for gpu in visible]
    if "CUDA_VISIBLE_DEVICES" in env:
        evidence.append(f"CUDA_VISIBLE_DEVICES={env['CUDA_VISIBLE_DEVICES']!r} hides any other.")
    raise Failure(Problem("bad-device-id", summary, tuple(evidence)))


def _digits(uuid: str) -> str:
    return uuid.partition("-")[2]
