"""Which of a model's nodes run on the GPU, which on the CPU, and the copies between them."""

from __future__ import annotations

import os
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Mapping

from ortboot._facts.providers import CPU
from ortboot._ort import sessions, stderr

if TYPE_CHECKING:
    from ortboot._ort.protocols import Ort, Providers

VERBOSE = 0  # a log_severity_level
STDERR = 2
COPY_TO_CPU, COPY_TO_GPU = "MemcpyToHost", "MemcpyFromHost"
UNNAMED = "(all)"  # where ONNX Runtime gives only the number of nodes

# The lines that VerifyEachNodeIsAssignedToAnEp logs, in ONNX Runtime's session_state.cc.
PLACEMENT_LINE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\] (.*)")
ALL_NODES = re.compile(r"All nodes (?:have been )?placed on \[(\w+)\](?:.*nodes: (\d+))?")
HEADING = re.compile(r"(?:placed on|Provider:) \[(\w+)\](.*)")
OPERATOR_IN_HEADING = re.compile(r"(?:\[|\), )(\w+) \(")  # before 1.13
OPERATOR_ON_ITS_LINE = re.compile(r"^\s+(\S+) \(")


@dataclass(frozen=True)
class Copies:
    to_cpu: int
    to_gpu: int


@dataclass(frozen=True)
class Placement:
    gpu: Mapping[str, int]  # the number of nodes by operator, most first
    cpu: Mapping[str, int]
    copies: Copies


def measure(ort: Ort, model: str | bytes, providers: Providers) -> Placement:
    options = ort.SessionOptions()
    options.log_severity_level = VERBOSE
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # Only the verbose log has the final graph with its copies, in every release and without
    # running the model. It is written by native code, so the descriptor itself is redirected.
    with _scratch_file() as log:
        original = os.dup(STDERR)
        os.dup2(log.fileno(), STDERR)
        try:
            session = sessions.construct(ort, model, options, providers)
        finally:
            os.dup2(original, STDERR)
            os.close(original)
        log.seek(0)
        nodes = parse(stderr.decode(log.read()))

    # When one provider takes everything, the log does not list the operators.
    unnamed = all(operator == UNNAMED for _, operator in nodes)
    if unnamed and hasattr(session, "get_provider_graph_assignment_info"):
        parts = session.get_provider_graph_assignment_info()
        nodes = Counter((part.ep_name, node.op_type) for part in parts for node in part.get_nodes())
    return summarise(nodes)


def parse(log: str) -> Counter[tuple[str, str]]:
    """The number of nodes for each provider and operator."""
    nodes: Counter[tuple[str, str]] = Counter()
    provider = ""
    for line in PLACEMENT_LINE.findall(log):
        all_nodes, heading = ALL_NODES.search(line), HEADING.search(line)
        if all_nodes:
            only_provider, count = all_nodes.groups(default="1")
            nodes[only_provider, UNNAMED] += int(count)
        elif heading:
            provider, rest = heading.groups()
            nodes.update((provider, name) for name in OPERATOR_IN_HEADING.findall(rest))
        elif provider:
            nodes.update((provider, name) for name in OPERATOR_ON_ITS_LINE.findall(line))
    return nodes


def summarise(nodes: Counter[tuple[str, str]]) -> Placement:
    gpu: Counter[str] = Counter()
    cpu: Counter[str] = Counter()
    for (provider, operator), count in nodes.most_common():
        side = cpu if provider == CPU else gpu
        side[operator] += count
    copies = Copies(to_cpu=gpu.pop(COPY_TO_CPU, 0), to_gpu=gpu.pop(COPY_TO_GPU, 0))
    return Placement(dict(gpu), dict(cpu), copies)


def _scratch_file() -> IO[bytes]:
    """In memory where that can be, as a container may have no writable folder."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("ortboot"), "w+b")
    return tempfile.TemporaryFile()
