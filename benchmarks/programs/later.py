"""Print how long later sessions take to create and to run, with ortboot and without it.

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
    times = {f"{name} {step}": [] for name in makers for step in ("create", "run")}

    def timed(key, call, *arguments):
        start = time.perf_counter()
        result = call(*arguments)
        times[key].append((time.perf_counter() - start) * 1000)
        return result  # So a session is freed after its time has been taken.

    for turn in range(rounds * 5):
        for name in sorted(makers, reverse=turn % 2):
            timed(f"{name} create", makers[name])
    for turn in range(rounds):
        sessions = {name: makers[name]() for name in sorted(makers, reverse=turn % 2)}
        for _ in range(50):
            for name, session in sessions.items():
                timed(f"{name} run", session.run, None, feed)
    print(json.dumps(times))


if __name__ == "__main__":
    main()
