"""What the doctor says of a slow model."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ortboot._data.releases import FIRST_TO_KEEP_PLANS, FIRST_WITH_CUDNN_PLANS, PLANS_KEPT
from ortboot._doctor.findings import Cause


class Reason(NamedTuple):
    """The fields of `CpuOperator` that many operators may share."""

    cause: Cause
    message: str
    remedy: str | None = None
    costly: bool = True
    newest_opset: int | None = None


QUANTISATION = Reason(
    "quantisation",
    "The model is dynamically quantised, and CUDA has no kernels for that.",
    "Use its float32 or float16 original on the GPU. This one may be faster on the CPU.",
)
NO_KERNEL = Reason(
    "no-kernel",
    "CUDA has no kernel for it at any opset.",
    "Express it with other operators, or move that step out of the model.",
)
ATTRIBUTES = Reason(
    "attributes",
    "CUDA's kernel does not take this node's attributes or inputs.",
    "Export it in a plainer form, such as with its default attributes.",
)
UNKNOWN = Reason(
    "unknown",
    "CUDA has no kernel for it at this opset and data type.",
    "Export the model at an older opset, and in float32 or float16.",
)
NEEDS_ONNX = UNKNOWN._replace(remedy="Install ortboot's extra `onnx`, and the doctor says which.")
UNEXPLAINED = Reason("unknown", "ONNX Runtime gives no reason.")
SHAPE_ARITHMETIC = Reason("shape", "Shape arithmetic, which is quickest there.", costly=False)
ADDED = Reason("added", "Added by ONNX Runtime, for other nodes on the CPU.", costly=False)


def opset(own: int, newest: int) -> Reason:
    leeway = " or an older one" if newest < own else ""  # which another operator may need
    return Reason(
        "opset",
        f"CUDA has no kernel for it at opset {own}.",
        f"The newest with one is opset {newest}. Export the model at that{leeway}.",
        newest_opset=newest,
    )


def data_type(own: Sequence[str], other: Sequence[str], other_opset: int | None) -> Reason:
    at_opset = f", and export the model at opset {other_opset}" if other_opset else ""
    return Reason(
        "data-type",
        f"CUDA has no kernel for it in {' or '.join(own)}.",
        f"Compute it in {' and '.join(other)}{at_opset}.",
        newest_opset=other_opset,
    )


def on_changing_shapes(
    free_inputs: Sequence[str], release: tuple[int, ...], *, is_certain: bool
) -> tuple[str, ...]:
    subject = "The model's convolutions" if is_certain else "If the model has convolutions, they"
    if release >= FIRST_TO_KEEP_PLANS:
        does = f"plans each one for every new shape, and keeps only {PLANS_KEPT} shapes"
        remedy = f"Pad the inputs to at most {PLANS_KEPT} shapes"
    elif release >= FIRST_WITH_CUDNN_PLANS:
        does = "plans each one again whenever the shape differs from the last"
        newer = "{}.{}".format(*FIRST_TO_KEEP_PLANS)
        remedy = f"Pad the inputs to one shape, or with {newer} to {PLANS_KEPT}"
    else:
        does = "searches for each one's algorithm at every new shape, and keeps them all"
        remedy = "Pad the inputs to a few shapes"
    return (
        f"{subject} have free dimensions, from {' and '.join(free_inputs)}.",
        f"This ONNX Runtime {does}, which can be far slower than the CPU.",
        f"{remedy}. `ortboot tune` measures it.",
    )
