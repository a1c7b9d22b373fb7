"""Warning of a model whose heavy nodes run on the CPU.

From 1.24, ONNX Runtime can record which provider took each node, at next to no cost.
The record of an .ort model stays empty, and so that of a copy in ONNX is read instead.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ortboot._data.providers import CPU, CUDA, HEAVY_OPERATORS
from ortboot._errors import Failure, SlowModelWarning, log, printable, warn
from ortboot._session import construct, failures, ort_format, runtime, state
from ortboot._session.model import describe, is_ort_format, source_of

if TYPE_CHECKING:
    from ortboot._session.protocols import Ort, Session, SessionOptions

RECORD = "session.record_ep_graph_assignment_info"


def enable_record(ort: Ort, sess_options: SessionOptions | None) -> SessionOptions | None:
    """Return the options with the record switched on, unless the caller has set that entry.

    They are changed in place, because a copy would lose their custom operators.
    """
    if not hasattr(construct.own_class(ort), "get_provider_graph_assignment_info"):
        return sess_options
    sess_options = sess_options or ort.SessionOptions()
    with state.options_lock:  # Threads may share them, and ONNX Runtime reads them without the GIL.
        if construct.config_entry(sess_options, RECORD) is None:
            sess_options.add_session_config_entry(RECORD, "1")
    return sess_options


def has_record(session: Session) -> bool:
    """Return whether a session has recorded which provider took each node."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return False
    return construct.config_entry(session.get_session_options(), RECORD) == "1"


def operators_of(session: Session, provider: str | None = None) -> set[str]:
    """Return the operators of a provider's nodes, or of all. Without a record there are none."""
    return {operator for its, operator in _placed_operators(session) if provider in (None, its)}


def warn_if_slow(session: Session, model: str | bytes) -> None:
    """Issue a SlowModelWarning if heavy nodes of the model, or all of them, are on the CPU."""
    placed = _placed_operators(session)
    on_cpu = Counter(operator for provider, operator in placed if provider == CPU)
    on_gpu = {operator for provider, operator in placed if provider != CPU}
    heavy = [f"{name} {count}" for name, count in on_cpu.most_common() if name in HEAVY_OPERATORS]
    if on_cpu and not on_gpu:
        finding = "has every node on the CPU, so the GPU does nothing"
    elif heavy:
        finding = f"has heavy nodes on the CPU ({', '.join(heavy)}), so the GPU may be no faster"
    else:
        return
    referral = "`ortboot doctor MODEL` gives the cause and the remedy."
    advice = ort_format.MAY_CRASH if ort_format.lacks_copies(model, on_gpu) else referral
    warn(SlowModelWarning(printable(f"{describe(model)} {finding}. {advice}")))


def _placed_operators(session: Session) -> list[tuple[str, str]]:
    """Return the provider and the operator of each node, or nothing if they cannot be learnt."""
    if not has_record(session):
        return []
    recorded = _read_record(session)
    if recorded or not is_ort_format(source_of(session)):
        return recorded
    if session._sess not in state.placements:
        state.placements[session._sess] = _record_of_onnx_copy(session)
    return state.placements[session._sess]


def _read_record(session: Session) -> list[tuple[str, str]]:
    parts = session.get_provider_graph_assignment_info()
    return [(part.ep_name, node.op_type) for part in parts for node in part.get_nodes()]


def _record_of_onnx_copy(session: Session) -> list[tuple[str, str]]:
    """Return the record that an .ort model gets as ONNX, which takes two short-lived sessions.

    The log would tell too, but reading it takes stderr away from the rest of the program.
    """
    if set(session.get_providers()) != {CUDA, CPU}:  # TensorRT would build its engines again.
        return []
    ort = runtime.imported()
    cuda = {"device_id": str(construct.require_provider(session, CUDA, None))}
    if session.get_provider_options().get(CUDA, {}).get("enable_cudnn") == "0":
        cuda["enable_cudnn"] = "0"
    providers = {CUDA: cuda, CPU: {}}
    options = enable_record(ort, ort_format.options_for_same_nodes(ort, session))
    try:
        with state.gate.shared(), ort_format.onnx_copy(ort, session, providers) as path:
            return _read_record(construct.session(ort, path, options, providers))
    except Exception as error:
        # The caller's session works, so a full disk or a custom operator must not spoil it.
        if not isinstance(error, (OSError, Failure)) and not failures.is_from_ort(error):
            raise
        log(f"the nodes of the model cannot be listed: {error}")
        return []
