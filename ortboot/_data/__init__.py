"""Tables. A new release of ONNX Runtime or CUDA changes only these."""
