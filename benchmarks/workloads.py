"""The models that are timed. Their weights are random, which changes no timing."""

import os
import warnings

SHAPES = {"conv": (1, 3, 224, 224), "resnet50": (1, 3, 224, 224), "encoder": (1, 128, 512)}
# These take a line of text as an OCR model does: 48 pixels high, and of any width.
ANY_WIDTH = {"resnet50-wide": (1, 3, 48, 160), "mobilenet-wide": (1, 3, 48, 160)}
QUANTISED = "encoder-int8"


def export(name, folder):
    """Write a model unless it is there, and return its path. Needs torch and torchvision."""
    path = os.path.join(folder, f"{name}.onnx")
    if os.path.exists(path):
        return path
    os.makedirs(folder, exist_ok=True)
    partial = f"{path}.{os.getpid()}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if name == QUANTISED:
            _quantise(export("encoder", folder), partial)
        else:
            _write(name, partial)
    os.replace(partial, path)
    return path


def _write(name, path):
    import torch

    torch.manual_seed(0)
    example = (torch.ones({**SHAPES, **ANY_WIDTH}[name]),)
    free = {"x": {3: "width"}} if name in ANY_WIDTH else None
    module = _module(name).eval()
    torch.onnx.export(module, example, path, input_names=["x"], dynamic_axes=free, dynamo=False)


def _module(name):
    import torch
    import torchvision

    if name == "conv":
        return torch.nn.Conv2d(3, 16, 3)
    if name.startswith("resnet50"):
        return torchvision.models.resnet50()
    if name.startswith("mobilenet"):
        return torchvision.models.mobilenet_v3_large()
    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)


def _quantise(source, path):
    import ortboot

    ortboot.preload()  # without which some releases cannot be imported
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path)
