"""Print how long the first run of a session takes at each of five new input widths.

The argument is statements that define `session` and `SHAPE`.
"""

import json
import sys
import time


def main():
    names = {"__name__": "__main__"}
    exec(sys.argv[1], names)
    session, shape = names["session"], names["SHAPE"]
    import numpy

    times = []
    for width in range(shape[-1], shape[-1] + 32 * 6, 32):
        feed = {"x": numpy.ones((*shape[:-1], width), "float32")}
        start = time.perf_counter()
        session.run(None, feed)
        times.append((time.perf_counter() - start) * 1000)
    print(json.dumps(times[1:]))


if __name__ == "__main__":
    main()
