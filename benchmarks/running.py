"""Time a session's runs against what a program would do without ortboot.

    python benchmarks/running.py [--models FOLDER] [--seconds N] [CASE ...]

The two sides of a case share one process and take turns, so that both meet the same load. It needs
a GPU, onnxruntime-gpu, torch and torchvision. The exit status is 1 if a ratio is past its limit.
"""

import argparse
import itertools
import operator
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Callable, NamedTuple

import workloads

import ortboot

WARM_UP_TURNS, LEAST_TURNS = 3, 10
RUNS_IN_A_TURN = 20
THREADS, TURNS_OF_THREADS = 8, 5
PAST_TOKENS, NEW_TOKENS = 64, 32
MIB = 2**20
THROUGHPUT = "runs/s"  # In this unit alone, more is better.


class Case(NamedTuple):
    """A comparison. `measure` returns ortboot's figure and the other, which are in `unit`."""

    measure: Callable
    model: str
    limit: float
    unit: str = "ms"


def plain_session(model):
    """Return ONNX Runtime's own session, with the convolution search that ortboot's has."""
    providers = ortboot.providers(cudnn_conv_algo_search="heuristic")
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=providers)


def feed_for(session):
    """Return inputs at batch 1, which for the BERT are 32 tokens."""
    import numpy

    first = session.get_inputs()[0]
    if first.name == "input_ids":
        return workloads.bert_feed(1, 32)
    return {first.name: numpy.random.default_rng(0).random(first.shape, "float32")}


def take_turns(ours, theirs, arguments, seconds):
    """Call two functions with each argument, by turns, and return each one's median ms a call."""
    times = {ours: [], theirs: []}
    deadline = time.perf_counter() + seconds
    while len(times[ours]) < WARM_UP_TURNS + LEAST_TURNS or time.perf_counter() < deadline:
        for function in (ours, theirs) if len(times[ours]) % 2 else (theirs, ours):
            start = time.perf_counter()
            for argument in arguments:
                function(argument)
            times[function].append((time.perf_counter() - start) * 1000 / len(arguments))
    return [statistics.median(each[WARM_UP_TURNS:]) for each in times.values()]


def against_plain_run(session, model, feeds, seconds):
    plain = plain_session(model)
    return take_turns(
        lambda feed: session.run(None, feed), lambda feed: plain.run(None, feed), feeds, seconds
    )


def numpy_in_and_out(model, seconds):
    session = ortboot.create_session(model)
    return against_plain_run(session, model, [feed_for(session)] * RUNS_IN_A_TURN, seconds)


def mixed_sizes(model, seconds):
    """Run 100 batches of 1 to 64 texts of 16 to 256 tokens, most of which are small."""
    import numpy

    random = numpy.random.default_rng(0)
    sizes = numpy.exp2(random.uniform((0, 4), (6, 8), size=(100, 2))).round().astype(int)
    feeds = [workloads.bert_feed(batch, tokens) for batch, tokens in sizes]
    return against_plain_run(ortboot.create_session(model), model, feeds, seconds)


def graph(model, seconds):
    session = ortboot.create_session(model, provider_options={"enable_cuda_graph": True})
    return against_plain_run(session, model, [feed_for(session)] * RUNS_IN_A_TURN, seconds)


def runs_a_second(session, feeds_of_each_thread, seconds):
    """Have each thread run its feeds in turn, and return the runs that they make in a second."""

    def work(feeds):
        for count, feed in enumerate(itertools.cycle(feeds)):
            if time.perf_counter() > start + seconds:
                return count
            session.run(None, feed)

    with ThreadPoolExecutor(THREADS) as pool:
        start = time.perf_counter()
        return sum(pool.map(work, feeds_of_each_thread)) / (time.perf_counter() - start)


def against_plain_threads(session, model, feeds_of_each_thread, seconds):
    """Return the median throughput of each session. The first turn, to warm up, is left out."""
    rates = {session: [], plain_session(model): []}
    for turn in range(1 + TURNS_OF_THREADS):
        for each, its in rates.items():
            length = seconds / 2 if turn == 0 else seconds / (2 * TURNS_OF_THREADS)
            its.append(runs_a_second(each, feeds_of_each_thread, length))
    return [statistics.median(its[1:]) for its in rates.values()]


def threads_with_graphs(shapes, model, seconds):
    """Run one text from each thread, whose length goes through so many values from 32."""
    import numpy

    feeds = [workloads.bert_feed(1, 32 + extra) for extra in range(shapes)]
    orders = [numpy.random.default_rng(seed).permutation(shapes) for seed in range(THREADS)]
    session = ortboot.create_session(model, provider_options={"enable_cuda_graph": True})
    return against_plain_threads(session, model, [[feeds[i] for i in o] for o in orders], seconds)


