"""The real CUDA provider on stand-ins that only copy, so that a Flatten gives its true result."""

import pytest
from support import models

NEWEST = "1.32.0"


@pytest.fixture
def release(request):
    return getattr(request, "param", NEWEST)


@pytest.fixture
def copying(provider):
    """Return an environment whose model.onnx gives its input back, by way of the "GPU"."""
    models.save(models.one_node("Flatten", {"x": ("FLOAT", ("rows", "columns"))}), provider)
    models.save(models.wide_inside(), provider, "wide.onnx")
    provider.env["FAKE_LOG"] = str(provider.home / "driver.log")
    return provider
