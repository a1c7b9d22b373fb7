"""An app that knows nothing of ortboot. It asks for the CPU, and prints CUDA's options or null."""

import json

import onnxruntime

session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
print("TOLD", json.dumps(session.get_provider_options().get("CUDAExecutionProvider")))
