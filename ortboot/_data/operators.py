"""What kind of work operators do. Whether CUDA has a kernel for one is asked of ONNX Runtime."""

CONVOLUTIONS = frozenset(("Conv", "ConvTranspose", "FusedConv", "NhwcConv"))
# What `onnxruntime.quantization.quantize_dynamic` puts in a model, and what those are fused into.
DYNAMICALLY_QUANTISED = frozenset(
    (
        *("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM"),
        *("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention"),
    )
)
# These work on a network's large tensors, wherever they stand in it.
HEAVY = frozenset(
    (
        *CONVOLUTIONS,
        *DYNAMICALLY_QUANTISED,
        *("DeformConv", "QLinearConv"),
        *("MatMul", "Gemm", "Einsum", "MatMulNBits", "QLinearMatMul", "QGemm"),
        *("Attention", "MultiHeadAttention", "GroupQueryAttention", "LSTM", "GRU", "RNN"),
        *("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool"),
        *("BatchNormalization", "InstanceNormalization", "GroupNormalization"),
        *("LayerNormalization", "RMSNormalization", "LRN"),
        *("Resize", "GridSample", "RoiAlign", "DFT", "STFT"),
    )
)
# These read only a tensor's size.
MEASURING = frozenset(("Shape", "Size"))
# These make a large tensor out of a few numbers, and so end a stretch of shape arithmetic.
EXPANDING = frozenset(("ConstantOfShape", "Expand", "Tile", "Range", "OneHot"))
