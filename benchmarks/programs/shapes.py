"""Run sessions of one model in turns on some shapes. Print their times and the GPU's peak memory.

The argument is JSON: the model's path, an expression for each session, the inputs' shapes, and a
number of threads. Several threads get one session, and a time for each half of the shapes.
"""

import ctypes
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import ortboot


def plain(model, search):
    ortboot.preload()
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)  # Without a search it warns of every convolution.
    providers = [("CUDAExecutionProvider", {"cudnn_conv_algo_search": search})]
    return onnxruntime.InferenceSession(model, providers=providers)


def cpu(model):
    ortboot.preload()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 8
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def feed_for(session, shape, seed):
    import numpy

    random, name = numpy.random.default_rng(seed), session.get_inputs()[0].name
    if len(shape) > 2:
        return {name: numpy.resize(random.random(4099, "float32"), shape)}
    # These are the phonemes of a sentence for Piper, with the noise and the pace of its voices.
    scales = numpy.array([0.667, 1, 0.8], "float32")
    lengths = numpy.array(shape[1:])
    return {name: random.integers(1, 50, shape), "input_lengths": lengths, "scales": scales}


def used_mib():
    """Ask the driver, with the context that the last run has left current, if there is one."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return (total.value - free.value) / 2**20


def in_threads(session, shapes, threads):
    feeds = [feed_for(session, shape, turn) for turn, shape in enumerate(shapes)]
    with ThreadPoolExecutor(threads) as pool:
        for half in (feeds[: len(feeds) // 2], feeds[len(feeds) // 2 :]):
            start = time.perf_counter()
            list(pool.map(lambda feed: len(session.run(None, feed)), half))
            yield (time.perf_counter() - start) * 1000


def main():
    model, ways, shapes, threads = json.loads(sys.argv[1])
    start = time.perf_counter()
    names = {"ortboot": ortboot, "plain": plain, "cpu": cpu, "model": model}
    sessions = [eval(way, names) for way in ways]
    if threads > 1:
        print(json.dumps(list(in_threads(sessions[0], shapes, threads))))
        return
    creation, times, peak = time.perf_counter() - start, [[] for _ in ways], 0
    for turn, shape in enumerate(shapes):
        feed = feed_for(sessions[0], shape, turn)
        for index in list(range(len(ways)))[:: -1 if turn // 8 % 2 else 1]:
            start = time.perf_counter()
            sessions[index].run(None, feed)
            times[index].append((time.perf_counter() - start) * 1000)
        peak = max(peak, used_mib())
    print(json.dumps({"creation": creation * 1000, "times": times, "peak": peak}))


main()
