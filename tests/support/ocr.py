"""A RapidOCR program that knows nothing of ortboot."""

PHRASE = "Hello from the GPU"
PROGRAM = f"""
import numpy
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

image = Image.new("RGB", (640, 160), "white")
ImageDraw.Draw(image).text((30, 50), {PHRASE!r}, "black", ImageFont.load_default(56))
engine = RapidOCR()
text = " ".join(engine(numpy.array(image)).txts)
steps = (engine.text_det, engine.text_cls, engine.text_rec)
sessions = [step.session.session for step in steps]
tell([text, [session.get_providers()[0] for session in sessions]])
"""
ADDED_LINE = "ortboot.patch(override_cpu=True)"
