"""Why CUDA has no kernel for a node, found by offering ONNX Runtime models of that node alone.

Its own list, `get_all_opkernel_def`, crashes a GPU build unless TensorRT is installed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ortboot._data.providers import CPU, CUDA
from ortboot._doctor import one_node, session_log
from ortboot._doctor.graph import Use
from ortboot._session import construct, failures

if TYPE_CHECKING:
    from ortboot._session.protocols import Ort


class Kernel(NamedTuple):
    """The nearest that CUDA has."""

    opset: int
    lacks: tuple[str, ...] = ()  # the node's types that it does not take
    takes: tuple[str, ...] = ()  # in their place


class Prober:
    def __init__(self, ort: Ort, device_id: int) -> None:
        self._ort, self._device_id = ort, device_id
        self._answers: dict[bytes, bool | None] = {}

    def has_a_kernel(self, use: Use) -> bool | None:
        """None if ONNX Runtime does not take the node on its own."""
        model = one_node.model_of(use)
        if model is None:
            return None
        if model not in self._answers:
            self._answers[model] = self._lands_on_the_gpu(model)
        return self._answers[model]

    def nearest_kernel(self, use: Use) -> Kernel | None:
        """With the node's own types if that can be, and then at the newest opset."""
        for opset in one_node.opsets_of(use):
            if self.has_a_kernel(use._replace(opset=opset)):
                return Kernel(opset)
        for opset in (use.opset, *one_node.opsets_of(use)):
            for other in one_node.with_usual_types(use._replace(opset=opset)):
                if self.has_a_kernel(other):
                    return _kernel_in_other_types(use, other)
        return None

    def _lands_on_the_gpu(self, model: bytes) -> bool | None:
        ort, providers = self._ort, {CUDA: {"device_id": str(self._device_id)}}
        options = construct.plain_options(ort, like=None)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            with session_log.captured(ort, options) as log:
                construct.session(ort, model, options, providers)
        except Exception as cause:
            # A kernel may want its weights as constants, but it has been chosen by then.
            if not failures.is_from_ort(cause):
                raise
        placed = log.placed()
        if not placed:
            return False if log.without_a_kernel() else None
        return all(provider != CPU for provider, _ in placed)


def _kernel_in_other_types(own: Use, other: Use) -> Kernel:
    changes = {
        one_node.type_name(before): one_node.type_name(after)
        for before, after in zip(own.types, other.types)
        if before != after
    }
    return Kernel(other.opset, tuple(changes), tuple(dict.fromkeys(changes.values())))
