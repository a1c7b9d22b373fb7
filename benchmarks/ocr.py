"""Time RapidOCR on twelve pages of changing size, on the CPU and as the recipe has it.

    python benchmarks/ocr.py [--rounds N]

It needs a GPU that nothing else is using, and RapidOCR 3.4.2, whose wheel holds its models.
"""

import argparse
from statistics import median

from startup import finish, in_turns, spread, start, table

WAYS = {
    "CPU": "import ortboot; ortboot.preload()",
    "`patch(override_cpu=True)`": "import ortboot; ortboot.patch(override_cpu=True)",
}
PROGRAM = """
import json, random, time, numpy
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

words, choose = "the quick brown fox jumps over a lazy dog".split(), random.Random(0)
pages = []
for number in range(12):
    page = Image.new("RGB", (800 + 64 * number, 600 + 48 * (number % 5)), "white")
    for top in range(30, page.height - 60, 60):
        line = " ".join(choose.choices(words, k=choose.randint(2, 8)))
        ImageDraw.Draw(page).text((30, top), line, "black", ImageFont.load_default(28))
    pages.append(numpy.array(page))

engine = RapidOCR(params={'Global.font_path': 'unused'})  # or it downloads one, only for drawing
start = time.perf_counter()
text = "".join(line for page in pages for line in engine(page).txts)
print(json.dumps([time.perf_counter() - start, len(text)]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    runs = {way: [] for way in WAYS}
    for _, way in in_turns(WAYS, parser.parse_args().rounds):
        runs[way].append(finish(start(WAYS[way] + PROGRAM)))
    rows = []
    for way, results in runs.items():
        seconds, characters = zip(*results)
        rows.append([way, spread(seconds), f"{median(characters):.0f}"])
    table("RapidOCR, twelve pages", ["Way", "Seconds", "Characters read"], rows)


if __name__ == "__main__":
    main()
