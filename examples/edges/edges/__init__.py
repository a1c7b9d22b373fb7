"""Find the edges in an image, on the GPU if there is one."""

from __future__ import annotations

from pathlib import Path

import numpy

import ortboot

MODEL = Path(__file__).with_name("sobel.onnx")


class EdgeDetector:
    """The Sobel operator.

    Args:
        device: Where to run, such as "cpu", 1 or "cuda:1". A GPU that is named has to work. By
            default it is the GPU if there is one, and otherwise the CPU.
    """

    def __init__(self, device: ortboot.Device | None = None) -> None:
        fallback = "auto" if device is None else None
        self.session = ortboot.create_session(MODEL, device, fallback=fallback)

    def detect(self, image: numpy.ndarray) -> numpy.ndarray:
        """Return the strength of the edge at each pixel of a grey image, less its border."""
        batch = numpy.asarray(image, "float32")[None, None]
        [strength] = self.session.run(None, {"image": batch})
        return strength[0, 0]
