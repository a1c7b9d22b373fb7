"""A pool whose tasks create their sessions. The argument is the start method."""

import functools
import multiprocessing
import sys

import ortboot


@functools.lru_cache(maxsize=None)
def session():
    return ortboot.create_session("model.onnx")


def work(item):
    return session().get_providers()[0]


if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    ortboot.preload()
    with multiprocessing.Pool(2) as pool:
        print(pool.map(work, range(4)))
