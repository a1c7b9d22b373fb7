"""Tables of facts about ONNX Runtime, CUDA and GPUs. A new release should change only these."""
