"""Outline a square, and say where that ran: python -m edges [DEVICE]"""

import sys

import numpy

from edges import EdgeDetector

detector = EdgeDetector(*sys.argv[1:])
square = numpy.pad(numpy.ones((6, 12)), 3)
for row in detector.detect(square):
    print("".join("#" if strength > 1 else "." for strength in row))
print(detector.session.get_providers()[0])
