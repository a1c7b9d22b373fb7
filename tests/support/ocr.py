"""A RapidOCR program that knows nothing of ortboot."""

PHRASE = "Hello from the GPU"


def read_pages(count):
    """Draw pages of different sizes, and return the lines that RapidOCR reads on each."""
    import numpy
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    engine, words, pages = RapidOCR(), (PHRASE.split() * 3), []
    for number in range(count):
        page = Image.new("RGB", (800 + 96 * number, 400 + 40 * number), "white")
        for row, top in enumerate(range(30, page.height - 60, 60)):
            line = " ".join(words[row % 4 :][: 2 + (row + number) % 7])
            ImageDraw.Draw(page).text((30, top), line, "black", ImageFont.load_default(28))
        pages.append(list(engine(numpy.array(page)).txts))
    return pages


def read_with_rapidocr(phrase, **arguments):
    """Draw a phrase and read it back. Return the text, and the sessions that RapidOCR made."""
    import numpy
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    image = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(image).text((30, 50), phrase, "black", ImageFont.load_default(56))
    engine = RapidOCR(**arguments)
    text = " ".join(engine(numpy.array(image)).txts)
    steps = (engine.text_det, engine.text_cls, engine.text_rec)
    return text, [step.session.session for step in steps]
