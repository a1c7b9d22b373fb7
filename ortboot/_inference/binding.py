"""The IO binding of a session with graphs, which notes what is bound to it.

A graph fixes addresses, and ONNX Runtime does not tell those of a binding's inputs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

import numpy

from ortboot._data.providers import DTYPES_BY_ORT_NAME, ELEMENT_TYPES
from ortboot._inference import streams
from ortboot._inference.arrays import DTYPE_NAMES, Tensor
from ortboot._inference.tensors import NO_WAIT_ENTRY
from ortboot._ort import private, runtime
from ortboot._ort.construct import run_entry

if TYPE_CHECKING:
    from ortboot._inference.graphs import Graphs
    from ortboot._ort.protocols import RunOptions, Session

GRAPH_ID_ENTRY, NO_GRAPH_ID = "gpu_graph_id", "-1"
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

    def __init__(self, session: Session, graphs: Graphs) -> None:
        super().__init__(session)
        self._graphs: Graphs | None = graphs
        self._inputs: dict[str, Tensor | None] = {}
        self._outputs: dict[str, None] = {}  # These are in the order of `get_outputs`.

    def __getattribute__(self, name: str) -> Any:
        is_known = name[0] == "_" or name in READING_METHODS or name in vars(IOBinding)
        if not is_known and hasattr(OrtBinding, name):
            self._graphs = None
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


def run(
    graphs: Graphs, inherited: Callable[..., None], binding: Any, run_options: RunOptions | None
) -> None:
    """Run a binding of a session with graphs, and replay it if it is known what that takes."""
    is_stopped = run_options is not None and run_options.terminate
    wants_graph = not is_stopped and run_entry(run_options, GRAPH_ID_ENTRY) != NO_GRAPH_ID
    if not is_stopped and run_entry(run_options, NO_WAIT_ENTRY) == "1":
        run_options = None  # Replays have another stream, and must not overtake this run.
    if not (wants_graph and type(binding) is IOBinding and binding._graphs is graphs):
        return inherited(binding, run_options)

    # An output that was bound without memory gets some in its first run.
    values = private.native_binding(binding).get_outputs()
    inputs, outputs = dict(binding._inputs), dict(zip(binding._outputs, map(_tensor_of, values)))
    on_the_gpu = all(
        each and each.gpu == graphs.gpu for each in (*inputs.values(), *outputs.values())
    )
    is_whole = inputs.keys() == graphs.signature.required and len(outputs) == len(values) > 0
    if not (on_the_gpu and is_whole):
        return inherited(binding, run_options)
    return graphs.run_bound(inputs, outputs, lambda: inherited(binding, run_options))  # type: ignore[arg-type]


def _tensor_of(value: Any) -> Tensor | None:
    """Return where an OrtValue is, or None unless it is a tensor of numbers on a GPU."""
    if not value.is_tensor() or value.device_name().lower() != "cuda":
        return None
    address, dtype = value.data_ptr(), DTYPES_BY_ORT_NAME.get(value.data_type())
    return Tensor(address, tuple(value.shape()), dtype, streams.gpu_of(address)) if dtype else None
