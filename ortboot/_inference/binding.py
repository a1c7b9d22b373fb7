"""The IO binding of a session with graphs, which notes what is bound to it.

A graph fixes addresses, and ONNX Runtime does not tell those of a binding's inputs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy

from ortboot._data.providers import DTYPES_BY_ORT_NAME, ELEMENT_TYPES
from ortboot._errors import bad_option
from ortboot._inference import streams
from ortboot._inference.arrays import DTYPE_NAMES, Tensor
from ortboot._ort import private, runtime

if TYPE_CHECKING:
    from ortboot._inference.runner import Signature
    from ortboot._ort.protocols import Session

# These change nothing that is bound. Any other method that is not overridden below may.
READING_METHODS = frozenset(
    (
        *("get_outputs", "get_outputs_as_ortvaluevector", "copy_outputs_to_cpu"),
        *("synchronize_inputs", "synchronize_outputs"),
    )
)
DTYPES_BY_NUMBER = {each.number: dtype for dtype, each in ELEMENT_TYPES.items()}

OrtBinding: Any = runtime.imported().IOBinding


class IOBinding(OrtBinding):  # type: ignore[misc]
    """An onnxruntime.IOBinding whose runs can be replayed, if all that it binds is on the GPU."""

    def __init__(self, session: Session, signature: Signature) -> None:
        super().__init__(session)
        # This tells whose binding it is, for as long as the notes can be trusted.
        self._signature: Signature | None = signature
        self._inputs: dict[str, Tensor | None] = {}
        self._outputs: dict[str, None] = {}  # These are in the order of `get_outputs`.
        self._inputs_by_graph_id: dict[str, dict[str, Tensor | None]] = {}

    def __getattribute__(self, name: str) -> Any:
        is_known = name[0] == "_" or name in READING_METHODS or name in vars(IOBinding)
        if not is_known and hasattr(OrtBinding, name):
            self._signature = None
        return super().__getattribute__(name)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = None
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        if isinstance(element_type, int):
            dtype = DTYPES_BY_NUMBER.get(element_type)
        else:
            dtype = DTYPE_NAMES.get(numpy.dtype(element_type))
        if device_type == "cuda" and dtype:
            self._inputs[name] = Tensor(buffer_ptr, tuple(shape), dtype, device_id)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = None
        super().bind_ortvalue_input(name, ortvalue)
        self._inputs[name] = _tensor_of(ortvalue)

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = None
        super().bind_cpu_input(name, arr_on_cpu)

    def bind_output(self, name: str, *place: Any, **keywords: Any) -> None:
        super().bind_output(name, *place, **keywords)
        self._outputs[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_output(name, ortvalue)
        self._outputs[name] = None

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        super().clear_binding_inputs()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        super().clear_binding_outputs()


def check_graph_id(binding: Any, graph_id: str) -> None:
    """Refuse a run that counts on its id to bring back inputs that are no longer bound."""
    if type(binding) is not IOBinding:
        return
    seen, inputs = binding._inputs_by_graph_id, dict(binding._inputs)
    if seen.get(graph_id, inputs) != inputs and inputs in seen.values():
        raise bad_option(
            f"The run has the gpu_graph_id {graph_id!r}, and its binding has another id's inputs.",
            "A run uses only what is bound. Give each id a binding of its own.",
        )
    seen[graph_id] = inputs


def bound_tensors(
    binding: Any, signature: Signature, gpu: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]] | None:
    """Return a binding's inputs and outputs, or None unless all are known to be on that GPU."""
    if type(binding) is not IOBinding or binding._signature is not signature:
        return None
    # An output that was bound without memory gets some in its first run.
    values = private.native_binding(binding).get_outputs()
    inputs: Any = dict(binding._inputs)
    outputs: Any = dict(zip(binding._outputs, map(_tensor_of, values)))
    tensors = [*inputs.values(), *outputs.values()]
    on_the_gpu = all(each and each.address and each.gpu == gpu for each in tensors)
    if not on_the_gpu or not outputs or inputs.keys() != signature.required:
        return None
    return inputs, outputs


def _tensor_of(value: Any) -> Tensor | None:
    """Return where an OrtValue is, or None unless it is a tensor of numbers on a GPU."""
    if not value.is_tensor() or value.device_name().lower() != "cuda":
        return None
    address, dtype = value.data_ptr(), DTYPES_BY_ORT_NAME.get(value.data_type())
    return Tensor(address, tuple(value.shape()), dtype, streams.gpu_of(address)) if dtype else None
