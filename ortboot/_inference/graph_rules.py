"""Which models can be replayed, and which calls get a CUDA graph. Nothing here uses the GPU.

The tables list what is known to be safe. An operator that they lack, be it random, a branch, a
filter or one that is yet to be invented, costs a model its graphs and nothing else.
"""

from __future__ import annotations

from collections import Counter
from typing import Collection, Generic, Hashable, NamedTuple, Sequence, TypeVar

from ortboot._data.providers import NEWEST_KNOWN_RELEASE
from ortboot._data.releases import FIRST_TO_KEEP_PLANS, FIRST_WITH_STATELESS_GEMM, PLANS_KEPT

T = TypeVar("T")

MAX_GRAPHS = 128
MAX_KEYS_COUNTED = 1000
# A full cache starts afresh if most of so many calls have missed it. That then takes twice as many.
CALLS_TO_JUDGE = 2000

# The kernels of these keep nothing that a run of another shape would replace. Nor do the kernels
# that ONNX Runtime fuses them into.
STATELESS_OPERATORS = frozenset(
    """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization BiasGelu BiasSoftmax BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    CastLike Ceil Celu Clip Concat Constant ConstantOfShape Cos Cosh CumSum DepthToSpace
    DequantizeLinear Div Einsum Elu EmbedLayerNormalization Equal Erf Exp Expand EyeLike FastGelu
    Flatten Floor FusedMatMul Gather GatherElements GatherND Gelu GlobalAveragePool GlobalMaxPool
    Greater GreaterOrEqual GridSample HardSigmoid HardSwish Hardmax Identity InstanceNormalization
    IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Mean
    MemcpyFromHost MemcpyToHost Min Mish Mod Mul Neg Not OneHot Or PRelu Pad Pow QuantizeLinear
    QuickGelu RMSNormalization Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize Round
    Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign SimplifiedLayerNormalization
    Sin Sinh Size SkipLayerNormalization SkipSimplifiedLayerNormalization Slice Softmax Softplus
    Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose
    Trilu Unsqueeze Upsample Where Xor
    """.split()
)
# These can be replayed too, but may keep a plan or a buffer for the last shape that they have seen.
STATEFUL_OPERATORS = frozenset(
    """
    BiasAdd BiasSplitGelu Conv ConvTranspose FusedConv GRU GatherBlockQuantized Gemm GroupNorm
    GroupNormalization GroupQueryAttention LRN LSTM LpNormalization MatMulInteger MatMulNBits
    MultiHeadAttention NhwcConv RNN RelativePositionBias ReverseSequence RoiAlign RotaryEmbedding
    SkipGroupNorm TensorScatter
    """.split()
)


class ModelFacts(NamedTuple):
    """What a session shows of its model, before any run.

    Attributes:
        operators: The operators of its nodes, or none if ONNX Runtime does not tell.
        cpu_inputs: The inputs whose values are read on the CPU, as the shape of a Reshape is.
        cpu_outputs: The outputs that are computed on the CPU.
    """

    operators: Collection[str]
    cpu_inputs: Sequence[str] = ()
    cpu_outputs: Sequence[str] = ()
    has_tensorrt: bool = False
    shares_arena: bool = False
    is_profiled: bool = False


def why_no_graph(facts: ModelFacts) -> str:
    """Return why a session can have no graph, in words that follow "as", or ""."""
    unknown = sorted({*facts.operators} - STATELESS_OPERATORS - STATEFUL_OPERATORS)
    if facts.has_tensorrt:
        return "the session has TensorRT"
    if facts.shares_arena:
        return "it shares its memory with other sessions"
    if facts.is_profiled:
        return "a replay would be missing from its profile"
    if unknown:
        return f"its {unknown[0]} is not known to give the same results in a replay"
    if facts.cpu_inputs:
        return f"its input {facts.cpu_inputs[0]!r} is read on the CPU"
    if facts.cpu_outputs:
        return f"its output {facts.cpu_outputs[0]!r} is made on the CPU"
    return ""


def shapes_kept(operators: Collection[str], release: tuple[int, ...]) -> int:
    """Return how many shapes a session can run before it frees what the first one's graph reads."""
    if not operators or release > NEWEST_KNOWN_RELEASE:
        return 1
    limits = dict.fromkeys(STATELESS_OPERATORS, MAX_GRAPHS)
    if release >= FIRST_WITH_STATELESS_GEMM:
        limits["Gemm"] = MAX_GRAPHS
    if release >= FIRST_TO_KEEP_PLANS:
        limits["Conv"] = PLANS_KEPT
    return min(limits.get(operator, 1) for operator in operators)


class Key(NamedTuple):
    """What calls must share to use one graph: their inputs' shapes, and whatever else it fixes."""

    shapes: Hashable
    rest: Hashable


class GraphCache(Generic[T]):
    """The graphs of one native session, which may run only so many shapes while they live.

    Graphs are dropped only all at once, because the session does not say which shape it forgets.
    Any thread may look for a graph. The other methods need a lock.
    """

    def __init__(self, max_shapes: int, runs_before_capture: int) -> None:
        self._max_shapes, self._runs_before_capture = max_shapes, runs_before_capture
        self.graphs: dict[Key, T] = {}
        self._shapes: set[Hashable] = set()
        self._counts: Counter[Key] = Counter()
        self._hits = self._misses = 0
        self._calls_to_judge = CALLS_TO_JUDGE

    def get(self, key: Key) -> T | None:
        """Return the graph for a call, if there is one, and count the hit."""
        graph = self.graphs.get(key)
        self._hits += graph is not None
        return graph

    def admits(self, key: Key) -> bool:
        """Count a call that has no graph, and return whether the session may now capture it."""
        if len(self._counts) >= MAX_KEYS_COUNTED:
            self._counts.clear()
        self._counts[key] += 1
        if self._counts[key] < self._runs_before_capture:
            return False
        has_room = (
            len(self.graphs) < MAX_GRAPHS and len({*self._shapes, key.shapes}) <= self._max_shapes
        )
        if not has_room:
            self._misses += 1
            if self._hits + self._misses < self._calls_to_judge:
                return False
            serves_most = self._hits >= self._misses
            self._hits = self._misses = 0
            self._calls_to_judge = CALLS_TO_JUDGE if serves_most else 2 * self._calls_to_judge
            if serves_most:
                return False
            self.clear()
        self._shapes.add(key.shapes)
        return True

    def clear(self) -> None:
        """Drop every graph. Calls that keep coming will get a new one."""
        self.graphs.clear()
        self._shapes.clear()
        self._counts.clear()