def tiny_beside_large(model, seconds):
    """Run single rows or short texts from seven threads, and large batches from one."""
    import numpy

    session = ortboot.create_session(model)
    if session.get_inputs()[0].name == "input_ids":
        tiny, large = workloads.bert_feed(1, 8), workloads.bert_feed(32, 256)
    else:
        tiny, large = ({"x": numpy.ones((rows, 256), "float32")} for rows in (1, 16384))
    return against_plain_threads(session, model, [[large], *[[tiny]] * (THREADS - 1)], seconds)


def decoder(model, seconds):
    """Decode tokens with torch tensors, against IO binding whose caches stay as OrtValues."""
    import torch

    session, plain = ortboot.create_session(model), plain_session(model)
    from onnxruntime import OrtValue

    feed, outputs = workloads.decoder_feed(PAST_TOKENS), [o.name for o in plain.get_outputs()]
    tensors = [torch.from_numpy(array).cuda() for array in feed.values()]
    values = [OrtValue.ortvalue_from_numpy(array, "cuda", 0) for array in feed.values()]

    def through_torch(_):
        token, *caches = tensors
        for _ in range(NEW_TOKENS):
            _logits, *caches = session.run(None, dict(zip(feed, [token, *caches])))

    def by_hand(_):
        token, *caches = values
        for _ in range(NEW_TOKENS):
            binding = plain.io_binding()
            for name, value in zip(feed, [token, *caches]):
                binding.bind_ortvalue_input(name, value)
            for name in outputs:
                binding.bind_output(name, "cuda", 0)
            plain.run_with_iobinding(binding)
            _logits, *caches = binding.get_outputs()

    return [each / NEW_TOKENS for each in take_turns(through_torch, by_hand, [None], seconds)]


def torch_in_and_out(model, seconds):
    import torch

    session, plain = ortboot.create_session(model), plain_session(model)

    def directly(image):
        session.run(None, {"x": image})
        torch.cuda.synchronize()

    def through_numpy(image):
        torch.from_numpy(plain.run(None, {"x": image.cpu().numpy()})[0]).cuda()
        torch.cuda.synchronize()

    image = torch.from_numpy(feed_for(session)["x"]).cuda()
    return take_turns(directly, through_numpy, [image] * RUNS_IN_A_TURN, seconds)


def memory(model, seconds):
    """Return what a session holds 50 small runs after a large one, and what it held before."""
    import torch

    def used():
        free, total = torch.cuda.mem_get_info()
        return (total - free) / MIB

    ortboot.create_session(model).run(None, workloads.bert_feed(1, 32))  # This loads the kernels.
    without_session = used()
    session, held = ortboot.create_session(model), []
    for first in (workloads.bert_feed(1, 32), workloads.bert_feed(96, 512)):
        session.run(None, first)
        for _ in range(50):
            session.run(None, workloads.bert_feed(1, 32))
        held.append(used() - without_session)
    before, after = held
    return after, before


CASES = {
    "numpy": Case(numpy_in_and_out, "bert", 1.05),
    "mixed": Case(mixed_sizes, "bert", 1.10),
    "graph-resnet50": Case(graph, "resnet50", 0.70),
    "graph-mobilenet": Case(graph, "mobilenet", 0.50),
    "graph-bert": Case(graph, "bert", 0.50),
    "threads-1-shape": Case(partial(threads_with_graphs, 1), "bert", 0.95, THROUGHPUT),
    "threads-64-shapes": Case(partial(threads_with_graphs, 64), "bert", 0.95, THROUGHPUT),
    "tiny-beside-large-mlp": Case(tiny_beside_large, "mlp", 0.80, THROUGHPUT),
    "tiny-beside-large-bert": Case(tiny_beside_large, "bert", 0.80, THROUGHPUT),
    "decoder": Case(decoder, "decoder", 1.30),
    "torch": Case(torch_in_and_out, "upscaler", 0.20),
    "memory": Case(memory, "bert", 1.5, "MiB"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--models", default="build/models", help="where the models are kept")
    parser.add_argument("--seconds", type=float, default=3, help="the time for each case")
    arguments = parser.parse_args()
    if not CASES.keys() >= set(arguments.cases):
        parser.error(f"the cases are {', '.join(CASES)}")

    print("| Case | ortboot | Other | Ratio | Limit |\n| --- | --- | --- | --- | --- |")
    too_slow = False
    for name in arguments.cases or CASES:
        case = CASES[name]
        model = workloads.export(case.model, arguments.models)
        ours, theirs = case.measure(model, arguments.seconds)
        figures = f"{ours:.4g} {case.unit} | {theirs:.4g} {case.unit} | {ours / theirs:.3f}"
        print(f"| {name} | {figures} | {case.limit:.2f} |", flush=True)
        is_past = operator.lt if case.unit == THROUGHPUT else operator.gt
        too_slow |= is_past(ours / theirs, case.limit)
    return int(too_slow)


if __name__ == "__main__":
    sys.exit(main())
