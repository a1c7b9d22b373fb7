"""An app that patches inside its guard, and prints what the sessions of its workers get.

Its arguments are the start method and the name of the variant.
"""

import concurrent.futures
import json
import multiprocessing
import subprocess
import sys

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def is_the_model(path):
    return path == "model.onnx"


def has_imported_ort():
    return "onnxruntime" in sys.modules


def cuda_options(provider=CPU):
    """Return CUDA's options for a session that asks for that provider, or None on the CPU."""
    import onnxruntime

    session = onnxruntime.InferenceSession("model.onnx", providers=[provider])
    return session.get_provider_options().get(CUDA)


def in_a_worker(function, *arguments):
    context = multiprocessing.get_context(sys.argv[1])
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def main(variant):
    import ortboot

    if variant == "settings":
        in_a_worker(int)  # A fork server is now running, and knows nothing of the patch.
        options = {"gpu_mem_limit": "1K", "user_compute_stream": 1234}
        ortboot.patch(1, override_cpu=is_the_model, provider_options=options)
        assert not in_a_worker(has_imported_ort), "a worker may have variables to set first"
        return in_a_worker(in_a_worker, cuda_options)
    if variant == "lambda":
        ortboot.patch(1, override_cpu=lambda path: True)
        return in_a_worker(cuda_options), in_a_worker(cuda_options, CUDA)["device_id"]
    ortboot.patch(override_cpu=True)
    code = "import sys; print('ortboot._patch' in sys.modules)"
    unrelated = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    ortboot.unpatch()
    return unrelated, in_a_worker(cuda_options)


if __name__ == "__main__":
    print("TOLD", json.dumps(main(sys.argv[2])))
