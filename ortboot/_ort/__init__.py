"""Every call into ONNX Runtime, and the arguments for it."""
