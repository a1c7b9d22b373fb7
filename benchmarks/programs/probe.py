"""Print how long `require_gpu` takes, alone and while four threads run the session.

The argument is the model's path, its input's shape and the number of rounds, as a JSON list.
"""

import json
import sys
import threading
import time

import numpy

import ortboot


def main():
    model, shape, rounds = json.loads(sys.argv[1])
    options = {"cudnn_conv_algo_search": "heuristic"}
    session = ortboot.create_session(model, provider_options=options)
    feed, times, done = {"x": numpy.ones(shape, "float32")}, {}, threading.Event()
    session.run(None, feed)

    def serve():
        while not done.is_set():
            session.run(None, feed)

    for threads in (0, 4):
        for _ in range(threads):
            threading.Thread(target=serve).start()
        times[threads] = []
        for _ in range(rounds * 500):
            time.sleep(0.0005)
            start = time.perf_counter()
            ortboot.require_gpu(session)
            times[threads].append((time.perf_counter() - start) * 1000)
    done.set()
    print(json.dumps(times))


if __name__ == "__main__":
    main()
