"""Warning of a model whose heavy nodes run on the CPU.

From 1.24, ONNX Runtime can record which provider took each node, at next to no cost.
The record of an .ort model stays empty, and `ort_format` makes up for that.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Iterator

from ortboot._data.providers import CPU, HEAVY_OPERATORS
from ortboot._errors import SlowModelWarning, printable, warn
from ortboot._ort import construct
from ortboot._ort.model import describe
from ortboot._session import state

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Session, SessionOptions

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
    return {operator for _, operator in placed_operators(session, provider)}


def warn_if_slow(session: Session, model: str | bytes) -> None:
    """Issue a SlowModelWarning if heavy nodes of the model, or all of them, are on the CPU."""
    on_cpu = Counter(operator for _, operator in placed_operators(session, CPU))
    heavy = [f"{name} {count}" for name, count in on_cpu.most_common() if name in HEAVY_OPERATORS]
    if on_cpu and all(provider == CPU for provider, _ in placed_operators(session)):
        finding = "has every node on the CPU, so the GPU does nothing"
    elif heavy:
        finding = f"has heavy nodes on the CPU ({', '.join(heavy)}), so the GPU may be no faster"
    else:
        return
    referral = "`ortboot doctor MODEL` gives the cause and the remedy."
    warn(SlowModelWarning(printable(f"{describe(model)} {finding}. {referral}")))


def placed_operators(session: Session, provider: str | None = None) -> Iterator[tuple[str, str]]:
    """Yield the provider and the operator of each node of a provider, or of all, if that is known.

    A large model's nodes take milliseconds to list, so only those that are asked for are read.
    """
    if not has_record(session):
        return
    parts = session.get_provider_graph_assignment_info()
    for part in parts:
        if provider in (None, part.ep_name):
            yield from ((part.ep_name, node.op_type) for node in part.get_nodes())
    if not parts:
        of_trial = state.placements.get(session._sess, [])
        yield from ((its, operator) for its, operator in of_trial if provider in (None, its))
