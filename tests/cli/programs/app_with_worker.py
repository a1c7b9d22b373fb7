"""An app that prints its arguments, the GPU of its own session, and that of a spawned worker's."""

import json
import multiprocessing
import sys

CUDA = "CUDAExecutionProvider"


def gpu_of_a_session():
    from onnxruntime import InferenceSession

    session = InferenceSession("model.onnx", providers=[CUDA])
    return session.get_provider_options().get(CUDA, {}).get("device_id")


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("TOLD", json.dumps([sys.argv[1:], gpu_of_a_session(), pool.apply(gpu_of_a_session)]))
