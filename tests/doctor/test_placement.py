"""Forms of ONNX Runtime's log that the tests with a real provider do not meet."""

from ortboot._doctor import cpu_nodes, placement
from ortboot._doctor.placement import LoadedModel, Node, SessionLog
from ortboot._doctor.report import Copies, Placement


def log_of(*lines):
    prefix = "[V:onnxruntime:, x.cc:1 VerifyEachNodeIsAssignedToAnEp]"
    return SessionLog("".join(f"{prefix} {line}\n" for line in lines))


def test_before_1_13_operators_are_on_the_line_of_their_provider():
    log = log_of(
        " Provider: [CUDAExecutionProvider]: [Abs (a), Abs (), MemcpyToHost (Memcpy), ]",
        " Provider: [CPUExecutionProvider]: [Det (d), ]",
    )
    assert placement.summarise(log.placed_nodes()) == Placement(
        gpu={"Abs": 2}, cpu={"Det": 1}, copies=Copies(to_cpu=1, to_gpu=0)
    )
    assert [node.name for _, node in log.placed_nodes()] == ["a", "", "Memcpy", "d"]


def test_brackets_in_a_nodes_name():
    log = log_of(" Node(s) placed on [CPUExecutionProvider]. Number of nodes: 1", "  Det (/d (1))")
    assert log.placed_nodes() == [("CPUExecutionProvider", Node("Det", "/d (1)"))]


def test_node_that_is_on_the_cpu_for_no_given_reason_is_not_taken_for_harmless():
    node = Node("Conv", "first")
    loaded = LoadedModel([("CPUExecutionProvider", node)], SessionLog(), inputs=())
    assert cpu_nodes.group_by_reason(loaded, loaded) == ([], [], [], [], [node])
