"""Print how long RapidOCR takes for twelve pages and then for twelve others, and what it reads.

The argument is statements to run first.
"""

import json
import random
import sys
import time

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]


def pages(seed):
    import numpy
    from PIL import Image, ImageDraw, ImageFont

    choose = random.Random(seed)
    for number in range(12):
        size = 800 + 64 * number + 32 * seed, 600 + 48 * (number % 5) + 24 * seed
        page = Image.new("RGB", size, "white")
        for top in range(30, page.height - 60, 60):
            line = " ".join(choose.choices(WORDS, k=choose.randint(2, 8)))
            ImageDraw.Draw(page).text((30, top), line, "black", ImageFont.load_default(28))
        yield numpy.array(page)


def main():
    exec(sys.argv[1], {})
    from rapidocr import RapidOCR

    # Without this setting it downloads a font, which it needs only for drawing.
    engine, seconds, text = RapidOCR(params={"Global.font_path": "unused"}), [], []
    for dozen in (list(pages(0)), list(pages(1))):
        start = time.perf_counter()
        text += [line for page in dozen for line in engine(page).txts]
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "text": text}))


main()
