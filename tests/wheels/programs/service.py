"""An ASGI app that asks for the CPU, and reports the CUDA options which its session has."""

import json
import os

import onnxruntime

session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
options = session.get_provider_options().get("CUDAExecutionProvider", {})
SEEN = [options.get("device_id"), options.get("gpu_mem_limit")]
with open(f"draft-{os.getpid()}", "w") as file:
    json.dump(SEEN, file)
os.rename(file.name, f"worker-{os.getpid()}")


async def app(scope, receive, send):
    body = json.dumps(SEEN).encode()
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
