"""Forms of ONNX Runtime's log that test_real_provider.py does not meet."""

from ortboot._ort import placement


def test_before_1_13_operators_are_on_the_line_of_their_provider():
    lines = [
        " Provider: [CUDAExecutionProvider]: [Abs (a), Abs (), MemcpyToHost (Memcpy), ]",
        " Provider: [CPUExecutionProvider]: [Det (d), ]",
    ]
    log = "".join(f"[V:onnxruntime:, x.cc:1 VerifyEachNodeIsAssignedToAnEp] {x}\n" for x in lines)
    assert placement.summarise(placement.parse(log)) == placement.Placement(
        gpu={"Abs": 2}, cpu={"Det": 1}, copies=placement.Copies(to_cpu=1, to_gpu=0)
    )


def test_brackets_in_a_nodes_name():
    lines = [" Node(s) placed on [CPUExecutionProvider]. Number of nodes: 1", "  Det (/d (1))"]
    log = "".join(f"[V:onnxruntime:, x.cc:1 VerifyEachNodeIsAssignedToAnEp] {x}\n" for x in lines)
    assert placement.parse(log) == {("CPUExecutionProvider", "Det"): 1}
