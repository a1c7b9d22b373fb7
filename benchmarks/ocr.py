"""Time RapidOCR on twelve pages of changing size, on the CPU and under `patch`.

    python benchmarks/ocr.py [--rounds N]

It needs a GPU that nothing else is using, and RapidOCR 3.10, whose wheel holds its models.
"""

import argparse
from statistics import median

from startup import finish, in_turns, program, spread, start, table

WAYS = {
    "CPU": "import ortboot; ortboot.preload()",
    "`patch(override_cpu=True)`": "import ortboot; ortboot.patch(override_cpu=True)",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    runs = {way: [] for way in WAYS}
    for _, way in in_turns(WAYS, parser.parse_args().rounds):
        runs[way].append(finish(start(program("ocr"), WAYS[way])))
    rows = []
    for way, results in runs.items():
        seconds, characters = zip(*results)
        rows.append([way, spread(seconds), f"{median(characters):.0f}"])
    table("RapidOCR, twelve pages", ["Way", "Seconds", "Characters read"], rows)


if __name__ == "__main__":
    main()
