"""Which of a model's nodes run on the GPU, which on the CPU, and the copies between them."""

from __future__ import annotations

import os
import re
import tempfile
from collections import Counter
from typing import Any, Mapping

from . import _ort, _session
from ._option_table import CPU

COPIES = {"MemcpyToHost": "to_cpu", "MemcpyFromHost": "to_gpu"}
UNNAMED = "(all)"  # where ONNX Runtime gives only the number of nodes


def measure(
    ort: Any, model: str, providers: Mapping[str, Mapping[str, str]], device_id: int
) -> dict[str, dict[str, int]]:
    options = ort.SessionOptions()
    options.log_severity_level = 0
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # Only the verbose log has the final graph with its copies, in every release and without
    # running the model. It is written by native code, so the descriptor itself is redirected.
    with tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            session = _session.build(
                model, device_id, lambda: _ort.construct(ort, model, options, providers)
            )
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        nodes = parse(log.read().replace(b"\0", b"").decode(errors="replace"))

    # When one provider takes everything, the log does not list the operators.
    listing = getattr(session, "get_provider_graph_assignment_info", None)
    if listing and all(operator == UNNAMED for _, operator in nodes):
        parts = listing()
        nodes = Counter((part.ep_name, node.op_type) for part in parts for node in part.get_nodes())
    return summarise(nodes)


def parse(log: str) -> Counter[tuple[str, str]]:
    """The number of nodes for each provider and operator."""
    nodes: Counter[tuple[str, str]] = Counter()
    provider = ""
    for line in re.findall(r"VerifyEachNodeIsAssignedToAnEp\] (.*)", log):
        whole = re.search(r"All nodes (?:have been )?placed on \[(\w+)\](?:.*nodes: (\d+))?", line)
        heading = re.search(r"(?:placed on|Provider:) \[(\w+)\](.*)", line)
        if whole:
            nodes[whole[1], UNNAMED] += int(whole[2] or 1)
        elif heading:  # releases before 1.13 list the nodes on the same line
            provider = heading[1]
            nodes.update(
                (provider, name) for name in re.findall(r"(?:\[|\), )(\w+) \(", heading[2])
            )
        elif provider:
            nodes.update((provider, name) for name in re.findall(r"^\s+(\S+) \(", line))
    return nodes


def summarise(nodes: Counter[tuple[str, str]]) -> dict[str, dict[str, int]]:
    result = {"gpu": {}, "cpu": {}, "copies": dict.fromkeys(COPIES.values(), 0)}
    for (provider, operator), count in nodes.most_common():
        side = "copies" if operator in COPIES else "cpu" if provider == CPU else "gpu"
        key = COPIES.get(operator, operator)
        result[side][key] = result[side].get(key, 0) + count
    return result
