"""Check every minor release of onnxruntime-gpu with real NVIDIA wheels. Prints a Markdown table.

    tests/run matrix

No GPU is needed: a provider parses its options before it turns to the device.
"""

import os
import sys

from support import machine
from support.inside import attempt
from support.stacks import Stack, provider_loads

import ortboot

RELEASES = """1.11.1 1.12.1 1.13.1 1.14.1 1.15.1 1.16.3 1.17.1 1.18.1 1.19.2 1.20.2 1.21.1 1.22.0
1.23.2 1.24.4 1.25.1 1.26.0 1.27.0 1.28.0 1.29.0 1.30.0 1.31.1 1.32.0"""
# Values to try for each kind of option. The kind of an enumeration is the list of its values.
SAMPLES = {
    "flag": ["yes", "no"],
    "switch": [1, 0],
    "count": [1],
    "device": [1],
    "integer": [1],
    "bytes": ["64MiB"],
    "address": [0],
    "stream": [0],
    "text": ["text"],
}
UNKNOWN = ("Unknown provider option", "Invalid TensorRT EP option")
REFUSED = ("Failed to parse", "The value for the key", "prefer_nhwc", "Invalid")


def verdict(provider, name, value):
    """Return what the provider's parser makes of an option: accepted, refused or unknown."""
    import onnxruntime
    from onnxruntime.capi import _pybind_state as binding

    # The Python layer would retry, and wants TensorRT loaded before it parses.
    session = binding.InferenceSession(onnxruntime.SessionOptions(), "model.onnx", True, False)
    try:
        session.initialize_session([provider], [{name: value}], set())
    except Exception as cause:
        if any(words in str(cause) for words in UNKNOWN):
            return "unknown"
        if "CUDA failure" not in str(cause) and any(words in str(cause) for words in REFUSED):
            return "refused"
    return "accepted"


def check_options(provider):
    """Return how many options of the table this release takes, and where the table is wrong."""
    from ortboot._data import providers as table
    from ortboot._ort import options
    from ortboot._system.ort_install import installed_release

    assert verdict(provider, "no_such_option", "1") == "unknown"
    release, taken, wrong = installed_release(), 0, []
    for name, option in table.OPTIONS[provider].items():
        former, replaced_in = table.RENAMED.get(name, (name, 0))
        known = release >= (1, option.since)
        spelling = former if release < (1, replaced_in) else name
        if known:
            taken += 1
        if name == "device_id":  # Its parser asks the GPU.
            continue
        for value in SAMPLES.get(option.kind, option.kind):
            text = options.convert(provider, name, value)
            allowed = release >= (1, table.VALUE_SINCE.get((name, text), 0))
            expected = "unknown" if not known else "accepted" if allowed else "refused"
            if verdict(provider, spelling, text) != expected:
                wrong.append(f"{name}={text} is not {expected}")
    return taken, wrong


def check_release():
    """In a release's environment, return the cells of its row in the table."""
    names = [library.name for library in ortboot.preload().libraries]
    cudart = next(name for name in names if name.startswith("libcudart"))
    cudnn = next(name for name in names if name.startswith("libcudnn.so"))
    import onnxruntime

    loads = provider_loads()
    os.environ.pop("ORT_TENSORRT_UNAVAILABLE", None)
    for_cuda, wrong_for_cuda = check_options("CUDAExecutionProvider")
    for_tensorrt, wrong_for_tensorrt = check_options("TensorrtExecutionProvider")
    wrong = wrong_for_cuda + wrong_for_tensorrt

    ortboot.patch(9)  # The patch rests on two private methods, which a release may rename.
    if (attempt(onnxruntime.InferenceSession, "model.onnx") or {}).get("code") != "bad-device-id":
        wrong.append("patch misses a session")
    return cudart.split(".")[2], cudnn.split(".")[2], loads, f"{for_cuda} / {for_tensorrt}", wrong


def main(releases):
    print("| Release | CUDA | cuDNN | Provider loads | CUDA / TensorRT options | Table agrees |")
    print("| --- " * 6 + "|")
    failed = False
    for release in releases:
        with machine.workspace() as home:
            stack = Stack.of(home, release).add_driver()
            cuda, cudnn, loads, taken, wrong = stack.run(check_release)
        failed |= bool(wrong) or not loads
        agrees = f"NO: {', '.join(wrong)}" if wrong else "yes"
        print(f"| {release} | {cuda} | {cudnn} | {'yes' if loads else 'NO'} | {taken} | {agrees} |")
        sys.stdout.flush()
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or RELEASES.split()))
