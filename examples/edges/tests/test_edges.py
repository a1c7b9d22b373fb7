"""These pass with or without a GPU. The last one is skipped where there is none."""

import numpy
import pytest
from edges import EdgeDetector

import ortboot

pytestmark = pytest.mark.filterwarnings("error")
STEP = numpy.array([[0, 0, 0, 1, 1]] * 3)


def test_step_is_an_edge():
    assert EdgeDetector("cpu").detect(STEP).tolist() == [[0, 4, 4]]


def test_default_device_works_on_any_machine():
    numpy.testing.assert_allclose(EdgeDetector().detect(STEP), [[0, 4, 4]], atol=0.01)


def test_gpu_that_is_named_has_to_work():
    with pytest.raises(ortboot.OrtbootError):
        EdgeDetector(99)


@pytest.mark.skipif(not ortboot.is_available(), reason="needs a GPU")
def test_gpu_is_the_default():
    ortboot.require_gpu(EdgeDetector().session)
