"""ONNX Runtime's record of which provider took each node: next to free, but only from 1.24."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ortboot._data.providers import CPU, HEAVY_OPERATORS
from ortboot._errors import SlowModelWarning, printable
from ortboot._ort import session_options, sessions
from ortboot._ort.model import name_of

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Session, SessionOptions

RECORD = "session.record_ep_graph_assignment_info"


def recording(ort: Ort, options: SessionOptions | None) -> SessionOptions | None:
    """The same options, with the record switched on unless the caller has set it.

    They are changed in place, because a copy would lose their custom operators.
    """
    if not hasattr(sessions.own_class(ort), "get_provider_graph_assignment_info"):
        return options
    options = options or ort.SessionOptions()
    if session_options.config_entry(options, RECORD) is None:
        options.add_session_config_entry(RECORD, "1")
    return options


def is_recorded(session: Session) -> bool:
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return False
    return session_options.config_entry(session.get_session_options(), RECORD) == "1"


def slow_model_warning(session: Session, model: str | bytes) -> SlowModelWarning | None:
    if not is_recorded(session):
        return None
    parts = session.get_provider_graph_assignment_info()
    cpu_parts = [part for part in parts if part.ep_name == CPU]
    on_the_cpu = Counter(node.op_type for part in cpu_parts for node in part.get_nodes())
    heavy = [
        f"{name} {count}" for name, count in on_the_cpu.most_common() if name in HEAVY_OPERATORS
    ]
    if on_the_cpu and len(cpu_parts) == len(parts):
        finding = "has every node on the CPU, so the GPU does nothing"
    elif heavy:
        finding = f"has heavy nodes on the CPU ({', '.join(heavy)}), so the GPU may be no faster"
    else:
        return None
    referral = "`ortboot doctor MODEL` gives the cause and the remedy."
    return SlowModelWarning(printable(f"{name_of(model)} {finding}. {referral}"))
