"""Opening an ONNX Runtime session on the GPU. Start reading at `open.open_session`."""
