"""Print how long RapidOCR takes for twelve pages, and how many characters it reads.

The argument is statements to run first.
"""

import json
import random
import sys
import time


def main():
    exec(sys.argv[1], {})
    import numpy
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    words, choose = (
        ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"],
        random.Random(0),
    )
    pages = []
    for number in range(12):
        page = Image.new("RGB", (800 + 64 * number, 600 + 48 * (number % 5)), "white")
        for top in range(30, page.height - 60, 60):
            line = " ".join(choose.choices(words, k=choose.randint(2, 8)))
            ImageDraw.Draw(page).text((30, top), line, "black", ImageFont.load_default(28))
        pages.append(numpy.array(page))

    # Without this setting it downloads a font, which it needs only for drawing.
    engine = RapidOCR(params={"Global.font_path": "unused"})
    start = time.perf_counter()
    text = "".join(line for page in pages for line in engine(page).txts)
    print(json.dumps([time.perf_counter() - start, len(text)]))


main()
