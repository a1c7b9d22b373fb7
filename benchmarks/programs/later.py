"""Print how long later sessions take to create, with ortboot and without it.

The argument is the model's path, its input's shape and the number of rounds, as a JSON list.
"""

import json
import sys
import time

import numpy

import ortboot


def main():
    model, shape, rounds = json.loads(sys.argv[1])
    first = ortboot.create_session(model)
    import onnxruntime

    feed = {"x": numpy.ones(shape, "float32")}
    first.run(None, feed)
    makers = {
        "ours": lambda: ortboot.create_session(model),
        "plain": lambda: onnxruntime.InferenceSession(model, providers=["CUDAExecutionProvider"]),
    }
    times = {name: [] for name in makers}
    for turn in range(rounds * 5):
        for name in sorted(makers, reverse=turn % 2):
            start = time.perf_counter()
            session = makers[name]()
            times[name].append((time.perf_counter() - start) * 1000)
            del session  # It is freed only after its time has been taken.
    print(json.dumps(times))


if __name__ == "__main__":
    main()
