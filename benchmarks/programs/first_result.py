"""Time the statements in the first argument, and print the time, the memory and the mapped files.

The statements may set `start` to begin the timing later. The second argument is how many seconds to
stay alive afterwards.
"""

import sys
import time


def main():
    statements = compile(sys.argv[1], "<timed>", "exec")
    names = {"__name__": "__main__", "time": time, "start": time.perf_counter()}
    exec(statements, names)
    ms = (time.perf_counter() - names["start"]) * 1000

    # Imported only now, so that the timed statements pay for any of these that they need.
    import json
    import os
    import resource

    if "session" in names:
        assert names["session"].get_providers()[0] == "CUDAExecutionProvider"
    with open("/proc/self/status") as rows:
        status = dict(row.split(":", 1) for row in rows)
    peak, kept = (int(status[key].split()[0]) / 1024 for key in ("VmHWM", "VmRSS"))
    disk = resource.getrusage(resource.RUSAGE_SELF).ru_inblock / 2048
    with open("/proc/self/maps") as rows:
        files = sorted({row.split(None, 5)[-1].strip() for row in rows if "/" in row})
    figures = {"ms": ms, "peak": peak, "kept": kept, "disk": disk, "files": files}
    print(json.dumps(figures), flush=True)
    time.sleep(float(sys.argv[2]))
    os._exit(0)


if __name__ == "__main__":
    main()
