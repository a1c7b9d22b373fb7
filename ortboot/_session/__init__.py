"""Opening an ONNX Runtime session on the GPU. Start reading at `create.open_on_gpu`."""
