"""A RapidOCR program that knows nothing of ortboot."""

PHRASE = "Hello from the GPU"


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
